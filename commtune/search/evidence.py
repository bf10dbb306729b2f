"""What the launches of a rule search have shown, on one scale for all nodes and launches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from commtune.search.candidates import Candidate, Substitutions, Suspicion
from commtune.search.compare import MIN_CONTROLS
from commtune.search.surface import Cell, Reading

# The spread of a launch's level: unknown, or read from the sizes that ran the default in it.
OFFSET_UNKNOWN, OFFSET_KNOWN = 0.02, 0.005


@dataclass(frozen=True)
class _Launch:
    node: str
    defaults: dict[int, float]
    rules: dict[Cell, float]


class Evidence:
    """Recording is cheap; `readings` does the work. Times are kept as logs."""

    def __init__(self) -> None:
        self.substitutions = Substitutions()
        self.suspicion = Suspicion()
        self.bypassed: set[int] = set()
        self.wrong: set[Candidate] = set()
        self.default_ran: dict[int, Candidate] = {}
        self.requests: dict[Cell, int] = defaultdict(int)
        self.trials = 0
        self._launches: list[_Launch] = []

    def record(
        self,
        asked: Mapping[int, Candidate],
        ran: Mapping[int, Candidate | None],
        times: Mapping[int, float],
        node: str,
    ) -> None:
        launch = _Launch(node, {}, {})
        for size, time in times.items():
            actual = ran.get(size, asked.get(size))
            if size in ran and actual is None:
                self.bypassed.add(size)
            if not time > 0:
                continue
            if size not in asked or actual is None:
                launch.defaults[size] = math.log(time)
                if actual is not None and actual.channels:
                    self.default_ran[size] = actual
            else:
                self.substitutions.record(size, asked[size], actual)
                if not actual.channels:
                    actual = replace(actual, channels=asked[size].channels)
                launch.rules[size, actual] = math.log(time)
        for request in asked.items():
            self.requests[request] += 1
        self._launches.append(launch)
        self.suspicion.record(asked, failed=False)
        self.trials += bool(asked)

    def record_failure(self, asked: Mapping[int, Candidate], wrong_sizes: Iterable[int]) -> None:
        wrong = {asked[size] for size in wrong_sizes if size in asked}
        self.wrong |= wrong
        if not wrong:
            self.suspicion.record(asked, failed=True)
        self.trials += bool(asked)

    def readings(self) -> tuple[dict[int, float], list[Reading]]:
        """The default's log time at each size, and every rule's row, both on the first node."""
        curve: dict[int, float] = {}
        node_level: dict[str, float] = {}
        samples: dict[int, list[float]] = defaultdict(list)
        readings = []
        for number, launch in enumerate(self._launches):
            shifts = [log - curve[size] for size, log in launch.defaults.items() if size in curve]
            known = len(shifts) >= MIN_CONTROLS
            if launch.node not in node_level:
                node_level[launch.node] = median(shifts) if shifts else 0.0
            level = median(shifts) if known else node_level[launch.node]
            for size, log in launch.defaults.items():
                curve.setdefault(size, log - level)
                samples[size].append(log - level)
            offset = OFFSET_KNOWN if known else OFFSET_UNKNOWN
            readings += [
                Reading(cell, log - level, number, offset) for cell, log in launch.rules.items()
            ]
        return {size: _typical(logs) for size, logs in samples.items()}, readings


def _typical(logs: Sequence[float]) -> float:
    """The lower median, because noise mostly slows a row down."""
    return sorted(logs)[(len(logs) - 1) // 2]
