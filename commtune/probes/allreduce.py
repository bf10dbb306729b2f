"""Time and check a serving engine's all-reduce, with and without the RMSNorm that follows it.

Spec:
  engine, dtype, hidden, seed
  custom       false for --disable-custom-all-reduce
  fusion       whether any point has the operation `fused`
  points       [{tokens, graph, operations}]; operations are `plain`, `pair` and `fused`
  kernels      [[backend, cast]] to steer the dispatcher to in turn; null to leave it as configured
  inputs       names in numerics.GENERATED, `normal` among them; activations: a file, or null
  error_tokens the points at which every input is tried
  overlap_layers  above 0, the last point is also timed as a step of two-batch overlap
"""

from __future__ import annotations

import gc
import math
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numerics
import overlap
import ranks
import torch
from dispatchers import DISPATCHERS, EPSILON, Dispatcher, Kernel
from ranks import Call, Rank

CALLS = 16
REPLAYS = 4
ROUNDS = 5
EAGER_BYTES = 256 << 20  # moved per round, within 3 to CALLS calls
TURNS = 4
LATE_S = 0.002


@dataclass
class Case:
    """One operation at one size, with the dispatcher steered one way."""

    operation: str
    steering: Kernel | None
    call: Call
    ran: Kernel


class Bench:
    def __init__(self, rank: Rank, engine: Dispatcher, samples: dict[str, Any]) -> None:
        self.rank, self.engine, self.samples = rank, engine, samples
        spec, like = rank.spec, samples["normal"].mine
        shape = (max(point["tokens"] for point in spec["points"]), spec["hidden"])
        # Peers map whatever a graph reads or writes, so nothing that a graph used is ever freed.
        # vLLM's capture context also keeps these out of expandable segments, which do not map.
        with engine.capturing():
            self.x, self.residual, self.total, self.normed = (
                like.new_zeros(shape) for _ in range(4)
            )
        self.weight = like.new_ones(spec["hidden"])
        self.graphs: list[Call] = []
        self.pool = torch.cuda.graph_pool_handle() if rank.on_gpu else None
        self.random = random.Random(spec["seed"])

    def bind(self, operation: str, tokens: int) -> Call:
        x, residual, engine = self.x[:tokens], self.residual[:tokens], self.engine
        if operation == "plain":
            return lambda: (None, engine.all_reduce(x))
        with_norm = engine.fused if operation == "fused" else engine.pair
        return lambda: with_norm(x, residual, self.weight)

    def cases(self, point: dict[str, Any]) -> list[Case]:
        """One for each kernel that ran, as the engine does not always go where it is steered."""
        steerings: list[Kernel | None] = [None]
        if self.rank.spec["kernels"] is not None:
            offered = self.engine.backends()
            steerings = [Kernel(*k) for k in self.rank.spec["kernels"] if k[0] in offered]
        found: dict[tuple[str, Kernel], Case] = {}
        for steering in steerings:
            for operation in point["operations"]:
                fused = operation == "fused"
                # Some versions assert when the custom all-reduce refuses a fused call.
                if fused and steering and steering.backend == "rccl":
                    continue
                call = self.bind(operation, point["tokens"])
                self.announce(point, steering)
                with self.engine.steer(steering):
                    ran = self.engine.trace(call)
                if steering is None or ran.fused == fused:
                    found.setdefault((operation, ran), Case(operation, steering, call, ran))
        return list(found.values())

    def announce(self, point: dict[str, Any], steering: Kernel | None) -> None:
        size = self.x[: point["tokens"]].nbytes
        self.rank.step(steering.backend if steering else "the dispatcher", bytes=size)

    def prepare(self, point: dict[str, Any], case: Case, call: Call) -> Call:
        """`call` as this point runs in a server: a graph's replay, or itself."""
        if not point["graph"]:
            return call
        with self.engine.steer(case.steering):
            self.graphs.append(self.rank.capture(call, self.engine.capturing, self.pool))
        return self.graphs[-1]

    def time(self, point: dict[str, Any], cases: list[Case]) -> list[float]:
        """Rounds take the cases in shuffled order, so that drift favours none."""
        size = self.x[: point["tokens"]].nbytes
        calls, times = (
            (CALLS, REPLAYS) if point["graph"] else (1, min(CALLS, max(3, EAGER_BYTES // size)))
        )
        runs = [self.prepare(point, case, ranks.repeated(case.call, calls)) for case in cases]
        rounds: list[list[float]] = [[] for _ in cases]
        for _ in range(ROUNDS):
            for index in self.random.sample(range(len(cases)), len(cases)):
                self.announce(point, cases[index].steering)
                self.load(self.samples["normal"].mine, point["tokens"])
                with self.engine.steer(cases[index].steering):
                    rounds[index].append(self.rank.elapsed_us(runs[index], times) / calls)
        return [statistics.median(self.rank.slowest(values)) for values in rounds]

    def load(self, rows: torch.Tensor, tokens: int) -> None:
        self.x[:tokens].copy_(numerics.tiled(rows, tokens))

    def check(self, point: dict[str, Any], case: Case) -> dict[str, Any]:
        """Blocks that came out wrong and, at the chosen points, the error on each input."""
        tokens = point["tokens"]

        def keep_results() -> None:
            normed, total = case.call()
            self.total[:tokens].copy_(total)
            if normed is not None:
                self.normed[:tokens].copy_(normed)

        self.announce(point, case.steering)
        run = self.prepare(point, case, keep_results)
        with self.engine.steer(case.steering):
            found: dict[str, Any] = {"wrong": self.count_wrong(case, run, tokens)}
            if tokens in self.rank.spec["error_tokens"]:
                found |= self.errors(run, tokens)
        return found

    def count_wrong(self, case: Case, run: Call, tokens: int) -> int:
        """The sign flips each turn and one rank is late, so a rank that fails to wait shows."""
        sample, wrong = self.samples["normal"], 0
        for turn in range(TURNS):
            sign = -1 if turn % 2 else 1
            self.rank.barrier()
            if self.rank.index == turn % self.rank.world:
                time.sleep(LATE_S)
            self.load(sample.mine * sign, tokens)
            run()
            expected = numerics.tiled(sample.total * sign, tokens)
            wrong += numerics.wrong_blocks(self.total[:tokens], expected)
            if case.operation != "plain" and not self.rank.spec.get("gemma_norm"):
                normed = expected * (expected.square().mean(1, keepdim=True) + EPSILON).rsqrt()
                wrong += numerics.wrong_blocks(self.normed[:tokens], normed)
        return sum(self.rank.gather(wrong))

    def errors(self, run: Call, tokens: int) -> dict[str, Any]:
        errors, overflows = [], False
        for sample in self.samples.values():
            self.load(sample.mine, tokens)
            run()
            result, expected = self.total[:tokens], numerics.tiled(sample.total, tokens)
            errors.append(numerics.relative_error(result, expected))
            overflows |= numerics.overflowed(result, expected)
        worst = [error if math.isfinite(error) else None for error in self.rank.slowest(errors)]
        return {
            "errors": dict(zip(self.samples, worst, strict=True)),
            "overflows": any(self.rank.gather(overflows)),
        }

    def mix_sizes(self) -> None:
        """Quick-reduce has hung when the size changed between calls with no pause."""
        self.rank.step("mixed sizes")
        points = self.rank.spec["points"]
        calls = [self.bind(op, point["tokens"]) for point in points for op in point["operations"]]
        for _ in range(3):
            for call in self.random.sample(calls, len(calls)):
                call()
        self.rank.barrier()


def time_overlap(rank: Rank, engine: Dispatcher) -> None:
    spec = rank.spec
    rank.step("overlap")
    shape = (spec["points"][-1]["tokens"], spec["hidden"], spec["overlap_layers"])
    layers = overlap.Layers(rank, *shape, engine.all_reduce)
    if not all(rank.gather(layers.overlap_is_right())):
        raise RuntimeError("the overlapped step gave other values than a single stream")
    ranks.repeated(layers.overlapped, overlap.WARM_UP_STEPS)()
    rank.emit("overlap", time_us=rank.time_us(layers.overlapped, 5))


def work(rank: Rank) -> None:
    spec = rank.spec
    like = torch.empty(0, dtype=ranks.DTYPES[spec["dtype"]], device=rank.device)
    samples = numerics.samples(spec, rank.index, like)
    engine = DISPATCHERS[spec["engine"]](rank)
    backends = rank.gather(engine.backends())
    if any(others != backends[0] for others in backends):
        raise RuntimeError(f"the ranks came up with different backends: {backends}")
    rank.emit("engine", backends=backends[0])
    gc.freeze()  # each capture starts a collection, which is slow once an engine is imported
    bench = Bench(rank, engine, samples)
    for point in spec["points"]:
        cases = bench.cases(point)
        for case, time_us in zip(cases, bench.time(point, cases), strict=True):
            found = bench.check(point, case)
            ran = case.ran._asdict()
            rank.emit(
                "row",
                tokens=point["tokens"],
                operation=case.operation,
                time_us=time_us,
                **ran,
                **found,
            )
    if spec["kernels"] is None:
        bench.mix_sizes()
    if spec["overlap_layers"]:
        time_overlap(rank, engine)


if __name__ == "__main__":
    ranks.main(work)
