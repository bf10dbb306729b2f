"""The search for one candidate for all sizes, where RCCL reads no tuner file."""

from collections.abc import Iterable, Mapping

import numpy as np

from commtune.search.candidates import Candidate
from commtune.search.estimate import Floats, Mask
from commtune.search.rules import MARGIN, MAX_RISK, WORTH_A_LAUNCH, Rules, RuleSearch, promise
from commtune.search.surface import NOISE


class UniformSearch(RuleSearch):
    """A candidate's score is the weighted geometric mean of its times."""

    def __init__(
        self, weights: Mapping[int, float], candidates: Iterable[Candidate], seed: int
    ) -> None:
        super().__init__(weights, candidates, seed)
        self._weights = weights

    def winner(self) -> Candidate | None:
        """The best measured candidate, if its score is clearly ahead of the default's."""
        belief = self._belief
        scores = {
            candidate: mix @ belief.surface.mean
            for candidate, mix in self._mixes().items()
            if belief.asked[mix > 0].all()
        }
        best = min(scores, key=scores.__getitem__, default=None)
        return best if best and scores[best] < self._default_score() - MARGIN else None

    def winners(self) -> Rules:
        winner = self.winner()
        return dict.fromkeys(self._belief.sizes, winner) if winner else {}

    def _mixes(self) -> dict[Candidate, Floats]:
        """Each usable candidate's weights over the requests."""
        belief = self._belief
        weights = np.array([self._weights.get(size, 0) for size, _ in belief.requests], dtype=float)
        total = sum(self._weights.get(size, 0) for size in belief.sizes)
        mixes = {}
        for candidate in self._candidates:
            at = np.array([asked == candidate for _, asked in belief.requests])
            if total and at.sum() == len(belief.sizes) and belief.risk[at].max() < MAX_RISK:
                mixes[candidate] = weights * at / total
        return mixes

    def _default_score(self) -> float:
        weights = [self._weights.get(size, 0) for size in self._belief.sizes]
        logs = [self._belief.default[size] for size in self._belief.sizes]
        return float(np.average(logs, weights=weights))

    def _propose(self, count: int) -> list[Rules]:
        belief, mixes = self._belief, self._mixes()
        if not mixes:
            return []
        candidates, mix = list(mixes), np.array(list(mixes.values()))
        mean, covariance = mix @ belief.surface.mean, belief.surface.covariance_of(mix)
        winner = self.winner()
        bar = mean[candidates.index(winner)] if winner else self._default_score() - MARGIN
        free = np.array([belief.open[m > 0].any() and not belief.asked[m > 0].any() for m in mix])
        launches: list[Rules] = []
        while len(launches) < count:
            value = promise(bar - mean, covariance.diagonal()) * free
            pick = int(value.argmax())
            if value[pick] < WORTH_A_LAUNCH:
                break
            launches.append(dict.fromkeys(belief.sizes, candidates[pick]))
            free[pick] = False
            shared = covariance[pick]
            covariance = covariance - np.outer(shared, shared) / (shared[pick] + NOISE**2)
        return launches or self._step_down(candidates, mean, free)

    def _step_down(self, candidates: list[Candidate], mean: Floats, free: Mask) -> list[Rules]:
        """The leader may stand just past a cliff, which the model cannot foresee."""
        mixes, asked = self._mixes(), self._belief.asked
        tried = [at for at, each in enumerate(candidates) if asked[mixes[each] > 0].all()]
        leader = min(tried, key=mean.__getitem__, default=0)
        if (
            leader
            and free[leader - 1]
            and candidates[leader - 1].family == candidates[leader].family
        ):
            return [dict.fromkeys(self._belief.sizes, candidates[leader - 1])]
        return []
