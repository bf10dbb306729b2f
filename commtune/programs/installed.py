"""Which version of a serving engine the image has."""

import json
import re

from commtune.node.launch import SCRATCH, Command, Output
from commtune.programs.probe import sources

SCRIPT = "installed.py"


def command(python: str, engine: str) -> Command:
    return Command((python, f"{SCRATCH}/{SCRIPT}", engine), files=sources(SCRIPT), deadline_s=60)


def read(output: Output) -> dict[str, str] | None:
    """Versions of the engine and of `aiter`, empty if unknown. None if Python did not run."""
    found = re.search(r"^installed:(.*)", output.text, re.MULTILINE)
    return json.loads(found[1]) if found else None
