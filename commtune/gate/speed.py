"""Whether a bundle serves faster. A sample is one start of the server."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from commtune.results.bundle import Verdict
from commtune.search.compare import FALSE_WIN, Claim, Effect, Sample, confirm, judge

BASE, TUNED = "without", "with"
LOOKS = (3, 4, 6, 8, 12)  # starts of each arm; two give too few degrees of freedom to show a loss
# A pass needs every interval to rule out a loss of this many times the least gain.
LARGEST_LOSS = {"TPOT": 2, "throughput": 2, "TTFT": 5}

Point = tuple[str, str]  # an operating point's name, and a metric
Metrics = Mapping[Point, float]

_HARMLESS = Claim(TUNED, BASE, ())


@dataclass(frozen=True)
class Speed:
    """Throughput is judged as its inverse, the time per token."""

    effects: dict[Point, Effect]
    worse: tuple[Point, ...]
    may_be_worse: tuple[Point, ...]
    starts: int

    def label(self, point: Point) -> str:
        """An effect's own `same` says only that it is no gain."""
        if point in self.worse:
            return "worse"
        return "may be worse" if point in self.may_be_worse else self.effects[point].verdict


class _Settled(Exception):
    """Starts are too dear to spend on a metric that cannot change the verdict."""


def compare_speed(
    start: Callable[[str, int], Metrics],
    points: Sequence[Point],
    seed: int,
    min_gain: float,
    repeats: int,
) -> Speed:
    """`start(arm, i)` is that arm's i-th start. Each arm gets `repeats` of them at most."""
    looks = [look for look in LOOKS if look < repeats] + [repeats]
    faster, level = Claim(TUNED, BASE, tuple(points)), FALSE_WIN / len(looks) / len(points)
    samples: list[Sample] = []

    def so_far() -> Speed:
        effects = judge(samples, faster, min_gain=min_gain, level=level).effects
        harm = judge(samples, _HARMLESS, min_gain=min_gain)
        unclear = [
            point
            for point, effect in effects.items()
            if not effect.interval or effect.interval[0] < -LARGEST_LOSS[point[1]] * min_gain
        ]
        return Speed(effects, harm.worse, (*harm.undecided, *unclear), len(samples))

    def measure(arm: str, index: int) -> Metrics:
        if len(samples) / 2 in looks and judge_speed(so_far(), min_gain)[0] != "inconclusive":
            raise _Settled
        times = {at: 1 / x if at[1] == "throughput" else x for at, x in start(arm, index).items()}
        samples.append((arm, times))
        return times

    with contextlib.suppress(_Settled):
        confirm(measure, [faster], seed, looks=[repeats])  # for its balanced order
    return so_far()


def judge_speed(speed: Speed, min_gain: float) -> tuple[Verdict, str]:
    effects = speed.effects

    def gain(point: Point) -> float:
        return effects[point].gain

    if speed.worse:
        return "fail", describe(speed, min(speed.worse, key=gain))
    # TTFT in a closed loop is mostly queueing, too noisy ever to rule a small gain out.
    steady = [point for point in effects if point[1] != "TTFT" or gain(point) >= min_gain]
    best = describe(speed, max(steady, key=gain))
    if all((effects[point].interval or (0, 1))[1] < min_gain for point in steady):
        return "fail", f"no gain of {100 * min_gain:g}% in serving: at best, {best}"
    if speed.may_be_worse:
        point = min(speed.may_be_worse, key=gain)
        return "inconclusive", f"a loss is not ruled out: {describe(speed, point)}"
    if better := [point for point, effect in effects.items() if effect.verdict == "better"]:
        return "pass", f"{describe(speed, max(better, key=gain))}, and nothing is worse"
    return "inconclusive", f"no gain was proven in {speed.starts} starts: at best, {best}"


def change(metric: str, gain: float) -> float:
    """A gain as the relative change of the figure that people know."""
    return gain / (1 - gain) if metric == "throughput" else -gain


def change_text(metric: str, effect: Effect) -> str:
    text = f"{change(metric, effect.gain):+.1%}"
    if effect.interval:
        text += " ({:+.1%} to {:+.1%})".format(*sorted(change(metric, g) for g in effect.interval))
    return text


def describe(speed: Speed, point: Point) -> str:
    where, metric = point
    return f"{metric} at {where} changed by {change_text(metric, speed.effects[point])}"
