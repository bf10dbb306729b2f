"""The floors probe: each GPU's streaming-read rate and kernel launch cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from commtune.node.launch import SCRATCH, Command, Output
from commtune.programs import probe
from commtune.units import GIB

SCRIPT = "floors.py"
READ_BYTES = 8 * GIB  # 32 times the last-level cache, so nearly all of it comes from HBM


@dataclass(frozen=True)
class Floors:
    """A value per GPU. A list is empty if the probe failed before measuring it."""

    read_gbs: list[float]
    read_right: list[bool]
    graph_us: list[float]
    eager_us: list[float]
    software: dict[str, str]
    failure: str


def command(
    gpus: int, python: Sequence[str] = ("python3",), size: int = READ_BYTES, device: str = "gpu"
) -> Command:
    return probe.command(
        (SCRIPT, "stream_read.py"),
        {"ranks": gpus, "bytes": size, "device": device},
        python,
        env={"TRITON_CACHE_DIR": f"{SCRATCH}/triton"},  # the user's home may be read-only
    )


def read(output: Output) -> Floors:
    records = probe.read(output)
    launch, stream = records.last("launch"), records.last("read")
    return Floors(
        read_gbs=stream.get("gbs", []),
        read_right=stream.get("right", []),
        graph_us=launch.get("graph_us", []),
        eager_us=launch.get("eager_us", []),
        software=records.software,
        failure=records.failure,
    )
