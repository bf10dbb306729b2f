"""A model of log time over size, family and channels, with its uncertainty.

The mean is a cost model per family: latency + bytes / (channels x channel rate) + bytes / link
rate + channels x overhead. A Gaussian process carries what that misses, so neighbouring sizes
inform each other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from commtune.search.candidates import Candidate, Family
from commtune.search.estimate import Floats

Cell = tuple[int, Candidate]
Indices = NDArray[np.intp]

# Priors for the logs of the costs (latency, channel, link, overhead), around the default's.
COSTS = 4
PROTOCOL_SHIFT = {"ll": (0, 1.0, 0.7, 0), "ll128": (0.2, 0.4, 0.2, 0), "simple": (0.5, 0, 0, 0)}
SPREAD_SHARED = (0.3, 1.0, 0.7, 1.0)
SPREAD_GROUP = (0.2, 0.4, 0.4, 0.4)
SPREAD_FAMILY = (0.2, 0.3, 0.3, 0.8)
# The share of the latency that one more channel adds.
OVERHEAD = 0.001

# What the cost model misses, in log time; reaches are in octaves.
BY_SIZE, BY_FAMILY, BY_SHARE, BY_CELL = 0.05, 0.07, 0.07, 0.01
SIZE_REACH, CHANNEL_REACH, SHARE_REACH = 2.5, 4.0, 2.0
ROUGHNESS = (0.25, 1.0, 3.0)
NOISE = 0.012
SURPRISE = 3.5


@dataclass(frozen=True)
class Reading:
    """One row of one launch. Rows of a launch share an unknown offset of spread `offset`."""

    cell: Cell
    log_time: float
    launch: int
    offset: float


class Surface:
    """The posterior at `cells`: `mean`, `variance`, and `suspects`, rows too slow to believe."""

    def __init__(
        self, cells: Sequence[Cell], readings: Sequence[Reading], default: Mapping[int, float]
    ) -> None:
        everything = [*cells, *(reading.cell for reading in readings)]
        families = sorted({candidate.family for _, candidate in everything})
        self._family = np.array([families.index(cell[1].family) for cell in everything])
        self._size = np.log2([float(size) for size, _ in everything])
        self._channels = np.log2([max(1, cell[1].channels) for cell in everything])
        self._named = cells
        self._cells = np.arange(len(cells))
        self._rows = np.arange(len(cells), len(everything))
        self._prior, self._prior_root = _cost_prior(families, default, self._channels.max())
        self._fit(readings)

    def covariance(self, cell: int) -> Floats:
        """Of every cell with this one."""
        prior = self._roughness * self._kernel(self._cells, np.array([cell]))[:, 0]
        result: Floats = (
            prior
            + self._slopes[self._cells] @ self._slopes[cell]
            - self._explained.T @ self._explained[:, cell]
        )
        return result

    def covariance_of(self, mixes: Floats) -> Floats:
        """Of weighted sums of cells, one sum per row of `mixes`."""
        rough = np.array(
            [mix[mix > 0] @ self._kernel(np.flatnonzero(mix), self._cells) for mix in mixes]
        )
        slopes, explained = mixes @ self._slopes[self._cells], mixes @ self._explained.T
        result: Floats = (
            self._roughness * rough @ mixes.T + slopes @ slopes.T - explained @ explained.T
        )
        return result

    def _fit(self, readings: Sequence[Reading]) -> None:
        logs = np.array([reading.log_time for reading in readings])
        launch = np.array([reading.launch for reading in readings])
        offset = np.array([reading.offset for reading in readings])
        noise = np.equal.outer(launch, launch) * offset**2 + NOISE**2 * np.eye(len(logs))
        rough = self._kernel(self._rows, self._rows)

        position = self._fit_costs(logs, rough + noise, np.zeros(self._prior.size))
        doubt = self._doubt(logs, readings, rough + noise, position)
        noise += np.diag(doubt)
        position = self._fit_costs(logs, rough + noise, position)
        self.suspects = {each.cell for each, extra in zip(readings, doubt, strict=True) if extra}

        centre, self._slopes = self._linearise(np.arange(len(self._size)), position)
        slopes = self._slopes[self._rows]
        residuals = logs - centre[self._rows]
        smooth = slopes @ slopes.T + noise
        self._roughness = max(ROUGHNESS, key=lambda r: _evidence(residuals, smooth + r * rough, r))
        whiten = np.linalg.inv(np.linalg.cholesky(smooth + self._roughness * rough))
        cross = self._roughness * self._kernel(self._rows, self._cells)
        self._explained = whiten @ (cross + slopes @ self._slopes[self._cells].T)
        self.mean: Floats = centre[self._cells] + self._explained.T @ (whiten @ residuals)
        self._believe_rows(readings, NOISE**2 * whiten.T @ whiten @ residuals)
        self.variance: Floats = (
            self._roughness * (BY_SIZE**2 + BY_FAMILY**2 + BY_SHARE**2 + BY_CELL**2)
            + (self._slopes[self._cells] ** 2).sum(axis=1)
            - (self._explained**2).sum(axis=0)
        )

    def _believe_rows(self, readings: Sequence[Reading], errors: Floats) -> None:
        """Smoothing rounds off a cliff's edge, where the best candidate often is.

        Noise seldom makes a row much faster, so no cell is held far above its own reading.
        """
        excess: dict[Cell, float] = {}
        for reading, error in zip(readings, errors, strict=True):
            excess[reading.cell] = min(excess.get(reading.cell, 0), error + NOISE)
        self.mean += [excess.get(cell, 0) for cell in self._named]

    def _fit_costs(self, logs: Floats, covariance: Floats, position: Floats) -> Floats:
        """Damped Gauss-Newton for the most likely costs, in units of their prior spread."""
        precision = np.linalg.inv(covariance)
        for _ in range(12):
            centre, slopes = self._linearise(self._rows, position)
            weighted = slopes.T @ precision
            normal = weighted @ slopes + np.eye(len(position))
            position = position + 0.5 * (
                np.linalg.solve(normal, weighted @ (logs - centre)) - position
            )
        return position

    def _doubt(
        self, logs: Floats, readings: Sequence[Reading], covariance: Floats, position: Floats
    ) -> Floats:
        """Extra variance for rows far slower than the others predict, the worst first."""
        centre, slopes = self._linearise(self._rows, position)
        precision = np.linalg.inv(covariance + slopes @ slopes.T)
        doubt = np.zeros(len(logs))
        seen: dict[Cell, list[int]] = {}
        for row, reading in enumerate(readings):
            seen.setdefault(reading.cell, []).append(row)
        # A cell that was slow twice is a cliff, not an outlier.
        believed = [min(rows, key=logs.__getitem__) for rows in seen.values() if len(rows) > 1]
        for _ in range(len(logs) // 8):
            pull = precision @ (logs - centre)
            surprise = pull / np.sqrt(precision.diagonal())
            surprise[believed] = 0
            row = int(surprise.argmax())
            if surprise[row] < SURPRISE:
                break
            doubt[row] = (pull[row] / precision[row, row]) ** 2
            believed.append(row)
            column = precision[:, row]
            precision = precision - np.outer(column, column) / (1 / doubt[row] + column[row])
        return doubt

    def _linearise(self, at: Indices, position: Floats) -> tuple[Floats, Floats]:
        """The cost model near `position`, as its value at the prior's centre and its slopes."""
        family, size, channels = self._family[at], self._size[at], self._channels[at]
        costs = (self._prior + (self._prior_root @ position).reshape(-1, COSTS))[family]
        octaves = np.column_stack([np.zeros(len(at)), size - channels, size, channels])
        terms = np.exp(costs + math.log(2) * octaves)
        total = terms.sum(axis=1)
        roots = self._prior_root.reshape(len(self._prior), COSTS, -1)
        slopes = np.einsum("nk,nkp->np", terms / total[:, None], roots[family])
        return np.log(total) - slopes @ position, slopes

    def _kernel(self, rows: Indices, columns: Indices) -> Floats:
        def near(values: Floats, reach: float) -> Floats:
            levels, level = np.unique(values[rows], return_inverse=True)
            distance = math.sqrt(3) * np.abs(np.subtract.outer(levels, values[columns])) / reach
            matern: Floats = ((1 + distance) * np.exp(-distance))[level]
            return matern

        size = near(self._size, SIZE_REACH)
        channels = near(self._channels, CHANNEL_REACH)
        share = near(self._size - self._channels, SHARE_REACH)
        within = channels * (BY_FAMILY**2 * size + BY_SHARE**2 * share)
        within += BY_CELL**2 * ((size == 1) & (channels == 1))
        result: Floats = BY_SIZE**2 * size + within * np.equal.outer(
            self._family[rows], self._family[columns]
        )
        return result


