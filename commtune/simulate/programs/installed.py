"""Stands in for the probe that lists the serving engines."""

import json

from commtune.simulate.engines import versions
from commtune.simulate.machine import SimulatedNode


def main(arguments: list[str], node: SimulatedNode) -> int:
    print("installed:" + json.dumps(versions(node, arguments[0])))
    return 0
