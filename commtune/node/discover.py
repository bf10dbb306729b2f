"""An AMD node, from a snapshot of its system files."""

import re
from collections.abc import Mapping
from itertools import combinations

from commtune.node import kfd, system
from commtune.node.hardware import judge_hardware
from commtune.node.machine import Concern, Link, Machine, Snapshot
from commtune.node.visible import apply_filters, filters_in_force
from commtune.units import GIB, MIB, format_size

SYSTEM_FILES = (
    f"{kfd.NODES}/*/properties",
    f"{kfd.NODES}/*/gpu_id",
    f"{kfd.NODES}/*/mem_banks/*/properties",
    f"{kfd.NODES}/*/io_links/*/properties",
    f"{kfd.DRM}/renderD*/device/current_compute_partition",
    f"{kfd.DRM}/renderD*/device/current_memory_partition",
    *system.FILES,
)
BUSY_FILES = (
    f"{kfd.DRM}/renderD*/device/gpu_busy_percent",
    f"{kfd.DRM}/renderD*/device/mem_info_vram_used",
    f"{kfd.PROCESSES}/*/vram_*",
)

# An idle GPU shows about 300 MB in use, a virtual one also 10% load; monitors hold a few MB.
_BUSY_MEMORY = 2 * GIB
_BUSY_PROCESS_MEMORY = 64 * MIB
_BUSY_PERCENT = 50
_PROCESS_MEMORY = re.compile(rf"{kfd.PROCESSES}/(\d+)/vram_(\d+)")


def describe(snapshot: Snapshot, environ: Mapping[str, str]) -> Machine:
    """The node as a program started with `environ` would see it. Without KFD it has no GPUs."""
    topology = kfd.read_topology(snapshot)
    if not topology.gpus:
        return Machine()
    filters = filters_in_force(environ)
    gpus, hidden_by_filters = apply_filters(topology.gpus, filters)
    links = []
    if topology.xgmi is not None:
        for (a, first), (b, second) in combinations(enumerate(gpus), 2):
            joined = frozenset((first.kfd_node, second.kfd_node)) in topology.xgmi
            links.append(Link(a, b, "xgmi" if joined else "pcie"))
    machine = Machine(
        gpus=tuple(gpus),
        xgmi=None if topology.xgmi is None else bool(topology.xgmi),
        links=tuple(links),
        filters=filters,
        settings=system.read_settings(snapshot, gpus),
        warnings=(
            *_missing_gpus(topology),
            *hidden_by_filters,
            *system.system_concerns(snapshot, environ, gpus),
        ),
    )
    return judge_hardware(machine)


def _missing_gpus(topology: kfd.Topology) -> list[Concern]:
    if topology.hidden:
        problem = f"{topology.hidden} more GPUs are hidden by the container or the job's allocation"
        fix = "ask for the whole node: --device /dev/kfd --device /dev/dri, or --gpus-per-node=8"
        return [Concern(problem, fix)]
    # Clouds rent out 1, 2 or 4 GPUs of a board, but nobody rents out 7.
    found = len({kfd.package(gpu) for gpu in topology.gpus})
    if Machine(tuple(topology.gpus)).spec and 4 < found < 8:
        fix = "compare `lspci -d 1002:` with the amdgpu lines of `sudo dmesg`, then power-cycle"
        return [Concern(f"the driver found {found} GPUs of the board's 8", fix, fault=True)]
    return []


def busy_gpus(snapshot: Snapshot, machine: Machine) -> list[str]:
    """Why visible GPUs count as in use. An idle server shows memory, not load."""
    holders = [
        (int(file[2]), file[1], kfd.number(text) or 0)
        for path, text in snapshot.items()
        if (file := _PROCESS_MEMORY.fullmatch(path))
    ]
    reasons = []
    for index, gpu in enumerate(machine.gpus):
        used = kfd.number(snapshot.get(f"{kfd.drm_folder(gpu)}/mem_info_vram_used"))
        load = kfd.number(snapshot.get(f"{kfd.drm_folder(gpu)}/gpu_busy_percent"))
        named = [
            f"GPU {index}: host process {pid} holds {format_size(held)}"
            for kfd_id, pid, held in holders
            if kfd_id == gpu.kfd_id and held >= _BUSY_PROCESS_MEMORY
        ]
        reasons += named or in_use(index, used, load)
    return reasons


def in_use(index: int, memory: int | None, load: int | None) -> list[str]:
    """The reason, if these counters show that someone is using a GPU."""
    if memory and memory >= _BUSY_MEMORY:
        return [f"GPU {index}: {format_size(memory)} of memory is in use"]
    return [f"GPU {index}: {load}% busy"] if load and load >= _BUSY_PERCENT else []
