"""Stands in for MoRI's benchmarks. The layout of its output is theirs; its figures are invented."""

import json
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from commtune.simulate.machine import SimulatedNode

# The latency floor in us, and the GB/s that many queue pairs would reach.
KERNELS = {"v0": (150, 40), "v1": (90, 60), "v1_ll": (45, 58), "async_ll": (40, 25)}
CAP_US = 0.003  # for each token of the cap
BANDWIDTHS = [f"{link} Bandwidth (GB/s)" for link in ("RDMA", "XGMI", "LL")]
TRANSFER_COLUMNS = ["MsgSize (B)", "BatchSize", "TotalSize (MB)", "Max BW (GB/s)", "Avg BW (GB/s)"]
BATCH = 256


def main(arguments: list[str], node: SimulatedNode) -> int:
    spec = json.loads(Path(arguments[0]).read_text())
    options = dict(pairwise(spec["arguments"]))
    node.begin(" ".join(spec["arguments"]))
    print("MoRI version: 1.2.2")
    if node.faults("wrong"):
        check = "run_test_once" if "tokens" in spec else "_validate_rdma"
        print(f'  File "{spec["script"]}", line 1, in {check}\n    assert False\nAssertionError')
        return 1
    (_dispatch if "tokens" in spec else _transfer)(spec, options, node)
    return 0


def _share(queue_pairs: int) -> float:
    return queue_pairs / (queue_pairs + 0.5)


def _dispatch(spec: dict[str, Any], options: dict[str, str], node: SimulatedNode) -> None:
    pairs = min(int(options["--num-qp"]), int(os.environ.get("MORI_NUM_QP_PER_PE", 4)))
    floor, gbs = KERNELS[options["--kernel-type"]]
    for tokens in spec["tokens"]:
        if tokens <= spec["checked_tokens"]:
            print(f"Node {spec['node']} Dispatch Pass\nNode {spec['node']} Combine Pass")
        print(f"rank {spec['node'] * spec['gpus']} recv {tokens * 6} tokens {tokens} rdma tokens")
        for phase in () if spec["node"] else ("Dispatch", "Combine"):
            sent = tokens * spec["nodes"] * int(options["--hidden-dim"]) * 2
            fixed = floor + CAP_US * int(options["--max-tokens"])
            mean = node.noisy(fixed + sent / (1e3 * gbs * _share(pairs)))
            rows = [
                [name, *(round(n * sent / time / 1e3, 2) for n in (1, 3, 4)), round(time, 2)]
                for name, time in (("Best", 0.9 * mean), ("Worst", 1.3 * mean), ("Average", mean))
            ]
            _table(
                f"{phase} Performance (bfloat16)", ["Metrics", *BANDWIDTHS, "Latency (us)"], rows
            )


def _transfer(spec: dict[str, Any], options: dict[str, str], node: SimulatedNode) -> None:
    pairs = int(os.environ.get("MORI_IO_QP_PER_TRANSFER", options["--num-qp-per-transfer"]))
    size, rows = int(options["--sweep-start-size"]), []
    while size <= int(options["--sweep-max-size"]):
        megabytes = size * BATCH / 1e6
        mean = node.noisy(30 + 1e3 * megabytes / (48 * _share(pairs)))
        figures = (megabytes, 1.1e3 * megabytes / mean, 1e3 * megabytes / mean, mean / 1.1, mean)
        rows.append([size, BATCH, *(f"{figure:.2f}" for figure in figures)])
        size *= 2
    if spec["node"] == 0:
        columns = [*TRANSFER_COLUMNS, "Min Lat (us)", "Avg Lat (us)"]
        _table("RDMA Benchmark: Initiator Rank 0", columns, rows)


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    def line(cells: Sequence[object]) -> str:
        padded = (f" {cell!s:^{len(name)}} " for cell, name in zip(cells, columns, strict=True))
        return f"|{'|'.join(padded)}|"

    rule = f"+{'+'.join('-' * (len(name) + 2) for name in columns)}+"
    top = [f"+{'-' * (len(rule) - 2)}+", f"|{title:^{len(rule) - 2}}|"]
    print(*top, rule, line(columns), rule, *map(line, rows), rule, sep="\n")
