"""Stands in for the floors probe. Its figures are invented, apart from the spec that they scale."""

import random

from commtune.simulate.machine import SimulatedNode
from commtune.simulate.probe import Json, answer

SHARE_OF_SPEC = 0.8
SPREAD = 0.01  # between sound GPUs
GRAPH_US, EAGER_US = 1.8, 5.5


def main(arguments: list[str], node: SimulatedNode) -> int:
    return answer(arguments, node, _measure)


def _measure(node: SimulatedNode, spec: Json) -> list[Json]:
    gpus = node.gpus[: spec["ranks"]]
    slow = {fault["gpus"][0]: fault["speed"] for fault in node.faults("slow_gpu")}
    wrong = {fault["gpus"][0] for fault in node.faults("wrong") if fault["only"]}

    def read_gbs(gpu: int) -> float:
        own = random.Random(f"{node.name}/{gpu}").gauss(1, SPREAD) * slow.get(gpu, 1)
        return float(SHARE_OF_SPEC * node.spec["hbm_gbs"] * own / node.noisy(1))

    return [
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
    ]
