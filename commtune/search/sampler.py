"""An Optuna sampler for few, costly, noisy trials over categorical knobs.

Optuna's own samplers propose settings again and never stop, and here a trial is a launch.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from commtune.search.knob_model import Choice, KnobModel

Setting = dict[str, str | None]

# The saving in log score that some untried setting must still promise.
WORTH_A_LAUNCH = 0.002
# Spaces up to this size are scored whole; larger ones near the best settings and at random.
POOL = 1000


class EffectsSampler(BaseSampler):
    """Proposes the untried setting of greatest expected saving. The study is its only state."""

    def __init__(
        self,
        space: Mapping[str, Sequence[str | None]],
        seed: int,
        allowed: Callable[[Setting], bool],
    ) -> None:
        self.space = {knob: list(dict.fromkeys(values)) for knob, values in space.items()}
        self._offered = [len(values) for values in self.space.values()]
        self._seed = seed
        self._allowed = allowed
        self._choices: dict[int, Choice] = {}
        self._fit: tuple[int, KnobModel] | None = None
        self._proposal: Setting | None = None

    def has_proposal(self, study: Study) -> bool:
        """Plans the next trial. False once the space is spent or more trials look pointless."""
        scores, running = self._history(study)
        tried = scores.keys() | running
        model = self.model(study)
        pool = [choice for choice in self._pool(model, len(tried)) if choice not in tried]
        promise = model.promise(pool, running) if model and pool else np.ones(len(pool))
        worthwhile = (
            self.setting(pool[i])
            for i in np.argsort(-promise.round(9), kind="stable")
            if promise[i] >= WORTH_A_LAUNCH
        )
        self._proposal = next(filter(self._allowed, worthwhile), None)
        return self._proposal is not None

    def model(self, study: Study) -> KnobModel | None:
        scores, _ = self._history(study)
        count = sum(map(len, scores.values()))
        if count and self.space and (self._fit is None or self._fit[0] != count):
            self._fit = count, KnobModel(list(self.space.values()), scores)
        return self._fit[1] if self._fit else None

    def choice(self, setting: Mapping[str, Any]) -> Choice:
        """A value from outside the space, such as the baseline's, is learnt but never proposed."""
        for knob, values in self.space.items():
            if setting.get(knob) not in values:
                values.append(setting.get(knob))
                self._fit = None
        return tuple(values.index(setting.get(knob)) for knob, values in self.space.items())

    def setting(self, choice: Choice) -> Setting:
        return {k: values[i] for (k, values), i in zip(self.space.items(), choice, strict=True)}

    def distributions(self) -> dict[str, BaseDistribution]:
        return {
            knob: CategoricalDistribution(values[:offered])
            for (knob, values), offered in zip(self.space.items(), self._offered, strict=True)
        }

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions()

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return dict(self._proposal or {})

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(f"no proposal for {param_name}: call has_proposal before asking")

    def _history(self, study: Study) -> tuple[dict[Choice, list[float]], list[Choice]]:
        scores: dict[Choice, list[float]] = {}
        running = []
        for trial in study.get_trials(deepcopy=False):
            if trial.number not in self._choices:
                self._choices[trial.number] = self.choice({**trial.params, **trial.user_attrs})
            choice = self._choices[trial.number]
            if trial.state == TrialState.RUNNING:
                running.append(choice)
            else:
                log = math.log(trial.value) if trial.value else math.inf
                scores.setdefault(choice, []).append(log)
        return scores, running

    def _pool(self, model: KnobModel | None, trials: int) -> list[Choice]:
        rng = np.random.default_rng([abs(self._seed), trials])
        if math.prod(self._offered) <= POOL:
            pool = list(itertools.product(*map(range, self._offered)))
        else:
            best = model.ranked()[:5] if model else []
            drawn = rng.integers(self._offered, size=(POOL, len(self._offered)))
            if best:
                # From small changes of a good setting to wholly new ones.
                parents = np.array(best)[rng.integers(len(best), size=POOL)]
                kept = rng.random(drawn.shape) < rng.random((POOL, 1))
                drawn = np.where(kept & (parents < self._offered), parents, drawn)
            pool = list(dict.fromkeys(map(tuple, drawn.tolist())))
        return [pool[i] for i in rng.permutation(len(pool))]
