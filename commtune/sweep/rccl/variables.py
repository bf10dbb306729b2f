"""Tuning the variables that only a new process reads, on top of the confirmed rules."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from commtune.config.catalog import Knob, catalog
from commtune.programs.collectives import RULED
from commtune.programs.tuner_file import PINNING
from commtune.search.candidates import Candidate
from commtune.search.compare import MIN_GAIN, Claim, combine
from commtune.search.knobs import KnobSearch
from commtune.search.rules import RuleSearch, UniformSearch
from commtune.sweep.rccl.arms import DEFAULT, Arm, Setting, Trial
from commtune.sweep.rccl.rulebook import PLUGIN, exactly
from commtune.sweep.rccl.tune import Tuning
from commtune.units import format_size

# A second look, knobs taken out one by one, three arms confirmed, and the other collectives.
PROOF_LAUNCHES = 36
SPLIT_FROM_TRIALS = 8
FINALISTS = 3
# In one launch, a smaller change at a size may be noise.
NOTICEABLE = 0.04
LEAST_GAIN = 0.01


def pinned(candidate: Candidate) -> Setting:
    """The variables that ask for one candidate at every size."""
    values = (*candidate.family, candidate.channels, candidate.channels)
    return {
        name: catalog()[name].spelled(str(value))
        for name, value in zip(PINNING, values, strict=True)
    }


class VariableTuning:
    """A setting holds only the variables that differ from `baseline`, the node's own."""

    def __init__(
        self,
        tuning: Tuning,
        baseline: Mapping[str, str],
        study: Path | None = None,
        start: Setting | None = None,
    ) -> None:
        self._tuning = tuning
        self._bench, self._settings, self._outcome = tuning.bench, tuning.settings, tuning.outcome
        self._case = tuning.cases[0]
        self._baseline = baseline
        self._study = study
        self._start = [start] if start else []
        self._incumbent = self._outcome.arm
        pinnable = not tuning.reads_rules and self._case.collective in RULED
        self._candidates = [
            candidate
            for candidate in tuning.candidates(self._case) * pinnable
            if candidate.algo in ("ring", "tree")
        ]
        self._knobs = self._readable_knobs()
        self._references: dict[str, Mapping[int, float]] = {}
        self._trials: list[Trial] = []
        self._unread: Counter[str] = Counter()
        self._read: set[str] = set()
        # Rules for the sizes that a setting frees from DDA or MSCCL, searched in the same launches.
        default = self._outcome.defaults[self._case]
        self._bypassed = [size for size in self._settings.sizes if not default.ran[size]]
        self._freed: RuleSearch | None = None
        self._freed_sizes: dict[str, set[int]] = {}

    def tune(self) -> None:
        if not self._knobs or not self._settings.trials or not self._bench.affords(PROOF_LAUNCHES):
            return
        self._search()
        ranked = sorted((t for t in self._trials if not t.failure), key=self._score)
        finalists = {str(self._setting_of(t)): t for t in reversed(ranked[: FINALISTS * 2])}
        for trial in sorted(finalists.values(), key=self._score)[:FINALISTS]:
            setting = self._setting_of(trial)
            if setting and self._score(trial) < 1 - LEAST_GAIN and self._prove(setting):
                return

    def _readable_knobs(self) -> dict[str, Knob]:
        knobs = dict(self._settings.knobs)
        for name in PINNING if self._candidates else ():
            values = dict.fromkeys(pinned(candidate)[name] for candidate in self._candidates)
            knobs.setdefault(name, catalog()[name].model_copy(update={"values": [None, *values]}))
        rccl, rocm = (self._bench.versions.get(name, "") for name in ("rccl", "rocm"))
        nvidia = "nccl" in self._bench.versions
        for name, knob in list(knobs.items()):
            if (nvidia and name.startswith(("RCCL_", "HIP_", "GPU_"))) or not knob.read_by(
                rccl, rocm
            ):
                self._outcome.knob_effects[name] = "dead: this version does not read it"
                del knobs[name]
        return knobs

    def _search(self) -> None:
        bench, case, sizes = self._bench, self._case, self._tuning.sizes
        split = self._settings.groups and self._settings.trials >= SPLIT_FROM_TRIALS
        width = min(bench.places(case, sizes, split=split), self._settings.trials)
        bench.explore(case, "reference/0", [self._incumbent] * width, sizes)
        self._references = {t.place: t.times for t in bench.past(case, "reference") if t.times}
        weights = self._settings.sizes
        uniform = UniformSearch(weights, self._candidates, self._tuning.seed, weights=weights)
        for trial in bench.past(case, "reference") if self._candidates else ():
            self._tuning.tell(uniform, case, trial, list(weights))
        search = self._new_search()
        trials = bench.past(case, "knobs")
        while True:
            for trial in trials:
                if self._candidates and trial.arm.picks:
                    self._tuning.tell(uniform, case, trial, list(weights))
                if self._absorb(trial):  # better rules for freed sizes change the earlier scores
                    search = self._new_search()
                else:
                    self._tell(search, trial)
            count = min(width, self._settings.trials - len(self._trials))
            if not bench.affords(1 + PROOF_LAUNCHES):
                break
            arms = self._next_arms(search, uniform, count)
            if not arms:
                break
            trials = bench.explore(case, f"knobs/{len(self._trials)}", arms, sizes)
        search.save()
        self._describe_knobs(search)

    def _next_arms(self, search: KnobSearch, uniform: UniformSearch, count: int) -> list[Arm]:
        if count > 0 and self._candidates and (asked := uniform.ask(count)):
            return [Arm(self._changes(pinned(next(iter(p.values())))), None, p) for p in asked]
        settings = [self._changes(setting) for setting in search.ask(count)] if count > 0 else []
        asked = self._freed.ask(max(1, len(settings))) if self._freed else []
        if asked and not settings:  # the knobs are done, and the freed sizes are not
            freeing = [t for t in self._trials if any(t.ran.get(size) for size in asked[0])]
            settings = [self._setting_of(min(freeing, key=self._score))]
        return [
            self._arm(s, asked[at] if at < len(asked) else None) for at, s in enumerate(settings)
        ]

    def _new_search(self) -> KnobSearch:
        space = {
            name: [self._baseline.get(name), *knob.values] for name, knob in self._knobs.items()
        }
        start = [self._whole(setting) for setting in self._start]
        search = KnobSearch(
            space, self._tuning.seed, self._study, self._case.name, start, self._allowed
        )
        search.tell(self._whole({}), 1.0)
        for trial in self._trials:
            self._tell(search, trial)
        return search

    def _tell(self, search: KnobSearch, trial: Trial) -> None:
        score = None if trial.failure else self._score(trial)
        search.tell(self._whole(self._setting_of(trial)), score)

    def _absorb(self, trial: Trial) -> bool:
        """Note what was read and what was freed. True if the search for rules has learnt more."""
        self._trials.append(trial)
        if trial.failure:
            return False
        self._read |= trial.read
        self._unread.update(name for name, value in trial.arm.env.items() if value)
        freed = [size for size in self._bypassed if trial.ran[size]]
        if not freed or not self._tuning.reads_rules:
            return False
        candidates = self._tuning.candidates(self._case)
        self._freed = self._freed or RuleSearch(self._bypassed, candidates, self._tuning.seed)
        # A size's first time without a bypass is what its rules have to beat.
        seen = self._freed_sizes.setdefault(trial.place, set())
        told = [size for size in freed if size in seen or size not in trial.arm.picks]
        seen.update(told)
        self._tuning.tell(self._freed, self._case, trial, told)
        return True

    def _allowed(self, whole: Setting) -> bool:
        setting = self._changes(whole)
        floor, ceiling = (int(whole.get(name) or 0) for name in PINNING[2:])
        if (ceiling and floor > ceiling) or any(map(self._is_dead, setting)):
            return False
        if (
            self._bench.versions.get("rocm") == "6.4.0"
            and setting.get("RCCL_MSCCLPP_ENABLE") == "1"
        ):
            return False
        only = self._settings.only
        return not only or _folded(setting) in map(_folded, only)

    def _is_dead(self, name: str) -> bool:
        """Twice, since some knobs are read only when another is on."""
        return self._knobs[name].logged and name not in self._read and self._unread[name] > 1

    def _score(self, trial: Trial) -> float:
        """Time over the incumbent's. A size that loses counts extra: it would bar the export."""
        reference = self._references.get(trial.place)
        if not reference:
            return 1.0
        best = self._freed.best_times() if self._freed else {}
        weights = self._settings.sizes
        ratios = {
            size: (best.get(size) if trial.ran[size] else None) or trial.times[size]
            for size in weights
        }
        ratios = {size: time / reference[size] for size, time in ratios.items()}
        losses = [min(max(math.log(r) - NOTICEABLE, 0), 0.2) for r in ratios.values()]
        return combine(ratios, weights) * math.exp(2 * sum(losses) / len(losses))

    def _prove(self, setting: Setting) -> bool:
        tuning, case = self._tuning, self._case
        reference = tuning.measure(case, "screen/incumbent", self._incumbent)
        trial = tuning.measure(case, "screen/setting", self._arm(setting))
        if reference.failure or not self._gaining(trial, reference):
            return False
        for name in list(setting):
            rest = {key: value for key, value in setting.items() if key != name}
            unread = setting[name] and self._knobs[name].logged and name not in trial.read
            if unread and not rest:
                return False
            if rest and self._allowed(self._whole(rest)):
                without = tuning.measure(case, "screen/setting", self._arm(rest))
                if unread or (not without.failure and not self._gaining(trial, without)):
                    setting, trial = rest, without
        points = self._gaining(trial, reference)
        return bool(points) and self._confirm(setting, points, trial)

    def _confirm(self, setting: Setting, points: Sequence[int], trial: Trial) -> bool:
        tuning, case, outcome = self._tuning, self._case, self._outcome
        freed = {
            s: pick for s, pick in trial.arm.picks.items() if s in self._bypassed and trial.ran[s]
        }
        spans = {
            **outcome.spans.get(case, {}),
            **(tuning.widened(case, freed, setting) if freed else {}),
        }
        tuned = tuning.book.arm(case, {**outcome.spans, case: spans}, setting)
        arms = {"default": DEFAULT, "tuned": tuned}
        claims = [Claim("tuned", "default", tuple(sorted({*points, *outcome.spans.get(case, {})})))]
        if self._incumbent != DEFAULT:
            arms["rules"] = self._incumbent
            claims.append(Claim("tuned", "rules", tuple(points)))
        results = tuning.compare(case, arms, claims)
        problem = ""
        for claim, result in results.items():
            slower = [
                *result.worse,
                *(size for size in result.undecided if size not in claim.points),
            ]
            if result.failed or slower or not result.better:
                where = (
                    f"{format_size(slower[0])} got slower" if slower else "no gain was confirmed"
                )
                problem = "a launch failed or gave wrong values" if result.failed else where
        problem = problem or tuning.harm_elsewhere(tuned, self._incumbent, tuning.cases[1:])
        if problem:
            shown = " ".join(f"{name}={value or 'unset'}" for name, value in setting.items())
            outcome.warnings.append(f"{shown} looked faster and was dropped: {problem}.")
            return False
        outcome.arm, outcome.variables = tuned, setting
        outcome.spans[case], outcome.comparisons[case] = spans, results[claims[0]]
        outcome.knob_effects |= {name: f"tuned: {v or 'unset'}" for name, v in setting.items()}
        return True

    def _gaining(self, trial: Trial, other: Trial) -> list[int]:
        """The sizes where `trial` is ahead, if it is noticeably so somewhere and ahead overall."""
        if trial.failure:
            return []
        weights = self._settings.sizes
        ratios = {size: trial.times[size] / other.times[size] for size in weights}
        ahead = (
            min(ratios.values()) < 1 - NOTICEABLE and combine(ratios, weights) < 1 - LEAST_GAIN / 2
        )
        return [size for size, ratio in ratios.items() if ahead and ratio < 1 - 1.5 * MIN_GAIN]

    def _describe_knobs(self, search: KnobSearch) -> None:
        for name, swing in search.importance().items():
            tried = [t for t in self._trials if name in t.arm.env]
            effect = f"moves the time by up to {swing:.0%}" if swing >= LEAST_GAIN else "no effect"
            if not tried:
                effect = "not tried"
            elif all(t.failure for t in tried):
                effect = f"failed: {tried[0].failure}"
            elif self._knobs[name].logged and self._unread[name] and name not in self._read:
                effect = "dead: RCCL never read it"
            self._outcome.knob_effects[name] = effect

    def _arm(self, setting: Setting, picks: Mapping[int, Candidate] | None = None) -> Arm:
        if picks is None:
            picks = self._freed.winners() if self._freed else {}
        spans = {**self._outcome.spans.get(self._case, {}), **exactly(picks)}
        return self._tuning.book.arm(
            self._case, {**self._outcome.spans, self._case: spans}, setting
        )

    def _setting_of(self, trial: Trial) -> Setting:
        return {name: value for name, value in trial.arm.env.items() if name != PLUGIN}

    def _whole(self, setting: Setting) -> Setting:
        return {name: setting.get(name, self._baseline.get(name)) for name in self._knobs}

    def _changes(self, whole: Setting) -> Setting:
        return {name: value for name, value in whole.items() if value != self._baseline.get(name)}


def _folded(setting: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value.lower() for name, value in setting.items() if value}
