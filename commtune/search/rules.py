"""The search for tuner rules: which candidate each size should run in the next launch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from commtune.search.candidates import Candidate
from commtune.search.compare import MIN_GAIN
from commtune.search.estimate import Floats, Mask, expected_saving
from commtune.search.evidence import OFFSET_UNKNOWN, Evidence
from commtune.search.surface import NOISE, Reading, Surface

Rules = dict[int, Candidate]

# Expected savings, in log time: what a launch must promise on average over the sizes, or at one
# size, and what a size must promise to be given a candidate in a launch that runs anyway.
WORTH_A_LAUNCH = 0.003
WORTH_A_LAUNCH_ALONE = 0.03
# Until some size gains this much there is nothing to confirm, so launches go to looking harder.
CLEAR_GAIN, WORTH_LOOKING = 0.04, 0.002
WORTH_A_ROW = 0.0002
# A row that would be idle is still not given to a request expected to be this far behind.
LONGEST_SHOT = 0.6
# Requests are tried together up to this chance of failing, which halves a list of suspects.
MAX_RISK = 0.55
MAX_LAUNCHES = 40
# Real curves have cliffs: now and then the model is this many times more wrong than it expects.
SURPRISE_CHANCE, SURPRISE_SPREAD = 0.1, 3.0
# Candidates this close in log time are tied, and the one that makes the shorter file is taken.
TIE = 0.005
MARGIN = -math.log1p(-MIN_GAIN)


class _Belief:
    """The model's view of every request that is still allowed, as arrays over those requests."""

    def __init__(
        self, evidence: Evidence, sizes: Sequence[int], candidates: Sequence[Candidate]
    ) -> None:
        self.default, readings = evidence.readings()
        self.sizes = [s for s in sizes if s in self.default and s not in evidence.bypassed]
        wanted = [(s, c) for s in self.sizes for c in candidates if c not in evidence.wrong]
        runs = {request: evidence.substitutions.runs_as(*request) for request in wanted}
        self.requests = [request for request in wanted if runs[request]]
        if not self.requests:
            return
        cells = [(size, runs[size, asked] or asked) for size, asked in self.requests]
        defaults = [
            Reading((size, ran), self.default[size], -1, OFFSET_UNKNOWN)
            for size, ran in evidence.default_ran.items()
            if size in self.sizes
        ]
        self.surface = Surface(cells, readings + defaults, self.default)
        self.size = np.array([self.sizes.index(size) for size, _ in self.requests])
        self.risk = np.array(evidence.suspicion.risks(self.requests))
        self.alike = np.unique([f"{size} {ran}" for size, ran in cells], return_inverse=True)[1]

        rows = Counter(reading.cell for reading in readings)
        asked = np.array([evidence.requests.get(request, 0) for request in self.requests])
        seen = np.array([rows[cell] for cell in cells])
        doubted = np.array([cell in self.surface.suspects for cell in cells]) & (seen == 1)
        self.as_default = np.array([evidence.default_ran.get(size) == ran for size, ran in cells])
        self.measured = (seen > 0) & ~doubted & ~self.as_default & (self.risk < MAX_RISK)
        self.asked = asked > 0
        # The only repeat is deliberate: one more look at a row that was implausibly slow.
        fresh = ((seen == 0) & (asked == 0)) | (doubted & (asked < 2))
        self.open = fresh & ~self.as_default & (self.risk < MAX_RISK)

    def leader(self, size: int, margin: float = MARGIN) -> int | None:
        """The best measured request at a size, if it is clearly ahead of the default."""
        if not self.requests or size not in self.sizes:
            return None
        at = np.flatnonzero(self.measured & (self.size == self.sizes.index(size)))
        if not len(at):
            return None
        best = at[self.surface.mean[at].argmin()]
        return int(best) if self.surface.mean[best] < self.default[size] - margin else None

    @cached_property
    def has_clear_gain(self) -> bool:
        return any(self.leader(size, CLEAR_GAIN) is not None for size in self.sizes)

    def tied(self, size: int) -> set[Candidate]:
        """The leader, whatever ran as it did, and whatever was measured to be as fast."""
        # Before the defaults are kept for good, a doubtful gain gets its confirmation.
        margin = MARGIN if self.has_clear_gain else MARGIN / 2
        leader = self.leader(size, margin)
        if leader is None:
            return set()
        bar = min(self.surface.mean[leader] + TIE, self.default[size] - margin)
        at = self.measured & (self.size == self.size[leader]) & (self.surface.mean <= bar)
        return {self.requests[request][1] for request in np.flatnonzero(at)}


