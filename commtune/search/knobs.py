"""The Optuna study over knobs that only a new process can change: one setting per launch."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import expm1
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import (
    BaseJournalBackend,
    JournalStorage,
)
from optuna.trial import TrialState

from commtune.search.knob_model import Choice
from commtune.search.sampler import EffectsSampler, Setting

__all__ = ["KnobSearch", "Setting"]

# A knob that saves less than this in log score goes back to the baseline's value.
NEGLIGIBLE = 0.005


class KnobSearch:
    """Scores are positive and lower is better. None in a setting means that the knob is unset.

    Tell the baseline first. `start` holds an earlier run's winners: they go first, and if one
    still wins the search ends. `storage` is this search's own file for optuna-dashboard: it is
    written anew from the tells, and never read.
    """

    def __init__(
        self,
        space: Mapping[str, Sequence[str | None]],
        seed: int,
        storage: Path | None = None,
        name: str = "knobs",
        start: Iterable[Mapping[str, str | None]] = (),
        allowed: Callable[[Setting], bool] | None = None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._allowed = allowed or (lambda setting: True)
        self._sampler = EffectsSampler(space, seed, self._allowed)
        self._distributions = self._sampler.distributions()
        self._offered = {knob: set(values) for knob, values in space.items()}
        self._journal = BufferedJournal(storage)
        self._study = optuna.create_study(
            storage=JournalStorage(self._journal), sampler=self._sampler, study_name=name
        )
        self._start = [self._sampler.choice(setting) for setting in start if self._offers(setting)]
        self._running: dict[Choice, optuna.Trial] = {}
        self._told: dict[Choice, None] = {}

    def ask(self, count: int = 1) -> list[Setting]:
        """Up to `count` untried settings, or none once more trials look pointless."""
        asked: list[Setting] = []
        while len(asked) < count and self._plan():
            trial = self._study.ask(self._distributions)
            choice = self._sampler.choice(trial.params)
            self._running[choice] = trial
            asked.append(self._sampler.setting(choice))
        self.save()
        return asked

    def tell(self, setting: Mapping[str, str | None], score: float | None) -> None:
        """The score of any setting, asked or not. None means that it failed or is disqualified."""
        choice = self._sampler.choice(setting)
        self._told[choice] = None
        state = TrialState.FAIL if score is None else TrialState.COMPLETE
        if choice in self._running:
            self._study.tell(self._running.pop(choice), score, state)
            return
        values = self._sampler.setting(choice)
        inside = {knob: value for knob, value in values.items() if value in self._offered[knob]}
        trial = optuna.trial.create_trial(
            state=state,
            value=score,
            params=inside,
            distributions={knob: self._distributions[knob] for knob in inside},
            user_attrs={knob: value for knob, value in values.items() if knob not in inside},
        )
        self._study.add_trial(trial)

    def save(self) -> None:
        """Bring the file for optuna-dashboard up to date. `ask` does this too."""
        self._journal.flush()

    def best(self) -> Setting | None:
        """The best setting, with the knobs that do nothing for it back at the baseline's values."""
        model = self._sampler.model(self._study)
        if model is None or not model.ranked():
            return None
        best, baseline = model.ranked()[0], next(iter(self._told))
        limit = model.mean([best])[0] + 2 * NEGLIGIBLE
        while plainer := [
            choice
            for knob, value in enumerate(baseline)
            if (choice := _with(best, knob, value)) != best
            and (choice not in self._told or choice in model.ranked())
            and (choice == baseline or self._allowed(self._sampler.setting(choice)))
        ]:
            means = model.mean(plainer)
            if means.min() > min(limit, model.mean([best])[0] + NEGLIGIBLE):
                break
            best = plainer[int(means.argmin())]
        return self._sampler.setting(best)

    def importance(self) -> dict[str, float]:
        """Per knob, by how much its tried values differ at the best setting, largest first.

        Large differences are understated, as the model compresses scores far behind the best.
        """
        model = self._sampler.model(self._study)
        if model is None or not model.ranked():
            return {}
        best, swings = model.ranked()[0], {}
        for knob, name in enumerate(self._sampler.space):
            tried = {choice[knob] for choice in self._told}
            means = model.mean([_with(best, knob, value) for value in tried])
            swings[name] = expm1(means.max() - means.min())
        return dict(sorted(swings.items(), key=lambda item: -item[1]))

    def _offers(self, setting: Mapping[str, str | None]) -> bool:
        whole = {knob: setting.get(knob) for knob in self._offered}
        return all(whole[knob] in self._offered[knob] for knob in whole) and self._allowed(whole)

    def _plan(self) -> bool:
        for choice in self._start:
            if choice not in self._told and choice not in self._running:
                self._study.enqueue_trial(self._sampler.setting(choice))
                return True
        if self._running.keys() & self._start or self._start_still_wins():
            return False
        return bool(self._offered) and self._sampler.has_proposal(self._study)

    def _start_still_wins(self) -> bool:
        if not self._start or len(self._told.keys() - self._start) != 1:
            return False
        model = self._sampler.model(self._study)
        return model is not None and any(choice in self._start for choice in model.ranked()[:1])


def _with(choice: Choice, knob: int, value: int) -> Choice:
    return (*choice[:knob], value, *choice[knob + 1 :])


class BufferedJournal(BaseJournalBackend):
    """Optuna's file backend syncs every line, which would make a long resume slow."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._logs: list[dict[str, Any]] = []
        self._saved = 0

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._logs += logs

    def flush(self) -> None:
        if self._path is None or self._saved == len(self._logs):
            return
        with self._path.open("a" if self._saved else "w", encoding="utf-8") as file:
            file.writelines(json.dumps(log) + "\n" for log in self._logs[self._saved :])
        self._saved = len(self._logs)
