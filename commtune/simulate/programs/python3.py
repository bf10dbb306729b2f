"""The serving image's Python. A script that has no stand-in runs for real."""

import importlib.util
import os
import sys
from pathlib import Path

from commtune.simulate.machine import SimulatedNode


def main(arguments: list[str], node: SimulatedNode) -> int:
    script = Path(arguments[0] if arguments else "")
    module = f"{__package__}.{script.stem}"
    named = script.suffix == ".py" and script.stem.isidentifier()
    if not (named and importlib.util.find_spec(module)):
        os.execv(sys.executable, [sys.executable, *arguments])
    return int(importlib.import_module(module).main(arguments[1:], node))
