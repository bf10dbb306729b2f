"""What one run of rccl-tests or nccl-tests reported, in whichever format."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from commtune.errors import InputError

MAX_ROWS = 100_000

COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"),
    *("alltoall", "alltoallv", "gather", "scatter", "sendrecv", "hypercube"),
)
_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES}

Status = Literal["ok", "wrong", "failed", "truncated"]


@dataclass(frozen=True, slots=True)
class Row:
    """One size. Time and bandwidth are out of place where that was run, else in place."""

    bytes: int
    dtype: str  # as printed: bfloat16, half, float
    time_us: float
    algbw: float  # GB/s as printed, so coarse at small sizes
    busbw: float
    in_place_time_us: float | None = None
    in_place_busbw: float | None = None
    wrong: int | None = None  # values, over both placements; None when neither was checked
    redop: str | None = None
    collective: str | None = None
    algo: str | None = None  # the benchmark's query after the run, not a record of what ran
    proto: str | None = None
    channels: int | None = None


@dataclass(frozen=True, slots=True)
class RankLine:
    rank: int
    host: str
    pid: int
    device: int  # the index among the GPUs that the process sees
    bus: str
    name: str


@dataclass(frozen=True, slots=True)
class Placement:
    """The out-of-place or the in-place half of a row."""

    time_us: float
    algbw: float
    busbw: float
    wrong: int | None


@dataclass
class PerfResult:
    status: Status = "truncated"
    reason: str = ""  # for a failure, the failure line itself
    cause: str = ""  # the library's warning behind a failure, where it printed one
    collective: str | None = None
    ranks: int | None = None
    rows: list[Row] = field(default_factory=list)
    rank_lines: list[RankLine] = field(default_factory=list)
    version: str | None = None  # the benchmark's version line
    validated: bool = False  # every row was checked for wrong values
    graph_launches: int | None = None  # 0 without graph replay; None when the output cannot say
    cpu_time: bool = False  # the times are the host's enqueue times: never rank on them
    runs: int = 0  # several in a joined log, or when a launcher ran a binary built without MPI
    warnings: list[str] = field(default_factory=list)

    def add_row(
        self,
        size: int,
        dtype: str,
        out_of_place: Placement | None,
        in_place: Placement | None,
        **details: str | int | None,
    ) -> None:
        if len(self.rows) >= MAX_ROWS:
            raise InputError(f"more than the limit of {MAX_ROWS} rows")
        halves = [half for half in (out_of_place, in_place) if half]
        if not halves:
            raise ValueError("a result has no time")
        checked = [half.wrong for half in halves if half.wrong is not None]
        self.rows.append(
            Row(
                size,
                dtype,
                halves[0].time_us,
                halves[0].algbw,
                halves[0].busbw,
                in_place.time_us if in_place else None,
                in_place.busbw if in_place else None,
                sum(checked) if checked else None,
                **details,  # type: ignore[arg-type]
            )
        )

    def conclude(self, wrong: str = "", failed: str = "", truncated: str = "") -> "PerfResult":
        """Set the status from the reasons given and the rows. Wrong values outrank the rest."""
        if bad := [row for row in self.rows if row.wrong]:
            wrong = (
                f"wrong values in {len(bad)} of {len(self.rows)} rows, "
                f"first {bad[0].wrong} at {bad[0].bytes} bytes of {bad[0].dtype}"
            )
        if not self.rows:
            truncated = truncated or "the output holds no results"
        self.status = (
            "wrong" if wrong else "failed" if failed else "truncated" if truncated else "ok"
        )
        self.reason = wrong or failed or truncated
        self.validated = bool(self.rows) and all(row.wrong is not None for row in self.rows)
        if self.rows and not self.validated:
            self.warnings.append("the values were not checked; run with -c 1")
        if self.cpu_time:
            self.warnings.append("these are host enqueue times (-C 1), not the collective's times")
        return self


def placement(time: object, algbw: object, busbw: object, wrong: object) -> Placement:
    """From the four fields as printed. Raises ValueError unless they are what they should be."""
    time_us, *rates = (float(str(value)) for value in (time, algbw, busbw))
    unchecked = str(wrong).strip().upper() in ("N/A", "NONE")
    count = 0.0 if unchecked else float(str(wrong))
    if not (0 <= time_us < math.inf and 0 <= count < math.inf):
        raise ValueError(f"{time} is not a time, or {wrong} is not a count")
    algbw, busbw = (rate if math.isfinite(rate) else 0.0 for rate in rates)  # 0 bytes in 0 us
    return Placement(time_us, algbw, busbw, None if unchecked else math.ceil(count))


def collective_name(text: str) -> str:
    """`all_reduce`, from `AllReduce` or `/opt/bin/all_reduce_perf`."""
    name = re.sub(r"_perf.*", "", text.strip().rpartition("/")[2].lower())
    return _BY_LETTERS.get(name.replace("_", ""), name)


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over size / time, which makes every collective comparable with the links."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return 1.0 if collective in ("broadcast", "reduce", "sendrecv") else (ranks - 1) / ranks
