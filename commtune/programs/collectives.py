"""The collectives, and how rccl-tests counts their bytes."""

from commtune.programs.perf_result import bus_factor

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "alltoall",
    "sendrecv",
)
# The others are sends and receives, which no tuner rule reaches.
RULED = COLLECTIVES[:5]
# Their size is that of the whole buffer, of which each rank has a share.
SHARED_OUT = ("all_gather", "reduce_scatter", "alltoall")

# Our name for each type, and rccl-tests' name.
DTYPES = {"bf16": "bfloat16", "fp16": "half", "fp32": "float"}


def bytes_run(collective: str, ranks: int, size: int) -> int:
    """What runs when `size` is asked for: each rank's share is rounded down to 16 bytes."""
    return size - size % (16 * ranks) if collective in SHARED_OUT else size


def bus_bandwidth(collective: str, ranks: int, size: int, time_us: float) -> float:
    """GB/s, comparable with the links' rate."""
    return size * bus_factor(collective, ranks) / time_us / 1e3
