"""One collective through torch.distributed: the RCCL that a server loads, a process per GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from commtune.node.launch import Command, Output
from commtune.programs import probe

SCRIPT = "collectives.py"


@dataclass(frozen=True)
class Row:
    size: int  # as asked for
    bytes: int  # as run: rounded down as rccl-tests does. A size that rounds to 0 has no row
    time_us: float
    wrong: int


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    software: dict[str, str]
    failure: str  # empty if every size ran


def command(
    collective: str,
    dtype: str,
    ranks: int,
    sizes: Sequence[int],
    iterations: int = 20,
    graph: bool = True,
    device: str = "gpu",
    **launch: Any,
) -> Command:
    """`dtype` is bf16, fp16 or fp32. `launch` is as for `probe.command`."""
    spec = {
        "collective": collective,
        "dtype": dtype,
        "ranks": ranks,
        "sizes": list(sizes),
        "iterations": iterations,
        "graph": graph,
        "device": device,
    }
    return probe.command([SCRIPT], spec, **launch)


def read(output: Output) -> Result:
    records = probe.read(output)
    rows = [Row(r["size"], r["bytes"], r["time_us"], r["wrong"]) for r in records.of("row")]
    return Result(rows, records.software, records.failure)
