"""What the stand-ins for torch probes share: a spec comes in, and records go out."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commtune.simulate.machine import SimulatedNode

Json = dict[str, Any]


def answer(
    arguments: list[str], node: SimulatedNode, measure: Callable[[SimulatedNode, Json], list[Json]]
) -> int:
    if node.settings["torch_rccl"] == "none":
        print("ModuleNotFoundError: No module named 'torch'")
        return 1
    path = Path(arguments[0])
    node.begin()
    measured = measure(node, json.loads(path.read_text()))
    records = [{"kind": "software", "torch": "2.10.0"}, *measured, {"kind": "done"}]
    path.with_name("records.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return 0
