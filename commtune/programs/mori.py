"""MoRI's own benchmarks across nodes: expert dispatch and combine, and KV transfer."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from commtune.node.launch import Command, Output
from commtune.programs import probe

DISPATCH_SCRIPT = "examples/ops/dispatch_combine/test_dispatch_combine_internode.py"
TRANSFER_SCRIPT = "tests/python/io/benchmark.py"
KERNELS = ("v1", "v1_ll", "async_ll", "v0")
# MoRI checks results in a Python loop over every rank's tokens, which takes minutes above this.
CHECKED_TOKENS = 1024

_CELL = r" *([\d.]+|inf|nan) *\|"
_TITLE_OR_AVERAGE = re.compile(rf"(Dispatch|Combine) Performance \(|\| *Average *\|{_CELL * 4}")
_TRANSFER_ROW = re.compile(rf"^\|{_CELL * 7}", re.MULTILINE)
# A failed comparison in one of the functions that check results.
_WRONG = re.compile(r"in (run_test_once|_validate_rdma)\n(?:.*\n){1,4}AssertionError")


@dataclass(frozen=True)
class Seat:
    """One node's place in a launch."""

    node: int
    nodes: int
    address: str
    master: str  # node 0's address
    port: int
    checkout: str = ""  # of MoRI, on the node; found there if empty


@dataclass(frozen=True)
class Dispatch:
    kernel: str
    queue_pairs: int
    cap: int  # tokens that a rank's buffers hold
    tokens: tuple[int, ...]  # that each rank sends, in rising order
    hidden: int
    dtype: str  # as the benchmark names it; combine is always bf16
    grid: tuple[int, int, int]  # blocks, warps in a block, RDMA blocks
    gpus: int = 8


@dataclass(frozen=True)
class Transfer:
    queue_pairs: int
    workers: int
    sizes: tuple[int, ...]  # powers of two, in rising order


@dataclass(frozen=True)
class Result:
    """Only node 0 has rows. Each has its `tokens` or `bytes`, and `time_us`."""

    rows: list[dict[str, float]] = field(default_factory=list)
    failure: str = ""
    wrong: bool = False
    version: str = ""


def dispatch_command(request: Dispatch, seat: Seat, **launch: Any) -> Command:
    """`launch` is as for `probe.command`."""
    options = {
        "--cmd": "bench",
        "--kernel-type": request.kernel,
        "--num-qp": request.queue_pairs,
        "--max-tokens": request.cap,
        "--hidden-dim": request.hidden,
        "--dtype": request.dtype,
        "--combine-dtype": "bf16",
        **dict(
            zip(("--block-num", "--warp-per-block", "--rdma-block-num"), request.grid, strict=True)
        ),
    }
    spec = {"gpus": request.gpus, "tokens": request.tokens, "checked_tokens": CHECKED_TOKENS}
    return _command(DISPATCH_SCRIPT, options, [], {**asdict(seat), **spec}, launch)


def transfer_command(request: Transfer, seat: Seat, **launch: Any) -> Command:
    """Batched writes in a session, without chunking, as the engines make them."""
    options = {
        "--host": seat.address,
        "--op-type": "write",
        "--num-qp-per-transfer": request.queue_pairs,
        "--num-worker-threads": request.workers,
        "--sweep-start-size": request.sizes[0],
        "--sweep-max-size": request.sizes[-1],
    }
    switches = ["--all", "--enable-sess", "--enable-batch-transfer", "--disable-chunking"]
    return _command(TRANSFER_SCRIPT, options, switches, asdict(seat), launch)


def _command(
    script: str,
    options: dict[str, Any],
    switches: Sequence[str],
    spec: dict[str, Any],
    launch: dict[str, Any],
) -> Command:
    arguments = [str(word) for pair in options.items() for word in pair]
    spec = {**spec, "script": script, "arguments": [*arguments, *switches]}
    return probe.command(["mori_bench.py"], spec, **launch)


def read_dispatch(output: Output, request: Dispatch, node: int) -> Result:
    """The benchmark prints a dispatch table and a combine table for each token count in turn."""
    averages, title = [], ""
    for match in _TITLE_OR_AVERAGE.finditer(output.text):
        if match[1]:
            title = match[1]
        else:
            averages.append((title, float(match[2]), float(match[5])))
    checked = sum(tokens <= CHECKED_TOKENS for tokens in request.tokens)
    expected = [] if node else ["Dispatch", "Combine"] * len(request.tokens)
    if output.text.count(f"Node {node} Combine Pass") != checked:
        return _result(output, [], "the benchmark did not check its results")
    if [title for title, _, _ in averages] != expected:
        return _result(output, [], f"it printed {len(averages)} of {len(expected)} tables")
    rows = [
        {
            "tokens": tokens,
            "time_us": dispatch_us + combine_us,
            "dispatch_us": dispatch_us,
            "combine_us": combine_us,
            "rdma_gbs": rdma_gbs,
        }
        for tokens, (_, rdma_gbs, dispatch_us), (_, _, combine_us) in zip(
            request.tokens, averages[::2], averages[1::2], strict=False
        )
    ]
    return _result(output, rows)


def read_transfer(output: Output, request: Transfer, node: int) -> Result:
    rows = [
        {"bytes": int(float(size)), "time_us": float(time_us), "rdma_gbs": float(gbs)}
        for size, _, _, _, gbs, _, time_us in _TRANSFER_ROW.findall(output.text)
        if float(size) in request.sizes
    ]
    if node == 0 and [row["bytes"] for row in rows] != list(request.sizes):
        return _result(output, [], f"it printed {len(rows)} of {len(request.sizes)} sizes")
    return _result(output, rows)


def _result(output: Output, rows: list[dict[str, float]], incomplete: str = "") -> Result:
    version = re.search(r"^MoRI version: (\S+)", output.text, re.MULTILINE)
    if _WRONG.search(output.text):
        return Result(failure="MoRI's own check found wrong values", wrong=True)
    if output.exit_code or output.ended_early:
        return Result(failure=probe.read(output).failure)
    return Result(rows, incomplete, version=version[1] if version else "")