def _cost_prior(
    families: Sequence[Family], default: Mapping[int, float], channel_octaves: float
) -> tuple[Floats, Floats]:
    """The centre of each family's log costs, and a square root of their covariance."""
    latency = min(default.values())
    link = min(log_time - math.log(size) for size, log_time in default.items()) - math.log(2)
    shared = np.array(
        [latency, link + math.log(2) * channel_octaves, link, latency + math.log(OVERHEAD)]
    )
    centre = np.array([shared + PROTOCOL_SHIFT.get(proto, 0) for _, proto in families])
    names = np.array(families)
    groups = sum(np.equal.outer(names[:, part], names[:, part]) * 1.0 for part in (0, 1))
    covariance = (
        np.kron(np.ones((len(names), len(names))), np.diag(SPREAD_SHARED) ** 2)
        + np.kron(groups, np.diag(SPREAD_GROUP) ** 2)
        + np.kron(np.eye(len(names)), np.diag(SPREAD_FAMILY) ** 2)
    )
    return centre, np.linalg.cholesky(covariance)


def _evidence(residuals: Floats, covariance: Floats, roughness: float) -> float:
    """Twice the log marginal likelihood, with a prior that favours the usual roughness."""
    misfit = residuals @ np.linalg.solve(covariance, residuals)
    return float(-misfit - np.linalg.slogdet(covariance)[1] - 2 * math.log(roughness) ** 2)
