"""What a node is, however it was read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from commtune.config.gpus import GpuSpec, identify

# The text of system files by absolute path. A file that could not be read is absent.
Snapshot = Mapping[str, str]


@dataclass(frozen=True)
class Gpu:
    """One device as programs see it, so one partition of a partitioned GPU. None is unknown."""

    name: str | None = None  # MI300X
    gfx: str | None = None  # gfx942, or sm_90 on NVIDIA
    cus: int | None = None
    memory: int | None = None  # bytes
    bdf: str | None = None  # PCI address
    uuid: str | None = None  # as the visible-device variables take it
    device_id: int | None = None
    kfd_node: int | None = None
    kfd_id: int | None = None
    render_minor: int | None = None
    firmware: int | None = None
    numa_node: int | None = None
    partition: str | None = None  # SPX when whole; DPX, TPX, QPX or CPX
    memory_partition: str | None = None  # NPS1 when whole


@dataclass(frozen=True, order=True)
class Link:
    """How two GPUs reach each other. `a` < `b` are positions in `Machine.gpus`."""

    a: int
    b: int
    kind: Literal["xgmi", "pcie"]


@dataclass(frozen=True)
class Concern:
    """Something that spoils results. A fault means that the node is not what it should be."""

    problem: str
    fix: str
    fault: bool = False

    def __str__(self) -> str:
        return f"{self.problem}. Fix: {self.fix}"


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()  # the visible ones, in the runtime's order
    vendor: Literal["amd", "nvidia"] = "amd"
    xgmi: bool | None = None  # whether any GPUs are joined by xGMI
    links: tuple[Link, ...] = ()
    filters: Mapping[str, str] = field(default_factory=dict)  # visible-device variables in force
    settings: Mapping[str, str] = field(default_factory=dict)  # driver, kernel, clocks and so on
    warnings: tuple[Concern, ...] = ()

    @property
    def partition(self) -> str | None:
        """The compute partition mode; several joined by `+` where the GPUs differ."""
        return "+".join(sorted({gpu.partition for gpu in self.gpus if gpu.partition})) or None

    @property
    def full_mesh(self) -> bool | None:
        """Whether every pair of GPUs has an xGMI link."""
        if not self.links:
            return None
        pairs = len(self.gpus) * (len(self.gpus) - 1) // 2
        return sum(link.kind == "xgmi" for link in self.links) == pairs

    @property
    def spec(self) -> GpuSpec | None:
        entry = identify(self.gpus[0].name or "") if self.gpus else None
        return entry if isinstance(entry, GpuSpec) else None

    @property
    def faults(self) -> list[Concern]:
        return [concern for concern in self.warnings if concern.fault]


def gpu_name(marketing_name: str | None, device_id: int | None) -> str | None:
    """The spec table's short name where it has one, so that every source agrees."""
    entry = identify(marketing_name or "", device_id)
    if entry:
        return entry.name
    return marketing_name or (f"AMD GPU {device_id:#06x}" if device_id else None)


def name_gpus(indices: list[int]) -> str:
    """`GPU 3`, `GPUs 1, 4` or `GPUs 0-7`."""
    if len(indices) > 2 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"GPUs {indices[0]}-{indices[-1]}"
    return f"GPU{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
