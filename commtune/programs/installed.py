"""Which version of a serving engine the image has."""

import json
import re
from importlib.resources import files

from commtune.node.launch import SCRATCH, Command, Output

SCRIPT = "installed.py"


def command(python: str, engine: str) -> Command:
    source = (files("commtune.probes") / SCRIPT).read_text("utf-8")
    return Command((python, f"{SCRATCH}/{SCRIPT}", engine), files={SCRIPT: source}, deadline_s=60)


def read(output: Output) -> dict[str, str] | None:
    """Versions of the engine and of `aiter`, empty if unknown. None if Python did not run."""
    found = re.search(r"^installed:(.*)", output.text, re.MULTILINE)
    return json.loads(found[1]) if found else None
