"""A Triton kernel that reads a buffer once, writing one word for each tile that it reads."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Shape(NamedTuple):
    block: int  # words that a program loads at once
    steps: int  # loads per program
    warps: int  # of 64 lanes on AMD, 32 on NVIDIA
    cache: str  # `.cg` is a non-temporal load on CDNA 3 and 4, and skips L1 on NVIDIA


SHAPES = (
    Shape(4096, 4, 4, ".cg"),
    Shape(4096, 4, 4, ""),
    Shape(8192, 1, 8, ".cg"),
    Shape(2048, 16, 4, ".cg"),
    Shape(16384, 8, 16, ".cg"),
)
GRAIN = max(shape.block * shape.steps for shape in SHAPES)  # a buffer is a multiple of it


@triton.jit  # type: ignore[untyped-decorator]
def read_tiles(data, sums, BLOCK: tl.constexpr, STEPS: tl.constexpr, CACHE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile = tl.program_id(0)
    words = data + tile.to(tl.int64) * (BLOCK * STEPS) + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.int32)
    for step in tl.static_range(STEPS):
        total += tl.load(words + step * BLOCK, cache_modifier=CACHE)
    tl.store(sums + tile, tl.sum(total))


class Reader:
    def __init__(self, data: Any, shape: Shape) -> None:
        self.data, self.shape = data, shape
        self.sums = data.new_zeros(data.numel() // (shape.block * shape.steps))

    def __call__(self) -> None:
        block, steps, warps, cache = self.shape
        read_tiles[(self.sums.numel(),)](self.data, self.sums, block, steps, cache, num_warps=warps)

    def checksum(self) -> Any:
        """The sum of every word, modulo 2**32: proof that the whole buffer was read."""
        self.sums.zero_()
        self()
        return self.sums.sum(dtype=torch.int32)
