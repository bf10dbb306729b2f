"""Each GPU's floors: the cost of a kernel launch, and the rate of a streaming read of its memory.

Spec: `bytes` to read, and the keys of ranks.py. Every rank measures its own GPU, all at once.
Records: `launch` (`graph_us`, `eager_us`) and `read` (`gbs`, `right`), with a value per rank.
"""

from __future__ import annotations

import statistics
import time
from functools import partial

import ranks
import torch

KERNELS_PER_GRAPH = 1000
WARM_UP_S = 1.0  # an idle GPU sits at a tenth of its clock


def median_us(rank: ranks.Rank, call: ranks.Call, times: int, rounds: int) -> float:
    return statistics.median(float(rank.elapsed_us(call, times)) for _ in range(rounds))


def warm_up(rank: ranks.Rank, call: ranks.Call) -> None:
    until = time.monotonic() + WARM_UP_S
    while time.monotonic() < until:
        call()
        rank.synchronize()


def launch_cost(rank: ranks.Rank) -> None:
    """A chain of one-element kernels. A graph replays it without Python or the driver's checks."""
    rank.step("launch cost")
    counter = torch.zeros(1, dtype=torch.int32, device=rank.device)
    chain = ranks.repeated(partial(counter.add_, 1), KERNELS_PER_GRAPH)
    chain()
    replay = rank.capture(chain)
    counter.zero_()
    replay()
    if counter.item() != KERNELS_PER_GRAPH:
        raise RuntimeError(f"the graph ran {counter.item()} of {KERNELS_PER_GRAPH} kernels")
    warm_up(rank, replay)
    graph_us = median_us(rank, replay, times=10, rounds=7) / KERNELS_PER_GRAPH
    eager_us = median_us(rank, chain, times=2, rounds=5) / KERNELS_PER_GRAPH
    rank.emit("launch", graph_us=rank.gather(graph_us), eager_us=rank.gather(eager_us))


def read_rate(rank: ranks.Rank) -> None:
    """The fastest shape of the kernel is chosen first, then timed afresh."""
    rank.step("streaming read")
    import stream_read  # needs Triton, which the launch cost does without

    words = rank.spec["bytes"] // 4 // stream_read.GRAIN * stream_read.GRAIN
    # Random bits, because constant data draws less power and flatters a throttled GPU.
    data = torch.empty(words, dtype=torch.int32, device=rank.device).random_()
    if not rank.on_gpu:
        data %= 1024  # Triton's interpreter refuses sums that wrap around
    readers = [stream_read.Reader(data, shape) for shape in stream_read.SHAPES]
    expected = data.sum(dtype=torch.int32)
    right = all(reader.checksum() == expected for reader in readers)
    warm_up(rank, readers[0])
    fastest = min(readers, key=lambda reader: median_us(rank, reader, times=5, rounds=3))
    gbs = 4 * words / median_us(rank, fastest, times=20, rounds=9) / 1e3
    rank.emit(
        "read",
        bytes=4 * words,
        gbs=rank.gather(gbs),
        right=rank.gather(bool(right and fastest.checksum() == expected)),
        shape=rank.gather(fastest.shape),
    )


def work(rank: ranks.Rank) -> None:
    launch_cost(rank)
    read_rate(rank)


if __name__ == "__main__":
    ranks.main(work)
