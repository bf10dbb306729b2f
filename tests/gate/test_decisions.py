import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commtune.errors import RunError
from commtune.gate.accuracy import Score, judge_accuracy, pair
from commtune.gate.speed import TUNED, compare_speed, judge_speed

METRICS = {"TPOT": 20.0, "TTFT": 300.0, "throughput": 1000.0}


def gate(seed=0, noise=0.003, drift=0.0, **factors):
    """Each of `factors` multiplies a metric of the bundle's arm."""
    rng, order = random.Random(seed), []

    def start(arm, index):
        order.append(arm)
        slower = math.exp(drift * len(order))
        return {
            ("8:64:16", metric): value
            * rng.lognormvariate(0, noise)
            * (1 / slower if metric == "throughput" else slower)
            * (factors.get(metric, 1) if arm == TUNED else 1)
            for metric, value in METRICS.items()
        }

    speed = compare_speed(start, [("8:64:16", metric) for metric in METRICS], seed, 0.02, 6)
    return *judge_speed(speed, 0.02), len(order)


@pytest.mark.parametrize(
    ("planted", "verdict", "reason", "starts"),
    [
        ({"TPOT": 0.95, "throughput": 1.05}, "pass", "and nothing is worse", 6),
        ({"throughput": 1.1}, "pass", "throughput at 8:64:16 changed by +", 6),
        ({"throughput": 0.9}, "fail", "throughput at 8:64:16 changed by -", 6),
        ({"TPOT": 0.9, "TTFT": 1.2}, "fail", "TTFT at 8:64:16 changed by +", 6),
        ({"TPOT": 0.992}, "fail", "no gain of 2%", 6),
        ({"drift": -0.02}, "fail", "no gain of 2%", 6),
        ({"TPOT": 0.97, "noise": 0.08, "seed": 1}, "inconclusive", "", 12),
    ],
)
def test_speed(planted, verdict, reason, starts):
    found = gate(**planted)
    assert (found[0], reason in found[1], found[2]) == (verdict, True, starts), found


def test_noise_and_drift_alone_seldom_pass():
    assert sum(gate(seed, noise=0.03, drift=-0.005)[0] == "pass" for seed in range(200)) <= 2


def answers(wrong, questions=1319):
    return {str(question): question not in wrong for question in range(questions)}


@pytest.mark.parametrize(
    ("wrong_before", "wrong_after", "questions", "verdict"),
    [
        (range(60), range(60), 1319, "pass"),
        (range(60), range(18, 80), 1319, "pass"),
        (range(60), range(10, 85), 1319, "inconclusive"),
        (range(60), range(10, 110), 1319, "fail"),
        (range(2), range(2), 40, "inconclusive"),
        (range(1319), range(1319), 1319, "inconclusive"),
    ],
    ids=["same", "churn", "near the margin", "loss", "few questions", "nothing to lose"],
)
def test_accuracy(wrong_before, wrong_after, questions, verdict):
    arms = ({"strict": answers(wrong, questions)} for wrong in (wrong_before, wrong_after))
    assert judge_accuracy(pair(*arms), 0.02, "gsm8k")[0] == verdict


def test_the_worst_filter_with_something_to_lose_decides():
    unusable, held, lost = (
        Score("a", 900, 3, 3, 0),
        Score("b", 900, 800, 2, 2),
        Score("c", 900, 800, 90, 0),
    )
    assert judge_accuracy([unusable, held], 0.02, "gsm8k")[0] == "pass"
    assert judge_accuracy([unusable, held, lost], 0.02, "gsm8k")[0] == "fail"


def test_other_questions_are_not_paired():
    with pytest.raises(RunError, match="other questions"):
        pair({"strict": answers((), 3)}, {"strict": answers((), 4)})


@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 2000))
def test_one_more_lost_answer_never_helps(lost, won, same):
    order = ["fail", "inconclusive", "pass"]
    before, after = (Score("", lost + won + same, lost + same, n, won) for n in (lost, lost + 1))
    assert before.interval[0] <= before.change <= before.interval[1]
    assert order.index(after.verdict(0.02)) <= order.index(before.verdict(0.02))


def test_a_large_loss_that_is_not_proven_is_not_labelled_the_same():
    point, times = ("8:64:16", "TTFT"), iter([100, 180, 150, 130, 160, 110])

    def start(arm, index):
        return {point: next(times) * (1.6 if arm == TUNED else 1)}

    assert compare_speed(start, [point], 0, 0.02, 3).label(point) == "may be worse"
