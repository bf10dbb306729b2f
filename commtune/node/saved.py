"""A node from something saved on it: a sysfs tree, one KFD file, or a tool's output."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from commtune.errors import InputError
from commtune.files import parse_json, read_text
from commtune.node import kfd
from commtune.node.discover import SYSTEM_FILES, describe
from commtune.node.hardware import judge_hardware
from commtune.node.machine import Machine
from commtune.node.system import acs_concerns
from commtune.node.tools import MAX_GPUS, read_tool_json, read_tool_text
from commtune.units import MIB

MAX_BYTES = 8 * MIB
MAX_LINES = 200_000

# Where the numbered node folders are, from each folder that a copy may start at.
_NODES_FROM = (
    *(kfd.NODES.split("/", depth)[-1] for depth in range(1, kfd.NODES.count("/") + 1)),
    "sys/class/kfd/kfd/topology/nodes",
    "class/kfd/kfd/topology/nodes",
    ".",
)
_FORMS = "a copy of KFD's topology folder, or the output of rocminfo, amd-smi or rocm-smi"


def read_saved(path: Path) -> Machine:
    """This shell's visible-device variables say nothing of that node, so they are not applied."""
    try:
        is_tree = path.is_dir()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    machine = _from_tree(path) if is_tree else _from_text(read_text(path, MAX_BYTES), path)
    if not machine.gpus and machine.xgmi is None:
        raise InputError(f"{path}: no AMD GPU is described here; give {_FORMS}")
    return machine


def read_files(root: Path, patterns: Iterable[str], under: str = "") -> dict[str, str]:
    """A snapshot of the files that match below `root`, which stands for the folder `under`."""
    snapshot = {}
    for pattern in patterns:
        for file in root.glob(pattern.removeprefix(f"{under}/")):
            with suppress(InputError, OSError):  # a device cgroup refuses other jobs' GPUs
                if file.is_file():
                    snapshot[f"{under}/{file.relative_to(root)}"] = read_text(file)
    return snapshot


def _from_tree(root: Path) -> Machine:
    topology = [pattern for pattern in SYSTEM_FILES if pattern.startswith(kfd.NODES)]
    for relative in _NODES_FROM:
        nodes = len(list((root / relative).glob("[0-9]*/properties")))
        if nodes > MAX_GPUS:
            raise InputError(f"{root}: more than the limit of {MAX_GPUS} KFD nodes")
        if nodes:
            snapshot = read_files(root / relative, topology, kfd.NODES)
            rest = [pattern for pattern in SYSTEM_FILES if pattern not in topology]
            in_sys = [pattern for pattern in rest if pattern.startswith("/sys/")]
            snapshot |= read_files(root, rest) | read_files(root, in_sys, "/sys")
            return describe(snapshot, {})
    return Machine()


def _from_text(text: str, path: Path) -> Machine:
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: more than the limit of {MAX_LINES} lines")
    plain = re.sub(r"\x1b\[[\d;]{0,20}m", "", text).replace("\xa0", " ")
    plain = "\n".join("" if line.startswith("```") else line for line in plain.splitlines())
    values = kfd.properties(plain)
    if "simd_count" in values:
        # `cat nodes/*/properties` joins the files; each begins with the same key.
        parts = map(kfd.properties, re.split(r"(?m)^(?=[ \t]*cpu_cores_count )", plain))
        gpus = tuple(kfd.read_gpu(part) for part in parts if part.get("simd_count"))
        if len(gpus) > MAX_GPUS:
            raise InputError(f"{path}: more than the limit of {MAX_GPUS} GPUs")
        return judge_hardware(Machine(gpus))
    if "node_to" in values and "type" in values:
        # A GPU's link to its CPU is PCIe on any node, so only an xGMI link says anything.
        linked = re.search(rf"(?m)^[ \t]*type {kfd.XGMI_LINK}[ \t]*$", plain)
        return Machine(xgmi=True if linked else None)
    # The tools print warnings ahead of their JSON.
    opening = re.search(r'(?m)^[ \t]*(\{\s{0,200}"|\[\s{0,200}\{)', plain)
    document = parse_json(plain[opening.start() :], path) if opening else None
    try:
        machine = read_tool_json(document) if opening else read_tool_text(plain)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return judge_hardware(replace(machine, warnings=tuple(acs_concerns(plain))))
