"""The one comparison of arms at points: which gains are real, and whether anything got worse.

Lower is better. Launches are the independent samples. docs/method.md explains the rule.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from commtune.search.estimate import Contrast, Estimate, Floats, Interval, Mask, contrast

Point = Any  # any hashable; Mapping is invariant in its key, so callers keep their own type
Times = Mapping[Point, float]
Sample = tuple[str, Times | None]
Measure = Callable[[str, int], Times | None]
Verdict = Literal["better", "same", "worse", "undecided"]

MIN_GAIN = 0.02
LOOKS = (4, 6, 8)
# The chance of any false win in one confirmation, shared by all its claims, points and looks.
FALSE_WIN = 0.01
# A point stays open while a gain of this many times the least gain is still plausible.
WORTH_WAITING = 2.5
# The median of fewer controls would pass one outlier on to every point.
MIN_CONTROLS = 3
BASE_RETRIES = 2
# What a single pair of launches can tell from noise.
LOOKS_SLOWER = 0.04


@dataclass(frozen=True)
class Claim:
    """`arm` beats `against` at `points`, leaves `untouched` alone, and is slower nowhere."""

    arm: str
    against: str
    points: tuple[Hashable, ...]
    untouched: tuple[Hashable, ...] = ()


@dataclass(frozen=True)
class Effect:
    """One point. Intervals are 95%, and None where each arm has only one launch."""

    gain: float
    interval: Interval | None
    time: float
    time_interval: Interval | None
    base: float
    base_interval: Interval | None
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    """`failed`: the arm failed a launch, or its base kept failing. It then has no effects."""

    effects: dict[Point, Effect] = field(default_factory=dict)
    failed: bool = False
    launches: int = 0

    @property
    def better(self) -> tuple[Point, ...]:
        return self._with("better")

    @property
    def worse(self) -> tuple[Point, ...]:
        return self._with("worse")

    @property
    def undecided(self) -> tuple[Point, ...]:
        return self._with("undecided")

    def _with(self, verdict: Verdict) -> tuple[Point, ...]:
        return tuple(point for point, effect in self.effects.items() if effect.verdict == verdict)


def combine(times: Times, weights: Mapping[Point, float] | None = None) -> float:
    """One score: the weighted geometric mean over the weighted points, or over all of them."""
    if weights is None:
        weights = dict.fromkeys(times, 1.0)
    used = {point: weight for point, weight in weights.items() if weight and point in times}
    total = sum(weight * math.log(times[point]) for point, weight in used.items())
    return math.exp(total / sum(used.values()))


def confirm(
    measure: Measure,
    claims: Sequence[Claim],
    seed: int,
    *,
    min_gain: float = MIN_GAIN,
    looks: Sequence[int] = LOOKS,
) -> dict[Claim, Comparison]:
    """Launch the arms in balanced random order until every claim is decided, or the last look.

    `measure(arm, i)` is that arm's i-th launch, or None if it failed. `looks` are launches per arm.
    """
    trial = _Trial(measure, seed)
    tests = len(looks) * max(1, sum(len(claim.points) for claim in claims))
    results: dict[Claim, Comparison] = {}
    undecided = list(claims)
    for look in looks:
        trial.extend(undecided, look)
        for claim in undecided:
            results[claim] = judge(trial.samples, claim, min_gain=min_gain, level=FALSE_WIN / tests)
        undecided = [claim for claim in undecided if _worth_more(results[claim], claim, min_gain)]
    return results


def check_harmless(
    measure: Measure, arm: str, against: str, seed: int, *, min_gain: float = MIN_GAIN
) -> Comparison:
    """Look for slowdowns: one pair of launches when all is quiet, more while a point looks slow."""
    trial = _Trial(measure, seed)
    claim = Claim(arm, against, ())
    for look in (1, 2, *LOOKS):
        trial.extend([claim], look)
        result = judge(trial.samples, claim, min_gain=min_gain)
        if not result.undecided:
            break
    return result


def judge(
    samples: Sequence[Sample],
    claim: Claim,
    *,
    min_gain: float = MIN_GAIN,
    level: float | None = None,
) -> Comparison:
    """Judge launches given in the order they ran. `level` is each claimed point's test level."""
    launches = sum(arm in (claim.arm, claim.against) for arm, _ in samples)
    if _has_failed(samples, claim):
        return Comparison(failed=True, launches=launches)
    if level is None:
        level = FALSE_WIN / max(1, len(claim.points))
    rows = [
        (when, arm == claim.arm, times)
        for when, (arm, times) in enumerate(samples)
        if times is not None and arm in (claim.arm, claim.against)
    ]
    when = np.array([row[0] for row in rows], dtype=float)
    tuned = np.array([row[1] for row in rows], dtype=bool)
    logs = {
        point: np.array([_log(times.get(point)) for _, _, times in rows])
        for point in dict.fromkeys(point for _, _, times in rows for point in times)
    }
    drift = _drift([logs[point] for point in claim.untouched if point in logs], tuned, when)

    effects = {}
    for point, raw in logs.items():
        claimed = point in claim.points
        if claimed and drift is not None:
            found = contrast(raw - drift, tuned)
        else:
            found = contrast(raw, tuned, when)
        if found is not None:
            verdict = _harm(found.saving, min_gain, len(logs))
            if claimed and verdict != "worse":
                verdict = _benefit(found.saving, min_gain, level)
            effects[point] = _effect(found, verdict)
    return Comparison(effects, launches=launches)


