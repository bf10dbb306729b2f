"""Stands in for the floors probe. Its figures are invented, apart from the spec that they scale."""

import json
import random
from pathlib import Path

from commtune.simulate.machine import SimulatedNode

SHARE_OF_SPEC = 0.8
SPREAD = 0.01  # between sound GPUs
GRAPH_US, EAGER_US = 1.8, 5.5


def main(arguments: list[str], node: SimulatedNode) -> int:
    if node.settings["torch_rccl"] == "none":
        print("ModuleNotFoundError: No module named 'torch'")
        return 1
    path = Path(arguments[0])
    spec = json.loads(path.read_text())
    node.begin()
    gpus = node.gpus[: spec["ranks"]]
    slow = {fault["gpus"][0]: fault["speed"] for fault in node.faults("slow_gpu")}
    wrong = {fault["gpus"][0] for fault in node.faults("wrong") if fault["only"]}

    def read_gbs(gpu: int) -> float:
        own = random.Random(f"{node.name}/{gpu}").gauss(1, SPREAD) * slow.get(gpu, 1)
        return float(SHARE_OF_SPEC * node.spec["hbm_gbs"] * own / node.noisy(1))

    records = [
        {"kind": "software", "torch": "2.10.0"},
        {
            "kind": "launch",
            "graph_us": [node.noisy(GRAPH_US) for _ in gpus],
            "eager_us": [node.noisy(EAGER_US) for _ in gpus],
        },
        {
            "kind": "read",
            "bytes": spec["bytes"],
            "gbs": [read_gbs(gpu) for gpu in gpus],
            "right": [gpu not in wrong for gpu in gpus],
        },
        {"kind": "done"},
    ]
    path.with_name("records.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return 0
