"""Stands in for the probe that says which RCCL torch and rccl-tests load."""

import json

from commtune.simulate.machine import SimulatedNode
from commtune.simulate.rccl import LIBRARY, TORCH_LIBRARY


def main(arguments: list[str], node: SimulatedNode) -> int:
    library = {"same": LIBRARY, "other": TORCH_LIBRARY}.get(node.settings["torch_rccl"])
    found: dict[str, object] = {"torch_library": library}
    if arguments:
        found |= {"mpi": node.settings["mpi"], "same_library": library and library == LIBRARY}
    print("toolchain:" + json.dumps(found))
    return 0
