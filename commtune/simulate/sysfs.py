"""The system files of a simulated 8-GPU node, laid out as the AMD driver lays them out."""

import zlib
from collections.abc import Collection

from commtune.config.gpus import gpu_spec
from commtune.node import kfd, system
from commtune.units import GIB, MIB

_CPUS = 2  # KFD numbers them first, so node numbers are not GPU indices
_BUSES = (0x75, 0x05, 0x65, 0x15, 0xF5, 0x85, 0xE5, 0x95)  # nor is PCI order the runtime's


def system_files(
    gpu: str,
    *,
    name: str = "node",
    gpus: int = 8,
    partitioned: bool = False,
    busy: Collection[int] = (),
    links_down: Collection[tuple[int, int]] = (),
    pcie_only: bool = False,
    numa_balancing: bool = False,
    rocm: str = "7.2.0",
) -> dict[str, str]:
    """Every file of SYSTEM_FILES and BUSY_FILES. `busy` GPUs hold an idle server's memory."""
    spec = gpu_spec(gpu)
    parts = spec.xcds if partitioned else 1
    devices = [(index, part) for index in range(gpus) for part in range(parts)]
    down = {frozenset(pair) for pair in links_down}
    memory = (spec.memory_gib * GIB - 16 * MIB) // parts
    files = {
        system.NUMA_BALANCING: f"{int(numa_balancing)}\n",
        system.CMDLINE: "BOOT_IMAGE=/vmlinuz ro pci=realloc=off iommu=pt\n",
        system.RECORDED["amdgpu"]: "6.16.6\n",
        system.RECORDED["rocm"]: f"{rocm}\n",
    }
    for cpu in range(_CPUS):
        files[f"{kfd.NODES}/{cpu}/gpu_id"] = "0\n"
        files[f"{kfd.NODES}/{cpu}/properties"] = _lines(cpu_cores_count=96, simd_count=0)
    for node, (index, part) in enumerate(devices, _CPUS):
        folder, minor, kfd_id = f"{kfd.NODES}/{node}", 128 + 8 * index + part, 4000 + 731 * node
        files[f"{folder}/gpu_id"] = f"{kfd_id}\n"
        files[f"{folder}/properties"] = _lines(
            cpu_cores_count=0,
            simd_count=4 * spec.cus // parts,
            simd_per_cu=4,
            gfx_target_version=int("{}{:0>2}{:0>2}".format(*spec.gfx.removeprefix("gfx"))),
            vendor_id=0x1002,
            device_id=spec.device_ids[0],
            location_id=_BUSES[index] << 8 | part,
            domain=0,
            drm_render_minor=minor,
            fw_version=spec.scratch_firmware,
            unique_id=zlib.crc32(f"{name}/{index}".encode()) << 32 | index,
            num_xcc=spec.xcds // parts,
        )
        files[f"{folder}/mem_banks/0/properties"] = _lines(heap_type=1, size_in_bytes=memory)
        peers = [
            (kfd.XGMI_LINK, other)
            for other, (peer, _) in enumerate(devices, _CPUS)
            if other != node and not pcie_only and frozenset((index, peer)) not in down
        ]
        for position, (kind, other) in enumerate([(2, index * _CPUS // 8), *peers]):
            link = _lines(type=kind, node_from=node, node_to=other, weight=15)
            files[f"{folder}/io_links/{position}/properties"] = link
        if part == 0:
            held = memory * 9 // 10 if index in busy else 0
            drm = f"{kfd.DRM}/renderD{minor}/device"
            files[f"{drm}/current_compute_partition"] = "CPX\n" if partitioned else "SPX\n"
            files[f"{drm}/current_memory_partition"] = "NPS1\n"
            files[f"{drm}/power_dpm_force_performance_level"] = "auto\n"
            files[f"{drm}/gpu_busy_percent"] = "0\n"
            files[f"{drm}/mem_info_vram_used"] = f"{284 * MIB + held}\n"
            if busy:  # a process has a file for every GPU, used or not
                files[f"{kfd.PROCESSES}/4242/vram_{kfd_id}"] = f"{held}\n"
    return files


def _lines(**values: int) -> str:
    return "".join(f"{name} {value}\n" for name, value in values.items())
