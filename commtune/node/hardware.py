"""Whether the GPUs and their links are what the spec table says they should be."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from commtune.config.gpus import GpuSpec, identify
from commtune.node.kfd import PARTITION_MODES
from commtune.node.machine import Concern, Gpu, Machine, name_gpus
from commtune.units import GIB

_REPAIR = "look for amdgpu errors in `sudo dmesg`, power-cycle the node, then ask the vendor"
_LEAST_MEMORY = 0.97  # of the spec; firmware and virtual functions keep a little back
_LISTED_PAIRS = 6


def judge_hardware(machine: Machine) -> Machine:
    """`machine` with its partition modes filled in, and a warning for each departure from spec."""
    machine = replace(machine, gpus=tuple(map(_with_partition, machine.gpus)))
    concerns = [*concerns_by_gpu(machine.gpus, _gpu_concerns), *_mixture(machine), *_mesh(machine)]
    return replace(machine, warnings=(*concerns, *machine.warnings))


def concerns_by_gpu(
    gpus: Sequence[Gpu], check: Callable[[Gpu], Iterator[Concern]]
) -> list[Concern]:
    """Run `check` on each GPU, and say each thing once with the GPUs that it applies to."""
    found = defaultdict(list)
    for index, gpu in enumerate(gpus):
        for concern in check(gpu):
            found[concern].append(index)
    return [
        replace(concern, problem=f"{name_gpus(indices)}: {concern.problem}")
        for concern, indices in found.items()
    ]


def _with_partition(gpu: Gpu) -> Gpu:
    """Where nothing states the mode, a whole fraction of the GPU's CUs gives it away."""
    entry = identify(gpu.name or "")
    if gpu.partition or not (entry and entry.cus and gpu.cus) or entry.cus % gpu.cus:
        return gpu
    four_dies_in_four = not isinstance(entry, GpuSpec) and entry.cus == 4 * gpu.cus
    mode = "CPX" if four_dies_in_four else PARTITION_MODES.get(entry.cus // gpu.cus)
    return replace(gpu, partition=mode)


def _gpu_concerns(gpu: Gpu) -> Iterator[Concern]:
    spec = identify(gpu.name or "")
    if gpu.partition not in (None, "SPX"):
        yield Concern(
            f"partitioned ({gpu.partition}), so each device is only part of a GPU",
            "sudo amd-smi set --gpu all --compute-partition SPX",
            fault=True,
        )
    elif isinstance(spec, GpuSpec):
        if gpu.cus and gpu.cus != spec.cus:
            yield Concern(f"{gpu.cus} CUs, where an {spec.name} has {spec.cus}", _REPAIR, True)
        if gpu.memory and gpu.memory < _LEAST_MEMORY * spec.memory_gib * GIB:
            problem = f"{gpu.memory / GIB:.0f} GiB, where an {spec.name} has {spec.memory_gib}"
            yield Concern(problem, _REPAIR, fault=True)
    if gpu.memory_partition not in (None, "NPS1"):
        yield Concern(
            f"memory is partitioned ({gpu.memory_partition})",
            "sudo amd-smi set --gpu all --memory-partition NPS1, then reload the driver",
            fault=True,
        )


def _mixture(machine: Machine) -> Iterator[Concern]:
    names = Counter(gpu.name for gpu in machine.gpus if gpu.name)
    if len(names) > 1:
        listed = ", ".join(f"{count} x {name}" for name, count in names.items())
        yield Concern(f"the GPUs differ: {listed}", "choose one kind with ROCR_VISIBLE_DEVICES")
    elif names and not machine.spec:
        yield Concern(
            f"{next(iter(names))} is not an MI300X, MI325X, MI350X or MI355X",
            "none needed to measure it, but it is not judged against a spec",
        )


def _mesh(machine: Machine) -> Iterator[Concern]:
    if machine.full_mesh is not False:
        return
    expected = machine.spec is not None
    if not machine.xgmi:
        yield Concern(
            "PCIe only: no GPUs are joined by xGMI",
            "in a virtual machine, pass the whole xGMI hive through; otherwise use an xGMI node",
            fault=expected,
        )
        return
    pairs = [f"{link.a}-{link.b}" for link in machine.links if link.kind != "xgmi"]
    listed = ", ".join(pairs[:_LISTED_PAIRS]) + ", ..." * (len(pairs) > _LISTED_PAIRS)
    yield Concern(
        f"not a full xGMI mesh: {len(pairs)} of {len(machine.links)} pairs use PCIe ({listed})",
        _REPAIR if expected else "keep each job within one xGMI hive",
        fault=expected,
    )
