"""System settings that spoil measurements. They are read, never changed."""

import re
from collections.abc import Iterator, Mapping, Sequence

from commtune.config.gpus import GpuSpec, identify
from commtune.node.hardware import concerns_by_gpu
from commtune.node.kfd import DRM, drm_folder, number
from commtune.node.machine import Concern, Gpu, Snapshot
from commtune.units import GIB, KIB, format_size

NUMA_BALANCING = "/proc/sys/kernel/numa_balancing"
CMDLINE = "/proc/cmdline"
MOUNTS = "/proc/mounts"
DEEP_IDLE_OFF = "/sys/devices/system/cpu/cpu0/cpuidle/state2/disable"
GOVERNOR = "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"
RECORDED = {
    "amdgpu": "/sys/module/amdgpu/version",
    "kernel": "/proc/sys/kernel/osrelease",
    "rocm": "/opt/rocm/.info/version",
    "numa_balancing": NUMA_BALANCING,
    "cpu_governor": GOVERNOR,
}
_LEVEL, _CLOCKS = "power_dpm_force_performance_level", "pp_dpm_sclk"
FILES = (
    CMDLINE,
    MOUNTS,
    DEEP_IDLE_OFF,
    *RECORDED.values(),
    f"{DRM}/renderD*/device/{_LEVEL}",
    f"{DRM}/renderD*/device/{_CLOCKS}",
    f"{DRM}/renderD*/device/hwmon/hwmon*/power1_cap",
    f"{DRM}/renderD*/device/hwmon/hwmon*/power1_cap_default",
)

_SLOW_LEVELS = ("low", "manual", "profile_min_sclk", "profile_min_mclk", "profile_standard")
_SLOW_VARIABLES = {
    "HIP_LAUNCH_BLOCKING": "makes every kernel launch wait",
    "AMD_SERIALIZE_KERNEL": "makes every kernel launch wait",
    "HSA_CU_MASK": "switches CUs off",
    "ROC_GLOBAL_CU_MASK": "switches CUs off",
    "NCCL_P2P_DISABLE": "sends collectives through host memory instead of xGMI",
}


def read_settings(snapshot: Snapshot, gpus: Sequence[Gpu]) -> dict[str, str]:
    """What is worth keeping beside a measurement."""
    settings = {name: snapshot.get(path, "").strip() for name, path in RECORDED.items()}
    levels = {snapshot.get(f"{drm_folder(gpu)}/{_LEVEL}", "").strip() for gpu in gpus}
    settings["performance_level"] = ", ".join(sorted(levels - {""}))
    clocks = "\n".join(snapshot.get(f"{drm_folder(gpu)}/{_CLOCKS}", "") for gpu in gpus)
    if steps := re.findall(r"\b(\d{1,5})Mhz", clocks, re.IGNORECASE):
        settings["top_clock_mhz"] = max(steps, key=int)
    return {name: value for name, value in settings.items() if value}


def system_concerns(
    snapshot: Snapshot, environ: Mapping[str, str], gpus: Sequence[Gpu]
) -> list[Concern]:
    caps = {path.partition("/hwmon/")[0]: path for path in snapshot if path.endswith("power1_cap")}

    def check(gpu: Gpu) -> Iterator[Concern]:
        level = snapshot.get(f"{drm_folder(gpu)}/{_LEVEL}", "").strip()
        if level in _SLOW_LEVELS:
            problem = f"the performance level is {level}, which can hold the clocks down"
            yield Concern(problem, "sudo rocm-smi --setperflevel auto")
        if path := caps.get(drm_folder(gpu)):
            cap, default = number(snapshot[path]), number(snapshot.get(f"{path}_default"))
            if cap and default and cap < default:
                problem = f"power is capped at {cap / 1e6:.0f} W of {default / 1e6:.0f} W"
                yield Concern(problem, "sudo rocm-smi --resetpoweroverdrive")
        spec = identify(gpu.name or "")
        if (
            isinstance(spec, GpuSpec)
            and 0 < (gpu.firmware or 0) < spec.scratch_firmware
            and environ.get("HSA_NO_SCRATCH_RECLAIM") != "1"
        ):
            yield Concern(
                f"firmware {gpu.firmware} is older than {spec.scratch_firmware}, "
                "so scratch reclaim slows RCCL or stops it from starting",
                "export HSA_NO_SCRATCH_RECLAIM=1",
            )

    variables = [
        Concern(f"{name}={environ[name]} {effect}", f"unset {name}")
        for name, effect in _SLOW_VARIABLES.items()
        if environ.get(name, "") not in ("", "0")
    ]
    return [*_host_concerns(snapshot), *concerns_by_gpu(gpus, check), *variables]


def acs_concerns(lspci: str) -> list[Concern]:
    """From root's `lspci -vv`; other users' output leaves these lines out."""
    bridges = len(re.findall(r"ACSCtl:\s{0,8}SrcValid\+", lspci))
    problem = f"PCIe ACS is on at {bridges} bridges, which slows RDMA between nodes"
    return [Concern(problem, "disable ACS in the BIOS; xGMI is not affected")] if bridges else []


def _host_concerns(snapshot: Snapshot) -> Iterator[Concern]:
    if number(snapshot.get(NUMA_BALANCING)):
        yield Concern(
            "automatic NUMA balancing is on, which stalls collectives at random",
            "sudo sysctl kernel.numa_balancing=0",
        )
    options = set(snapshot.get(CMDLINE, "").split())
    if options and not options & {"iommu=pt", "iommu=off", "amd_iommu=off"}:
        yield Concern(
            "iommu=pt is not on the kernel command line, which can hang RCCL on bare metal",
            "add iommu=pt to GRUB_CMDLINE_LINUX, update GRUB and reboot",
        )
    if number(snapshot.get(DEEP_IDLE_OFF)) == 0:
        yield Concern(
            "the CPUs may enter deep idle, which adds to launch latency",
            "sudo cpupower idle-set -d 2",
        )
    if snapshot.get(GOVERNOR, "").strip() in ("powersave", "ondemand", "conservative"):
        yield Concern(
            f"the CPU governor is {snapshot[GOVERNOR].strip()}, which adds to launch latency",
            "sudo cpupower frequency-set -g performance",
        )
    # The last mount on a path is the one in force.
    shm = [line for line in snapshot.get(MOUNTS, "").splitlines() if " /dev/shm " in line]
    size = re.search(r"\bsize=(\d{1,20})k", shm[-1]) if shm else None
    if size and 0 < int(size[1]) * KIB < GIB:
        yield Concern(
            f"/dev/shm holds only {format_size(int(size[1]) * KIB)}, too little for RCCL",
            "start the container with --ipc=host or --shm-size=16g",
        )
