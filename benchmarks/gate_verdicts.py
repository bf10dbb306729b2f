"""The gate's speed verdicts on simulated starts: python benchmarks/gate_verdicts.py [RUNS]"""

import random
import sys
from collections import Counter

from commtune.gate.plan import Choices
from commtune.gate.speed import TUNED, compare_speed, judge_speed

DRIFT = 0.002  # slower with each start
# True factors on TPOT and on TTFT.
BUNDLES = {
    "No effect": (1.0, 1.0),
    "TPOT 3% better": (0.97, 1.0),
    "TPOT 5% better": (0.95, 1.0),
    "TPOT 5% better, TTFT 15% worse": (0.95, 1.15),
    "TPOT 5% worse": (1.05, 1.0),
}


def gate(tpot: float, ttft: float, seed: int) -> tuple[str, int]:
    rng, starts = random.Random(seed), []

    def start(arm: str, index: int) -> dict[tuple[str, str], float]:
        starts.append(arm)
        level = rng.lognormvariate(DRIFT * len(starts), 0.01)
        decode, prefill = (tpot, ttft) if arm == TUNED else (1, 1)
        return {
            ("", "TPOT"): level * decode,
            ("", "TTFT"): level * prefill * rng.lognormvariate(0, 0.04),
            ("", "throughput"): rng.lognormvariate(0, 0.003) / (level * decode),
        }

    points, usual = [("", metric) for metric in ("TPOT", "TTFT", "throughput")], Choices()
    speed = compare_speed(start, points, seed, usual.min_gain, usual.repeats)
    return judge_speed(speed, usual.min_gain)[0], len(starts)


def main(runs: int = 500) -> None:
    print("| Simulated bundle | Pass | Inconclusive | Fail | Timed starts |\n|---|---|---|---|---|")
    for name, factors in BUNDLES.items():
        verdicts, starts = zip(*(gate(*factors, seed) for seed in range(runs)), strict=True)
        shares = (Counter(verdicts)[verdict] / runs for verdict in ("pass", "inconclusive", "fail"))
        print(f"| {name} | {' | '.join(f'{s:.1%}' for s in shares)} | {sum(starts) / runs:.1f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
