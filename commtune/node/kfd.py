"""The AMD driver's view of the GPUs: KFD topology, and each GPU's folder under DRM."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from commtune.node.machine import Gpu, Snapshot, gpu_name

NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
PROCESSES = "/sys/class/kfd/kfd/proc"
DRM = "/sys/class/drm"

XGMI_LINK = 11
PARTITION_MODES = {1: "SPX", 2: "DPX", 3: "TPX", 4: "QPX", 8: "CPX"}  # by devices per GPU

_FILE = re.compile(rf"{NODES}/(\d{{1,9}})/(?:(\w+)/\d+/)?properties")
_PROPERTY = re.compile(r"^[ \t]*(\w+)[ \t]+(\d{1,20})[ \t\r]*$", re.MULTILINE | re.ASCII)
_VRAM_HEAPS = (1, 2)  # public and private frame buffer


@dataclass(frozen=True)
class Topology:
    gpus: list[Gpu]  # those that this process may use, in the runtime's order
    xgmi: set[frozenset[int]] | None  # pairs of KFD nodes; None without link files
    hidden: int  # linked GPUs whose files a device cgroup hides


def properties(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in _PROPERTY.findall(text)}


def number(text: str | None) -> int | None:
    """A sysfs file that holds one decimal number."""
    digits = re.fullmatch(r"\s*(\d{1,20})\s*", text or "", re.ASCII)
    return int(digits[1]) if digits else None


def drm_folder(gpu: Gpu) -> str:
    return f"{DRM}/renderD{gpu.render_minor}/device"


def read_topology(snapshot: Snapshot) -> Topology:
    nodes: dict[int, dict[str, int]] = {}
    memory: Counter[int] = Counter()
    links: dict[int, list[dict[str, int]]] = defaultdict(list)
    for path, text in snapshot.items():
        if file := _FILE.fullmatch(path):
            node, values = int(file[1]), properties(text)
            if file[2] is None:
                nodes[node] = values
            elif file[2] == "io_links" and "node_to" in values:
                links[node].append(values)
            elif file[2] == "mem_banks" and values.get("heap_type") in _VRAM_HEAPS:
                memory[node] += values.get("size_in_bytes", 0)

    cpus = {node for node, values in nodes.items() if values.get("simd_count") == 0}
    gpus = [
        replace(
            read_gpu(values),
            kfd_node=node,
            kfd_id=number(snapshot.get(f"{NODES}/{node}/gpu_id")),
            memory=memory[node] or None,
            numa_node=next((to["node_to"] for to in links[node] if to["node_to"] in cpus), None),
        )
        for node, values in sorted(nodes.items())
        if values.get("simd_count")
    ]
    xgmi = {
        frozenset((node, link["node_to"]))
        for node in nodes.keys() - cpus
        for link in links[node]
        if link.get("type") == XGMI_LINK and link["node_to"] not in cpus
    }
    hidden = {node for pair in xgmi for node in pair} - {gpu.kfd_node for gpu in gpus}
    return Topology(
        _with_partitions(gpus, snapshot), xgmi if any(links.values()) else None, len(hidden)
    )


def read_gpu(values: dict[str, int]) -> Gpu:
    """A GPU node's `properties`."""
    major, rest = divmod(values.get("gfx_target_version", 0), 10_000)
    per_cu, location = values.get("simd_per_cu"), values.get("location_id")
    return Gpu(
        name=gpu_name(None, values.get("device_id")),
        gfx=f"gfx{major}{rest // 100:x}{rest % 100:x}" if major else None,
        cus=values["simd_count"] // per_cu if per_cu else None,
        bdf=None if location is None else _pci_address(values.get("domain", 0), location),
        uuid=f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else None,
        device_id=values.get("device_id"),
        render_minor=values.get("drm_render_minor"),
        firmware=values.get("fw_version"),
        partition="CPX" if major == 9 and rest >= 400 and values.get("num_xcc") == 1 else None,
    )


def _pci_address(domain: int, location: int) -> str:
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def package(gpu: Gpu) -> str | None:
    """The partitions of one GPU differ only in the function digit of their PCI address."""
    return gpu.bdf and gpu.bdf.rpartition(".")[0]


def _with_partitions(gpus: list[Gpu], snapshot: Snapshot) -> list[Gpu]:
    # Only a GPU's first partition has the mode files.
    folders = {package(gpu): drm_folder(gpu) for gpu in reversed(gpus)}

    def mode(gpu: Gpu, kind: str) -> str:
        return snapshot.get(f"{folders[package(gpu)]}/current_{kind}_partition", "").strip()

    return [
        replace(
            gpu,
            partition=compute if compute in PARTITION_MODES.values() else gpu.partition,
            memory_partition=memory if memory.startswith("NPS") else None,
        )
        for gpu in gpus
        for compute, memory in [(mode(gpu, "compute"), mode(gpu, "memory"))]
    ]
