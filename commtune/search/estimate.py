"""The difference between two arms at one point, from the log times of their launches."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtr, stdtrit

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Interval = tuple[float, float]

OUTLIER = math.log(1.2)
# Times are printed with few digits, so equal readings do not mean that there is no noise.
NOISE_FLOOR = 0.001


@dataclass(frozen=True)
class Estimate:
    """A mean with its standard error. With no degrees of freedom the error is unknown."""

    value: float
    error: float
    freedom: int

    def chance_of_at_most(self, limit: float) -> float:
        """One-sided p-value of the hypothesis that the truth is `limit` or less."""
        if self.freedom < 1:
            return 0.5
        return float(stdtr(self.freedom, (limit - self.value) / self.error))

    def interval(self) -> Interval | None:
        """The two-sided 95% interval."""
        if self.freedom < 1:
            return None
        half = float(stdtrit(self.freedom, 0.975)) * self.error
        return self.value - half, self.value + half


@dataclass(frozen=True)
class Contrast:
    """Log times of both arms, and `saving`, the base's less the tuned arm's."""

    tuned: Estimate
    base: Estimate
    saving: Estimate


def without_outliers(logs: Floats, tuned: Mask) -> Mask:
    """The launches to keep. An arm that is slow in over a third of them is slow, not unlucky."""
    keep = np.isfinite(logs)
    for arm in (keep & tuned, keep & ~tuned):
        ordered = np.sort(logs[arm])
        if len(ordered):
            slow = arm & (logs > ordered[(len(ordered) - 1) // 2] + OUTLIER)
            if slow.sum() <= max(1, len(ordered) // 3):
                keep &= ~slow
    return keep


def contrast(logs: Floats, tuned: Mask, when: Floats | None = None) -> Contrast | None:
    """Least squares for the two arms' levels, with a linear trend in `when` if that is given.

    Missing readings are NaN. None means that an arm has no reading at all.
    """
    keep = without_outliers(logs, tuned)
    logs, tuned = logs[keep], tuned[keep]
    if tuned.all() or not tuned.any():
        return None
    design = np.array([tuned, ~tuned], dtype=float).T
    if when is not None and len(logs) > 4:
        design = np.column_stack([design, when[keep] - when[keep].mean()])
    inverse = np.linalg.inv(design.T @ design)
    levels = inverse @ design.T @ logs
    freedom = len(logs) - design.shape[1]
    residuals = logs - design @ levels
    noise = max(math.sqrt(residuals @ residuals / max(freedom, 1)), NOISE_FLOOR)

    def estimate(*weights: float) -> Estimate:
        mix = np.array(weights)
        error = noise * math.sqrt(mix @ inverse[:2, :2] @ mix)
        return Estimate(float(mix @ levels[:2]), error, freedom)

    return Contrast(tuned=estimate(1, 0), base=estimate(0, 1), saving=estimate(-1, 1))


def expected_saving(lead: Floats, variance: Floats) -> Floats:
    """The mean of max(0, x) for normal x: what measuring a contender is expected to save."""
    spread = np.sqrt(np.maximum(variance, 1e-10))
    z = lead / spread
    saving: Floats = lead * ndtr(z) + spread * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return saving
