"""commtune beside its peers, on the same landscapes and noise: python -m benchmarks.peers DATA

DATA holds landscapes/*.csv, with mi355x_all_reduce_8.csv among them. No GPU is used: every figure
is replayed or simulated. docs/benchmarks.md has the method.
"""

import argparse
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.landscapes import KINDS, Landscape, generated, recorded
from benchmarks.large_search import large_search
from benchmarks.memory_bench import HARSH, MemoryBench
from benchmarks.no_tuner import launches_to_close
from benchmarks.planted import false_wins, gain_found
from benchmarks.scores import Score, mean_score, score
from benchmarks.tuners import ORDERS, TUNERS, case_of, commtune

MAIN = "mi355x_all_reduce_8"
OURS, CLOSEST = "commtune", "rccl-sweep, cheap"
# The gain, the noise that it lies under, and the `margin` setting, which is 2 by default.
PLANTED = ((0.05, 0.01, 2), (0.10, 0.023, 2), (0.05, 0.01, 0))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def from_earlier(landscape: Landscape, seed: int) -> Score:
    """After a full run, everything slows by 3% and each family moves by another 1% or so."""
    case = case_of(landscape)
    start = {case: commtune(MemoryBench(landscape, seed), seed).outcome.arm.picks}

    def change(size: int, asked) -> float:
        return 1.03 * random.Random(f"{seed}/{asked and asked.family}").lognormvariate(0, 0.01)

    bench = MemoryBench(landscape.scaled(change), seed + 1000)
    return score(bench, commtune(bench, seed + 1000, start=start).outcome.arm)


def targets(
    main: Landscape, scores: Mapping[str, Score], seeds: int, runs: int
) -> Iterable[Sequence[str]]:
    ours, peers = scores[OURS], {name: s for name, s in scores.items() if name != OURS}

    def least(field: str, form: str) -> str:
        name = min(peers, key=lambda name: getattr(peers[name], field))
        return f"{getattr(peers[name], field):{form}} ({name})"

    closest = f"{scores[CLOSEST].launches:.1f} ({CLOSEST}); {least('launches', '.1f')}"
    yield "Launches", closest, f"{ours.launches:.1f}", "17 or fewer"
    stops = f"{ours.to_close:.1f}; it stops after {ours.searching:.1f}"
    yield "Search launches to 1% regret", least("to_close", ".1f"), stops, "8 or fewer"
    yield "Regret", least("regret", ".2%"), f"{ours.regret:.2%}", "at most 0.5 points above"

    uniform = {name: launches_to_close(name, [main] * seeds)[0] for name in (OURS, *ORDERS)}
    best = min(ORDERS, key=uniform.__getitem__)
    yield (
        "Launches with no tuner file",
        f"{uniform[best]:.1f} ({best})",
        f"{uniform[OURS]:.1f}",
        "half",
    )

    wins = [f"{false_wins(TUNERS[name], runs)[0]} of {runs}" for name in (CLOSEST, OURS)]
    yield "Runs with a false win", *wins, "at most 1 in 100"
    slower = [f"{each.slower * seeds:.0f}" for each in (scores[CLOSEST], ours)]
    yield "Sizes made over 2% slower, in all runs", *slower, "0"
    unseen = range(2000, 2000 + runs // 2)  # the search was developed on lower seeds
    for gain, spread, margin in PLANTED:
        found = [
            f"{fmean(gain_found(tuner, seed, gain, spread, margin) for seed in unseen):.1%}"
            for tuner in (TUNERS[CLOSEST], TUNERS[OURS])
        ]
        under = f"{spread:.1%} noise{'' if margin else ', with `margin=0`'}"
        yield f"A lone {gain:.0%} gain is found, under {under}", *found, "95%"

    alone, gain = large_search(seeds)
    for label, shape, target in (("two GPU groups", (1, 2), 1.8), ("8 like nodes", (8, 1), 4)):
        wall, its_gain = large_search(seeds, *shape)
        faster = f"{wall:.0f} s, {alone / wall:.2f}x faster; saves {its_gain:.1%}"
        yield (
            f"A large TP4 search on {label}",
            f"{alone:.0f} s; saves {gain:.1%}",
            faster,
            f"{target}x",
        )

    again = [from_earlier(main, seed) for seed in range(seeds)]
    cost = f"{fmean(s.launches for s in again):.1f}; regret {fmean(s.regret for s in again):.2%}"
    yield "Launches with `--from`", "a full sweep", cost, "11 or fewer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--runs", type=int, default=1000, help="for false wins; half for gains")
    given = parser.parse_args()
    seeds = given.seeds
    paths = [*given.data.glob("landscapes/*.csv"), *Path(__file__).parent.glob("recordings/*.csv")]
    recordings = {path.stem: recorded(path) for path in sorted(paths)}
    if MAIN not in recordings:
        parser.error(f"{given.data} has no landscapes/{MAIN}.csv")
    scores = {name: mean_score(tuner, [recordings[MAIN]] * seeds) for name, tuner in TUNERS.items()}
    table(
        f"Against the targets, on {MAIN} unless planted or generated",
        ("Measure", "Peer", OURS, "Target"),
        targets(recordings[MAIN], scores, seeds, given.runs),
    )
    table(
        f"Every tuner on {MAIN}",
        ("Tuner", "Launches", "Searching", "To 1% regret", "Node seconds", "Regret"),
        (
            (
                name,
                *(f"{n:.1f}" for n in (s.launches, s.searching, s.to_close)),
                f"{s.node_seconds:.0f}",
                f"{s.regret:.2%}",
            )
            for name, s in scores.items()
        ),
    )
    sets = {name: ([landscape] * seeds, None) for name, landscape in recordings.items()}
    for kind in KINDS:
        noise = replace(HARSH, heavy_tails=True)
        sets[f"generated: {kind}"] = [generated(kind, 1000 + seed) for seed in range(seeds)], noise

    def row(name: str) -> list[str]:
        both = [mean_score(TUNERS[tuner], *sets[name]) for tuner in (OURS, CLOSEST)]
        uniform = [launches_to_close(tuner, sets[name][0])[0] for tuner in (OURS, "TPE, adapted")]
        cells = (f"{s.launches:.1f}; {s.regret:.2%}; {s.slower * seeds:.0f}" for s in both)
        return [name, *cells, "{:.1f} against {:.1f}".format(*uniform)]

    table(
        "Every landscape: launches; regret; sizes made slower in all runs",
        ("Landscape", OURS, CLOSEST, "No tuner file, against adapted TPE"),
        map(row, sets),
    )


if __name__ == "__main__":
    main()
