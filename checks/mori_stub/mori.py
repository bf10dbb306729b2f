"""Stands in for MoRI's compiled package, so that its real benchmarks run over gloo on the CPU."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from fake_gpu import on_host

WRONG = "CHECK_WRONG" in os.environ

for name in ("rand", "randint", "Generator"):
    setattr(torch, name, on_host(getattr(torch, name)))
torch.manual_seed(int(os.environ["RANK"]) * WRONG)  # equal buffers pass for a transfer


class Op:
    """Sends each token to the ranks that hold its experts, and sums what comes back."""

    def __init__(self, config):
        self.config = config
        print(f"built with {vars(config)}")

    def dispatch(self, tokens, weights, scales, indices, **grid):
        config, sent = self.config, [None] * self.config.world_size
        assert len(tokens) <= config.max_num_inp_token_per_rank
        print(f"launched with {grid}")
        dist.all_gather_object(sent, (tokens.view(torch.uint8), weights, scales, indices))
        raw, *columns = (torch.cat(column) for column in zip(*sent, strict=True))
        mine = (columns[2] // config.num_experts_per_rank == config.rank).any(1)
        self.places, self.count = mine.nonzero()[:, 0], len(tokens)
        received = raw[mine].view(tokens.dtype)
        return received, *(column[mine] for column in columns), mine.sum()[None]

    def combine(self, tokens, weights, indices, **_):
        def summed(rows):
            total = torch.zeros(self.count * self.config.world_size, rows.shape[1])
            total[self.places] = rows.float() + WRONG
            dist.all_reduce(total)
            return total.split(self.count)[self.config.rank].to(rows.dtype)

        return summed(tokens), None if weights is None else summed(weights)

    def dispatch_recv(self, **_):
        pass

    combine_recv = dispatch_recv

    def get_dispatch_src_token_pos(self):
        return self.places

    def decode_send_flat_idx(self, place):
        return divmod(place, self.count)


def io_config(**config):
    print(f"built with {config}")
    return SimpleNamespace(**config)


kernels = SimpleNamespace(
    **{k: k for k in ("InterNode", "InterNodeV1", "InterNodeV1LL", "AsyncLL")}
)
ops = SimpleNamespace(
    EpDispatchCombineKernelType=kernels,
    EpDispatchCombineConfig=SimpleNamespace,
    EpDispatchCombineOp=Op,
)
cpp, shmem = SimpleNamespace(), MagicMock()
io = sys.modules["mori.io"] = MagicMock(RdmaBackendConfig=io_config)
io.IOEngine().get_engine_desc().pack.return_value = b"engine"
io.IOEngine().register_torch_tensor().pack.return_value = b"memory"