class _Trial:
    """Launches in rounds of one per arm. Each second round mirrors the first: ABBA or BAAB."""

    def __init__(self, measure: Measure, seed: int) -> None:
        self.samples: list[Sample] = []
        self._measure = measure
        self._random = random.Random(seed)
        self._launched: Counter[str] = Counter()
        self._order: list[str] = []
        self._rounds = 0

    def extend(self, claims: Sequence[Claim], rounds: int) -> None:
        while self._rounds < rounds:
            if self._rounds % 2:
                self._order.reverse()
            else:
                self._order = self._needed(claims)
                self._random.shuffle(self._order)
            self._rounds += 1
            for arm in self._order:
                while arm in self._needed(claims) and not self._launch(arm):
                    pass

    def _needed(self, claims: Iterable[Claim]) -> list[str]:
        alive = [claim for claim in claims if not _has_failed(self.samples, claim)]
        return sorted({arm for claim in alive for arm in (claim.arm, claim.against)})

    def _launch(self, arm: str) -> bool:
        times = self._measure(arm, self._launched[arm])
        self._launched[arm] += 1
        self.samples.append((arm, times))
        return times is not None


def _has_failed(samples: Sequence[Sample], claim: Claim) -> bool:
    """A setting that fails once in a few launches is not one to ship; a base may be retried."""
    failures = [arm for arm, times in samples if times is None]
    return claim.arm in failures or failures.count(claim.against) > BASE_RETRIES


def _log(time: float | None) -> float:
    return math.log(time) if time is not None and time > 0 else math.nan


def _drift(controls: Sequence[Floats], tuned: Mask, when: Floats) -> Floats | None:
    """Each launch's level at the untouched points, or None where they cannot serve as controls."""
    complete = np.array([logs for logs in controls if np.isfinite(logs).all()])
    if len(complete) < MIN_CONTROLS:
        return None
    drift: Floats = np.median(complete - np.median(complete, axis=1, keepdims=True), axis=0)
    # An arm that slows its controls after all would seem to gain that much at every other point.
    moved = contrast(drift, tuned, when)
    if moved is None:
        return None
    if moved.saving.value < -MIN_GAIN / 2 and moved.saving.chance_of_at_most(0) > 0.95:
        return None
    return drift


def _saving(gain: float) -> float:
    return -math.log1p(-min(gain, 0.99))


def _benefit(saving: Estimate, min_gain: float, level: float) -> Verdict:
    if saving.value >= _saving(min_gain):
        return "better" if saving.chance_of_at_most(0) < level else "undecided"
    ruled_out = saving.chance_of_at_most(_saving(WORTH_WAITING * min_gain)) > 0.975
    return "same" if ruled_out else "undecided"


def _harm(saving: Estimate, min_gain: float, points: int) -> Verdict:
    loss = math.expm1(-saving.value)
    if loss < min_gain:
        return "same"
    if saving.freedom < 3:
        return "undecided" if loss > max(LOOKS_SLOWER, min_gain) else "same"
    chance = (1 - saving.chance_of_at_most(0)) * points
    if chance < 0.01:
        return "worse"
    return "undecided" if chance < 0.1 or loss > 2 * WORTH_WAITING * min_gain else "same"


def _worth_more(result: Comparison, claim: Claim, min_gain: float) -> bool:
    """Once a claim has a win, a point that can add little is not worth more launches."""

    def matters(point: Point) -> bool:
        effect = result.effects[point]
        if point not in claim.points or not result.better or effect.interval is None:
            return True
        return (effect.gain + effect.interval[1]) / 2 >= WORTH_WAITING * min_gain

    return any(map(matters, result.undecided))


def _effect(found: Contrast, verdict: Verdict) -> Effect:
    def gain(saving: float) -> float:
        return -math.expm1(-saving)

    def interval(estimate: Estimate, scale: Callable[[float], float]) -> Interval | None:
        ends = estimate.interval()
        return None if ends is None else (scale(ends[0]), scale(ends[1]))

    return Effect(
        gain=gain(found.saving.value),
        interval=interval(found.saving, gain),
        time=math.exp(found.tuned.value),
        time_interval=interval(found.tuned, math.exp),
        base=math.exp(found.base.value),
        base_interval=interval(found.base, math.exp),
        verdict=verdict,
    )
