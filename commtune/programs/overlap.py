"""The overlap probe: GEMMs and all-reduces on five streams, and the same work on one."""

from dataclasses import asdict, dataclass
from typing import Any

from commtune.node.launch import Command, Output
from commtune.programs import probe

SCRIPT = "overlap.py"


@dataclass(frozen=True)
class Shape:
    ranks: int
    tokens: int  # of a prefill step, which is split in two
    decode_tokens: int
    hidden: int
    layers: int


@dataclass(frozen=True)
class StepTimes:
    overlapped_us: float
    single_us: float
    communication_us: float  # the step's all-reduces alone
    decode_us: float  # a small step on one stream, replayed from a graph
    right: bool


def achieved(overlapped: float, single: float, communication: float) -> float:
    """The time saved, as a share of the most that hiding one kind of work could save."""
    hideable = min(communication, single - communication)
    return min(max((single - overlapped) / hideable, 0.0), 1.0) if hideable > 0 else 0.0


@dataclass(frozen=True)
class Result:
    times: StepTimes | None
    seen: list[str | None]  # the variable's value in each rank
    software: dict[str, str]
    failure: str


def command(shape: Shape, variable: str, device: str = "gpu", **launch: Any) -> Command:
    """`launch` is as for `probe.command`."""
    spec = {**asdict(shape), "variable": variable, "device": device}
    return probe.command([SCRIPT], spec, **launch)


def read(output: Output) -> Result:
    records = probe.read(output)
    fields = {key: value for key, value in records.last("step_times").items() if key != "kind"}
    times = StepTimes(**fields) if fields and not records.failure else None
    return Result(
        times, records.last("variable").get("values", []), records.software, records.failure
    )
