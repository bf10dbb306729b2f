"""Tuning per-size rules: search, widen, confirm. It knows launches only through a Bench."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from commtune.errors import RunError
from commtune.node.facts import digest
from commtune.programs.collectives import RULED
from commtune.search.candidates import Candidate
from commtune.search.compare import Claim, Comparison, Measure, check_harmless, confirm
from commtune.search.rules import RuleSearch
from commtune.sweep.rccl.arms import DEFAULT, Arm, Bench, Case, Setting, Trial
from commtune.sweep.rccl.rulebook import Rulebook, Spans, exactly
from commtune.sweep.rccl.settings import Settings
from commtune.sweep.rccl.spans import gaps_in, middle_picks, widen
from commtune.sweep.rccl.suspects import Suspects, describe
from commtune.units import format_size

# What proving one case's rules usually takes: the sizes between, 8 to confirm, the final file.
PROOF_LAUNCHES = 11
# Beyond this many at once, a round of the search learns less from the one before than it saves.
WIDEST_ROUND = 4
# A size that takes this many times as long as the next larger one is a stall, not a measurement.
STALL = 2.0
SMALLEST_CHECKED = 4096
# Fresh confirmations, with fewer rules each time, after one in which the rules failed a launch.
RETRIES = 2


@dataclass
class Outcome:
    """What is proven so far. It stands even if the time limit ends the run."""

    defaults: dict[Case, Trial] = field(default_factory=dict)
    arm: Arm = DEFAULT
    variables: Setting = field(default_factory=dict)  # the tuned part of `arm.env`
    spans: dict[Case, Spans] = field(default_factory=dict)
    comparisons: dict[Case, Comparison] = field(default_factory=dict)  # against the default
    checked: list[Case] = field(default_factory=list)  # other cases that were found unharmed
    knob_effects: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Tuning:
    """`start` holds an earlier run's winners."""

    def __init__(
        self,
        bench: Bench,
        settings: Settings,
        seed: int,
        start: Mapping[Case, Mapping[int, Candidate]] | None = None,
    ) -> None:
        self.bench = bench
        self.settings = settings
        self.seed = seed
        self.start = start or {}
        self.cases = cases_of(settings)
        self.sizes = settings.watched_sizes
        self.book = Rulebook(settings.plugin)
        self.outcome = Outcome()
        self.reads_rules = settings.tuner.lower() != "none"
        self._savings: dict[Case, dict[int, float]] = {}
        self._last_failure = Trial(DEFAULT)

    def tune_rules(self) -> None:
        for case in self.cases:
            self.outcome.defaults[case] = self._measure_default(case)
        self.reads_rules &= bool(self.settings.plugin) or _may_have_tuner(self.bench.versions)
        ruled = [case for case in self.cases if case.collective in RULED]
        picks = {case: self._search(case, len(ruled)) for case in ruled if self.reads_rules}
        winners = {case: found for case, found in picks.items() if found}
        if winners and self.book.resets_everything:  # the fillers are made from these
            self.measure(self.cases[0], "default/middles", DEFAULT, self.middles)
            for case, sizes in self.others():
                self._launches(case, {"default": DEFAULT}, sizes, "check")("default", 0)
        spans = {case: self.widened(case, found) for case, found in winners.items()}
        for case in winners:
            self._prove(case, spans)

    def measure(self, case: Case, name: str, arm: Arm, sizes: Sequence[int] = ()) -> Trial:
        trial = self.bench.measure(case, name, arm, sizes or self.sizes)
        self.book.observe(case, trial)
        if trial.failure:
            self._last_failure = trial
        return trial

    @property
    def middles(self) -> list[int]:
        return [gap.middle for gap in gaps_in(self.sizes)]

    def candidates(self, case: Case) -> list[Candidate]:
        # ROCm 6.4.0 can give wrong sums with LL under graphs while MSCCL++ is on.
        unsafe = self.bench.versions.get("rocm") == "6.4.0" and self.bench.versions.get("mscclpp")
        return [
            candidate
            for candidate in self.settings.rule_candidates
            if candidate.algo != "tree" or case.collective == "all_reduce"
            if candidate.proto != "ll" or not unsafe
        ]

    def tell(self, search: RuleSearch, case: Case, trial: Trial, sizes: Sequence[int]) -> None:
        asked = {size: pick for size, pick in trial.arm.picks.items() if size in sizes}
        if trial.failure:
            search.tell_failure(asked, [size for size in trial.wrong if size in asked])
            return
        ran = {
            size: trial.ran[size]
            for size in sizes
            if size in asked or self.book.as_default(case, size, trial.ran[size])
        }
        search.tell(asked, ran, {size: trial.times[size] for size in ran}, trial.place)

    def widened(
        self, case: Case, picks: Mapping[int, Candidate], env: Setting | None = None
    ) -> Spans:
        gaps = gaps_in(self.sizes)
        tried = middle_picks(picks, gaps)
        if not tried:
            return exactly(picks)
        arm = self.book.arm(case, {case: exactly(tried)}, env)
        trial = self.measure(case, "between/tuned", arm, self.middles)
        own = self.outcome.defaults[case]
        seen = [own, *(t for t in self.bench.past(case, "search") if t.place == own.place)]
        default = {  # the lowest seen, since the first launch may be cold
            size: min(t.times[size] for t in seen if size in t.times and size not in t.arm.picks)
            for size in self.sizes
        }
        return widen(
            picks,
            gaps,
            default,
            {} if trial.failure else trial.times,
            lambda: self.measure(case, "default/middles", DEFAULT, self.middles).times,
        )

    def compare(
        self, case: Case, arms: Mapping[str, Arm], claims: Sequence[Claim]
    ) -> dict[Claim, Comparison]:
        name = "confirm/" + digest([[arm.env, arm.rules] for arm in arms.values()])[:6]
        seed = random.Random(f"{self.seed}/{case.name}/{name}").getrandbits(32)
        return confirm(self._launches(case, arms, self.sizes, name), claims, seed)

    def others(self) -> list[tuple[Case, list[int]]]:
        """The other collectives at the tuned rank counts, and the tuned ones at other counts."""
        settings, first = self.settings, self.cases[0]
        cases = [first._replace(collective=name) for name in settings.also_check]
        cases += [first._replace(ranks=ranks) for ranks in settings.also_check_ranks]
        count = (settings.also_check_up_to // SMALLEST_CHECKED).bit_length()
        sizes = [SMALLEST_CHECKED << shift for shift in range(count)]
        return [(case, sizes) for case in dict.fromkeys(cases) if case not in self.cases]

    def harm_elsewhere(self, arm: Arm, against: Arm, cases: Sequence[Case] = ()) -> str:
        """What `arm` breaks between the tuned sizes, in `cases` or in others. Empty if nothing."""
        checks = [(self.cases[0], self.middles), *((case, self.sizes) for case in cases)]
        others = self.others()
        for case, sizes in filter(lambda check: check[1], [*checks, *others]):
            arms = {"default": Arm(against.env, against.rules), "tuned": Arm(arm.env, arm.rules)}
            launches = self._launches(case, arms, sizes, "check")
            result = check_harmless(launches, "tuned", "default", self.seed)
            if result.failed:
                return f"{case} failed or gave wrong values"
            if slower := [*result.worse, *result.undecided]:
                return f"{case} was slower at {format_size(slower[0])}"
        self.outcome.checked = [case for case, _ in others]
        return ""

    def _launches(
        self, case: Case, arms: Mapping[str, Arm], sizes: Sequence[int], name: str
    ) -> Measure:
        def launch(arm: str, index: int) -> Mapping[int, float] | None:
            trial = self.measure(case, f"{name}/{arm}/{index}", arms[arm], sizes)
            return None if trial.failure else trial.times

        return launch

    def _measure_default(self, case: Case) -> Trial:
        def stalls(trial: Trial) -> list[int]:
            return [a for a, b in pairwise(self.sizes) if trial.times[a] > STALL * trial.times[b]]

        trial = self.measure(case, "default/first", DEFAULT)
        if stalls(trial):
            trial = self.measure(case, "default/again", DEFAULT)
            if stalled := stalls(trial):
                self.outcome.warnings.append(
                    f"The default {case} is over twice as slow at {format_size(stalled[0])} as at "
                    "the next larger size. See what `commtune node` says of NUMA balancing."
                )
        return trial

    def _search(self, case: Case, cases_to_prove: int) -> dict[int, Candidate]:
        sizes, candidates = list(self.settings.sizes), self.candidates(case)
        if not candidates or not any(self.outcome.defaults[case].ran[size] for size in sizes):
            return {}
        search = RuleSearch(sizes, candidates, self.seed, self.start.get(case))
        width = min(self.bench.places(case, self.sizes, split=False), WIDEST_ROUND)
        self.bench.explore(case, "default/first", [DEFAULT] * width, self.sizes)
        for trial in self.bench.past(case, "default"):
            if sizes[0] in trial.times:
                self.tell(search, case, trial, sizes)
        trials, count = self.bench.past(case, "search"), 0
        while True:
            for trial in trials:
                if not trial.failure and not trial.loaded_ours:
                    return self._without_tuner()
                self.book.observe(case, trial)
                self.tell(search, case, trial, sizes)
            count += len(trials)
            asked = search.ask(width)
            if not asked or not self.bench.affords(1 + PROOF_LAUNCHES * cases_to_prove):
                gains = search.gains()
                self._savings[case] = {
                    s: gain * self.settings.sizes[s] for s, gain in gains.items()
                }
                return search.winners()
            arms = [self.book.arm(case, {case: exactly(picks)}) for picks in asked]
            trials = self.bench.explore(case, f"search/{count}", arms, self.sizes)

    def _without_tuner(self) -> dict[int, Candidate]:
        if self.settings.plugin:
            raise RunError(
                f"the tuner plugin {self.settings.plugin} did not load the rules. Check its path "
                "on the node, and that it is built for this RCCL's tuner interface"
            )
        self.reads_rules = False
        return {}

    def _prove(self, case: Case, spans: dict[Case, Spans]) -> None:
        """Confirm the file as it would be exported, and keep the rules that hold."""
        proposed, spans[case] = spans[case], {}
        proven = {each: spans[each] for each in self.outcome.spans}
        proposed, arm, result = self._confirm_what_runs(case, proven, proposed)
        kept = {size: proposed[size] for size in result.better}
        final = self.book.arm(case, {**proven, case: kept})
        problem = ""
        if result.failed:
            problem = f"a launch failed ({self._last_failure.failure})"
        elif slower := [size for size in result.worse if size not in proposed]:
            problem = f"{format_size(slower[0])}, which has no rule, got slower"
        elif kept and final != arm:
            problem = self._check_final(case, final)
        if kept and not problem and self.book.resets_everything:
            problem = self.harm_elsewhere(final, DEFAULT, [c for c in self.cases if c != case])
        if problem:
            self.outcome.warnings.append(f"The rules for {case} were dropped: {problem}.")
            return
        self.outcome.comparisons[case] = result
        if kept:
            spans[case] = self.outcome.spans[case] = kept
            self.outcome.arm = final

    def _confirm_what_runs(
        self, case: Case, proven: Mapping[Case, Spans], proposed: Spans
    ) -> tuple[Spans, Arm, Comparison]:
        """One rule that hangs must not cost the gains of all the others."""
        suspects = Suspects(
            {s: span.candidate for s, span in proposed.items()}, self._savings[case]
        )
        tried, causes = proposed, []
        for retries in reversed(range(RETRIES + 1)):
            untouched = tuple(size for size in self.sizes if size not in tried)
            claim = Claim("tuned", "default", tuple(tried), untouched)
            arm = DEFAULT
            # If confirmation shows that the file needs fillers, it is another file.
            while arm != (arm := self.book.arm(case, {**proven, case: tried})):
                result = self.compare(case, {"default": DEFAULT, "tuned": arm}, [claim])[claim]
            if not result.failed or not retries or self._last_failure.arm == DEFAULT:
                break
            causes.append(self._last_failure.failure)
            suspects.narrow(self._last_failure)
            if not suspects.picks:
                break
            tried = {size: proposed[size] for size in suspects.picks}
        if causes and not result.failed:
            dropped = {size: span.candidate for size, span in proposed.items() if size not in tried}
            self.outcome.warnings.append(
                f"A launch with all the rules for {case} failed ({causes[0]}). The others were "
                f"confirmed afresh without {describe(dropped)}."
            )
        return tried, arm, result

    def _check_final(self, case: Case, final: Arm) -> str:
        """Dropping rules cannot slow the rest, as long as each size runs what it should."""
        trial = self.measure(case, "final", final)
        if trial.failure:
            return f"the final file failed: {trial.failure}"
        for size in self.sizes:
            if size not in final.picks and not self.book.as_default(case, size, trial.ran[size]):
                return f"under the final file {format_size(size)} did not run as the default does"
        return ""


def cases_of(settings: Settings) -> list[Case]:
    return [
        Case(name, ranks, settings.nodes)
        for name in settings.collectives
        for ranks in settings.ranks
    ]


def _may_have_tuner(versions: Mapping[str, str]) -> bool:
    """RCCL 2.28 came with and without its own; a launch settles it. NCCL has none."""
    release = versions.get("rccl", "").split(".")[:2]
    return all(map(str.isdigit, release)) and tuple(map(int, release)) >= (2, 28)
