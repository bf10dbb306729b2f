"""The node that this process runs on."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from commtune.node.discover import BUSY_FILES, SYSTEM_FILES, busy_gpus, describe
from commtune.node.machine import Concern, Machine
from commtune.node.nvidia import NVIDIA_BUSY_QUERY, NVIDIA_QUERY, busy_nvidia, describe_nvidia
from commtune.node.saved import read_files
from commtune.node.system import acs_concerns


def this_machine(root: Path = Path("/")) -> Machine:
    snapshot = read_files(root, SYSTEM_FILES + BUSY_FILES)
    machine = describe(snapshot, os.environ)
    concerns = []
    if machine == Machine():
        machine = describe_nvidia(_output(NVIDIA_QUERY), os.environ)
        busy = busy_nvidia(_output(NVIDIA_BUSY_QUERY), machine) if machine.gpus else []
    else:
        busy = busy_gpus(snapshot, machine)
        if not os.access(root / "dev/kfd", os.R_OK | os.W_OK):
            fix = "join the render and video groups; give a container /dev/kfd and /dev/dri"
            concerns.append(Concern("/dev/kfd cannot be opened, so no program sees a GPU", fix))
        concerns += acs_concerns(_output(("lspci", "-vv")))
    concerns += [Concern(reason, "stop that job before a sweep") for reason in busy]
    return replace(machine, warnings=(*machine.warnings, *concerns))


def _output(argv: Sequence[str]) -> str:
    """Empty if the tool is not installed, or does not answer."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout
