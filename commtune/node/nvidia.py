"""An NVIDIA node, from nvidia-smi. NCCL runs there are how the real path is exercised."""

import csv
from collections.abc import Mapping

from commtune.node.discover import in_use
from commtune.node.kfd import number
from commtune.node.machine import Gpu, Machine
from commtune.node.visible import apply_filters, filters_in_force
from commtune.units import MIB

_FORMAT = "--format=csv,noheader,nounits"
NVIDIA_QUERY = (
    "nvidia-smi",
    "--query-gpu=uuid,name,compute_cap,memory.total,pci.bus_id,driver_version",
    _FORMAT,
)
NVIDIA_BUSY_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.used,utilization.gpu", _FORMAT)


def describe_nvidia(text: str, environ: Mapping[str, str]) -> Machine:
    """From the output of NVIDIA_QUERY. An error message gives a machine without GPUs."""
    rows = _rows(text, 6)
    found = [
        Gpu(
            name=name.removeprefix("NVIDIA "),
            gfx=f"sm_{capability.replace('.', '')}",
            memory=(number(mebibytes) or 0) * MIB or None,
            bdf=bus[-12:].lower(),
            uuid=uuid,
        )
        for uuid, name, capability, mebibytes, bus, _ in rows
    ]
    if not found:
        return Machine()
    filters = filters_in_force(environ, "nvidia")
    gpus, concerns = apply_filters(found, filters)
    return Machine(
        gpus=tuple(gpus),
        vendor="nvidia",
        xgmi=False,
        filters=filters,
        settings={"nvidia_driver": rows[0][-1]},
        warnings=tuple(concerns),
    )


def busy_nvidia(text: str, machine: Machine) -> list[str]:
    """As `busy_gpus`, from the output of NVIDIA_BUSY_QUERY."""
    position = {gpu.uuid: index for index, gpu in enumerate(machine.gpus)}
    return [
        reason
        for uuid, mebibytes, load in _rows(text, 3)
        if uuid in position
        for reason in in_use(position[uuid], (number(mebibytes) or 0) * MIB, number(load))
    ]


def _rows(text: str, width: int) -> list[list[str]]:
    lines = [line for line in text.splitlines() if line.startswith("GPU-")]
    return [row for row in csv.reader(lines, skipinitialspace=True) if len(row) == width]
