"""Time and check one collective through torch.distributed, with sizes as rccl-tests defines them.

Spec: `collective`, `dtype`, `sizes`, `iterations`, `graph`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ranks
import torch
import torch.distributed as dist
from ranks import Call, Rank

# A prime, so that data which lands at the wrong offset cannot match.
PERIOD = 65521
SPLIT = ("all_gather", "reduce_scatter", "alltoall")


@dataclass
class Case:
    call: Call
    send: torch.Tensor
    result: torch.Tensor
    # From each rank's input to what `result` must hold; None where it is undefined.
    expected: Callable[[Callable[[int], torch.Tensor]], torch.Tensor | None]


def pattern(rank: Rank, like: torch.Tensor, peer: int, turn: int) -> torch.Tensor:
    """Small whole numbers, whose sums are exact in every type and in every order."""
    generator = torch.Generator().manual_seed(turn * rank.world + peer)
    tile = torch.randint(1, 256 // rank.world, (PERIOD,), generator=generator).to(like)
    return tile.repeat(-(-like.numel() // PERIOD))[: like.numel()]


def build(rank: Rank, collective: str, count: int, dtype: torch.dtype) -> Case:
    me, world, peers = rank.index, rank.world, range(rank.world)
    whole, other = (torch.zeros(count, dtype=dtype, device=rank.device) for _ in range(2))
    part = torch.zeros(count // world, dtype=dtype, device=rank.device)

    def total(sent: Callable[[int], torch.Tensor]) -> torch.Tensor:
        return sum(map(sent, peers))

    def ring() -> None:
        send = dist.P2POp(dist.isend, whole, (me + 1) % world)
        receive = dist.P2POp(dist.irecv, other, (me - 1) % world)
        for request in dist.batch_isend_irecv([send, receive]):
            request.wait()

    return {
        "all_reduce": Case(lambda: dist.all_reduce(whole), whole, whole, total),
        "reduce": Case(
            lambda: dist.reduce(whole, 0), whole, whole, lambda sent: None if me else total(sent)
        ),
        "broadcast": Case(lambda: dist.broadcast(whole, 0), whole, whole, lambda sent: sent(0)),
        "all_gather": Case(
            lambda: dist.all_gather_into_tensor(whole, part),
            part,
            whole,
            lambda sent: torch.cat([sent(peer) for peer in peers]),
        ),
        "reduce_scatter": Case(
            lambda: dist.reduce_scatter_tensor(part, whole),
            whole,
            part,
            lambda sent: total(sent).chunk(world)[me],
        ),
        "alltoall": Case(
            lambda: dist.all_to_all_single(other, whole),
            whole,
            other,
            lambda sent: torch.cat([sent(peer).chunk(world)[me].clone() for peer in peers]),
        ),
        "sendrecv": Case(ring, whole, other, lambda sent: sent((me - 1) % world)),
    }[collective]


def count_wrong(rank: Rank, case: Case, run: Call, turn: int) -> int:
    case.send.copy_(pattern(rank, case.send, rank.index, turn))
    run()
    expected = case.expected(lambda peer: pattern(rank, case.send, peer, turn))
    return 0 if expected is None else int((case.result != expected).sum())


def measure(rank: Rank, size: int) -> None:
    spec = rank.spec
    dtype, iterations = ranks.DTYPES[spec["dtype"]], spec["iterations"]
    unit = 16 * rank.world if spec["collective"] in SPLIT else dtype.itemsize
    moved = size // unit * unit
    if not moved:
        return
    case = build(rank, spec["collective"], moved // dtype.itemsize, dtype)
    case.call()  # connects the channels, which cannot be done during a capture
    if spec["graph"]:
        once = rank.capture(case.call)
        many = rank.capture(ranks.repeated(case.call, iterations))
        time_us = rank.time_us(many, 2) / iterations
    else:
        once = case.call
        time_us = rank.time_us(once, iterations)
    # The input changes between replays, or data left by the previous one would pass.
    wrong = sum(count_wrong(rank, case, once, turn) for turn in range(2))
    rank.emit("row", size=size, bytes=moved, time_us=time_us, wrong=sum(rank.gather(wrong)))


def work(rank: Rank) -> None:
    for size in rank.spec["sizes"]:
        rank.step(rank.spec["collective"], bytes=size)
        measure(rank, size)


if __name__ == "__main__":
    ranks.main(work)