class RuleSearch:
    """Every size gets its own candidate in every launch. All state follows from the tells."""

    def __init__(self, sizes: Iterable[int], candidates: Iterable[Candidate], seed: int) -> None:
        self._sizes = sorted(set(sizes))
        self._candidates = sorted(set(candidates))
        self._seed = seed
        self._evidence = Evidence()

    def tell(
        self,
        asked: Mapping[int, Candidate],
        ran: Mapping[int, Candidate | None],
        times: Mapping[int, float],
        node: str = "",
    ) -> None:
        """A finished launch. A size absent from `asked` ran the default.

        `ran[size]` is None where a bypass took the size, and has 0 channels where the log does
        not give them. A size absent from `ran` ran as asked.
        """
        self._evidence.record(asked, ran, times, node)
        self.__dict__.pop("_belief", None)

    def tell_failure(self, asked: Mapping[int, Candidate], wrong_sizes: Iterable[int] = ()) -> None:
        """A launch that crashed or hung, or gave wrong values at `wrong_sizes`."""
        self._evidence.record_failure(asked, wrong_sizes)
        self.__dict__.pop("_belief", None)

    def ask(self, count: int = 1) -> list[Rules]:
        """Up to `count` launches to run at once, or none when the search is finished."""
        count = min(count, MAX_LAUNCHES - self._evidence.trials)
        if count < 1 or not self._belief.requests:
            return []
        return self._propose(count)

    def winners(self) -> Rules:
        """The sizes worth confirming. Neighbours share a tied candidate, of the fewest channels."""
        runs: list[tuple[list[int], set[Candidate]]] = [([], set())]
        for size in self._sizes:
            tied = self._belief.tied(size)
            sizes, shared = runs[-1]
            if shared & tied:
                runs[-1] = [*sizes, size], shared & tied
            else:
                runs.append(([size], tied))
        return {
            size: min(shared, key=lambda candidate: (candidate.channels, candidate))
            for sizes, shared in runs
            for size in sizes
            if shared
        }

    def gains(self) -> dict[int, float]:
        """The share of the default's time that each winner is expected to save."""
        times, default = self.best_times(), self._belief.default
        return {size: 1 - times[size] / math.exp(default[size]) for size in self.winners()}

    def best_times(self) -> dict[int, float]:
        """The expected time at each size: its winner's, or else the default's."""
        belief = self._belief
        times = {size: math.exp(log) for size, log in belief.default.items()}
        for size, candidate in self.winners().items():
            times[size] = math.exp(belief.surface.mean[belief.requests.index((size, candidate))])
        return times

    @cached_property
    def _belief(self) -> _Belief:
        return _Belief(self._evidence, self._sizes, self._candidates)

    def _propose(self, count: int) -> list[Rules]:
        belief = self._belief
        outlook = _Outlook(belief)
        ties = 1 + 0.01 * np.random.default_rng(abs(self._seed)).random(len(belief.requests))
        available = belief.open.copy()
        alone = WORTH_A_LAUNCH_ALONE if belief.has_clear_gain else WORTH_LOOKING
        launches: list[Rules] = []
        while len(launches) < count:
            rules: Rules = {}
            promised = []
            free, risk = available.copy(), 0.0
            while True:
                free &= risk + belief.risk < MAX_RISK
                value = outlook.expected_saving() * (1 - belief.risk) * ties * free
                pick = int(value.argmax())
                if value[pick] < WORTH_A_ROW:
                    break
                size, rules[size] = belief.requests[pick]
                promised.append(value[pick])
                risk += belief.risk[pick]
                free &= belief.size != belief.size[pick]
                available &= belief.alike != belief.alike[pick]
                outlook.assume_measured(pick)
            if not rules or (
                sum(promised) < WORTH_A_LAUNCH * len(belief.sizes) and max(promised) < alone
            ):
                break
            for pick in self._long_shots(outlook, available, rules):
                rules[belief.requests[pick][0]] = belief.requests[pick][1]
                available &= belief.alike != belief.alike[pick]
            launches.append(dict(sorted(rules.items())))
        return launches

    def _long_shots(self, outlook: "_Outlook", available: Mask, rules: Rules) -> Iterator[int]:
        """Idle rows are free, so they try the runner-up, in case a cliff has fooled the model.

        Every third stays with the default, to show the launch's level.
        """
        belief = self._belief
        safe = available & (belief.risk == 0) & (outlook.lead > -LONGEST_SHOT)
        for index, size in enumerate(belief.sizes):
            at = np.flatnonzero(safe & (belief.size == index))
            if len(at) and size not in rules and (index + self._evidence.trials) % 3:
                yield int(at[outlook.lead[at].argmax()])


def promise(lead: Floats, variance: Floats) -> Floats:
    usual = expected_saving(lead, variance)
    surprising = expected_saving(lead, SURPRISE_SPREAD**2 * variance)
    return (1 - SURPRISE_CHANCE) * usual + SURPRISE_CHANCE * surprising


class _Outlook:
    """Each request's lead over its size's leader, as launches are planned but not yet run."""

    def __init__(self, belief: _Belief) -> None:
        surface = self._surface = belief.surface
        self._leader = np.full(len(belief.requests), -1)
        self.lead = np.empty(len(belief.requests))
        self._variance = surface.variance.copy()
        self._planned = np.empty((0, len(belief.requests)))
        for index, size in enumerate(belief.sizes):
            at, leader = belief.size == index, belief.leader(size)
            if leader is None:
                self.lead[at] = belief.default[size] - MARGIN - surface.mean[at]
            else:
                self._leader[at] = leader
                self.lead[at] = surface.mean[leader] - surface.mean[at]
                self._variance[at] += surface.variance[leader] - 2 * surface.covariance(leader)[at]

    def expected_saving(self) -> Floats:
        return promise(self.lead, self._variance)

    def assume_measured(self, request: int) -> None:
        """What a row will teach does not depend on its result, so later picks can allow for it."""
        shared = self._surface.covariance(request) - self._planned[:, request] @ self._planned
        shared /= math.sqrt(shared[request] + NOISE**2)
        self._planned = np.vstack([self._planned, shared])
        self._variance -= (shared - np.where(self._leader < 0, 0, shared[self._leader])) ** 2
