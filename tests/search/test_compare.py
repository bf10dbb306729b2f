import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commtune.search.compare import Claim, check_harmless, combine, confirm, judge

POINTS = range(8)
CLAIM = Claim("tuned", "default", (0, 1), tuple(range(2, 8)))
seeds = st.integers(0, 10_000)


class Node:
    """`factors` are the tuned arm's true times over the default's."""

    def __init__(self, factors=None, seed=0, noise=0.005, drift=0.0, outliers=0.0, fails=()):
        self.factors, self.noise, self.drift = factors or {}, noise, drift
        self.outliers, self.fails = outliers, fails
        self.random, self.order = random.Random(seed), []

    def __call__(self, arm, index):
        self.order.append(arm)
        if (arm, index) in self.fails:
            return None
        return {
            point: (self.factors.get(point, 1) if arm == "tuned" else 1)
            * self.random.lognormvariate(self.drift * len(self.order), self.noise)
            * (2.7 if self.random.random() < self.outliers else 1)
            for point in POINTS
        }


def result_of(node, claim=CLAIM, seed=0):
    return confirm(node, [claim], seed)[claim]


def test_a_clear_gain_takes_eight_launches_and_lies_in_its_interval():
    result = result_of(Node({0: 0.7}))
    low, high = result.effects[0].interval
    assert (result.better, result.worse, result.launches) == ((0,), (), 8)
    assert low < 0.3 < high < low + 0.03


@given(seeds)
def test_launches_come_in_mirrored_blocks(seed):
    node = Node({0: 0.7})
    result_of(node, seed=seed)
    for at in range(0, len(node.order), 4):
        block = node.order[at : at + 4]
        assert block == block[::-1] and block.count("tuned") == 2


def test_the_seed_decides_the_order():
    nodes = [Node() for _ in range(8)]
    for seed, node in enumerate(nodes):
        result_of(node, seed=seed)
    assert {node.order[0] for node in nodes} == {"default", "tuned"}


@pytest.mark.parametrize("claim", [CLAIM, Claim("tuned", "default", tuple(POINTS))])
def test_drift_and_outliers_seldom_make_a_win(claim):
    nodes = (Node(seed=seed, noise=0.02, drift=0.006, outliers=0.02) for seed in range(100))
    assert sum(bool(result_of(node, claim, seed).better) for seed, node in enumerate(nodes)) <= 1


def test_a_sure_gain_below_the_least_is_no_win():
    assert result_of(Node({0: 0.99}, noise=0.0001)).better == ()


def test_noise_buys_more_launches():
    results = [result_of(Node({0: 0.92}, seed, noise=0.02), seed=seed) for seed in range(20)]
    assert max(result.launches for result in results) > 8
    assert sum(result.better == (0,) for result in results) >= 18


def test_one_outlier_neither_hides_a_gain_nor_makes_one():
    samples = [(arm, Node({0: 0.9}, n)(arm, 0)) for n, arm in enumerate(["tuned", "default"] * 4)]
    samples[2][1][0] *= 2.7
    samples[3][1][1] *= 2.7
    result = judge(samples, CLAIM)
    assert result.better == (0,) and abs(result.effects[1].gain) < 0.01


def test_slowing_the_controls_is_no_gain_elsewhere():
    result = result_of(Node(dict.fromkeys(CLAIM.untouched, 1.1)))
    assert result.better == () and result.worse == CLAIM.untouched


def test_one_failure_fails_the_tuned_arm_but_the_default_is_retried():
    node = Node({0: 0.7}, fails=[("tuned", 1)])
    assert result_of(node).failed and node.order.count("tuned") == 2
    assert result_of(Node({0: 0.7}, fails=[("default", 0), ("default", 2)])).better == (0,)
    assert result_of(Node({0: 0.7}, fails=[("default", n) for n in range(3)])).failed


def test_claims_share_the_launches_of_their_base():
    node = Node({0: 0.7})
    idle = Claim("other", "default", (0,))
    results = confirm(node, [CLAIM, idle], 0)
    assert results[CLAIM].better == (0,) and results[idle].better == ()
    assert node.order.count("default") == 4


def test_a_quiet_check_takes_one_pair_and_a_slowdown_is_pursued():
    assert check_harmless(Node(), "tuned", "default", 0).launches == 2
    assert check_harmless(Node({5: 1.1}), "tuned", "default", 0).worse == (5,)


def test_times_that_never_vary_are_judged():
    assert result_of(Node({0: 0.9}, noise=0)).better == (0,)


@given(seeds, st.floats(1e-3, 1e6))
def test_the_unit_of_time_changes_no_verdict(seed, unit):
    node = Node({0: 0.95, 3: 1.04}, seed, noise=0.02)
    samples = [(arm, node(arm, 0)) for arm in itertools.chain(*[("tuned", "default")] * 4)]
    scaled = [(arm, {p: t * unit for p, t in times.items()}) for arm, times in samples]
    first, second = judge(samples, CLAIM), judge(scaled, CLAIM)
    assert (first.better, first.worse) == (second.better, second.worse)


def test_combine_is_a_weighted_geometric_mean():
    assert math.isclose(combine({"a": 2, "b": 8}), 4)
    assert math.isclose(combine({"a": 1, "b": 16, "c": 99}, {"a": 3, "b": 1}), 2)
