from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.landscapes import KINDS, generated, hiding_default
from commtune.search.candidates import Candidate, Substitutions
from commtune.search.compare import combine
from commtune.search.rules import RuleSearch
from commtune.search.uniform import UniformSearch


def searched(landscape, search=None, fails=lambda asked: None, width=1):
    """The finished search and its launches. `fails` gives the wrong sizes of a failed launch."""
    search = search or RuleSearch(landscape.sizes, landscape.candidates, seed=0)
    launches, batch = [], [{}]
    while batch:
        for asked in batch:
            if (wrong := fails(asked)) is not None:
                search.tell_failure(asked, wrong)
                continue
            ran = {size: landscape.ran(size, asked.get(size)) for size in landscape.sizes}
            search.tell(asked, ran, {s: landscape.time(s, asked.get(s)) for s in ran})
        launches += (batch := search.ask(width))
    return search, launches


@settings(max_examples=15)
@given(
    st.sampled_from(["smooth", "two peaks", "substituted"]), st.integers(0, 999), st.integers(1, 3)
)
def test_few_launches_come_close_to_the_best_and_propose_nothing_slower(kind, seed, width):
    landscape = generated(kind, seed)
    search, launches = searched(landscape, width=width)
    winners = search.winners()
    assert len(launches) <= 15 and landscape.regret(winners.get) < 0.02
    assert all(landscape.time(s, c) < landscape.time(s, None) for s, c in winners.items())


@pytest.mark.parametrize("kind", KINDS[:4])
def test_the_next_launch_follows_from_the_tells_alone(kind):
    landscape = generated(kind, 1)
    _, launches = searched(landscape)
    again = RuleSearch(landscape.sizes, landscape.candidates, seed=0)
    for asked in [{}, *launches[:-1]]:
        ran = {size: landscape.ran(size, asked.get(size)) for size in landscape.sizes}
        again.tell(asked, ran, {s: landscape.time(s, asked.get(s)) for s in ran})
    assert again.ask() == launches[-1:]


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_run_alike_are_one_candidate(seed):
    landscape = generated("substituted", seed)
    search, launches = searched(landscape)
    requests = [request for asked in launches for request in asked.items()]
    assert len(set(requests)) == len(requests)
    assert all(landscape.ran(s, c).family == c.family for s, c in search.winners().items())
    cells = [
        (s, landscape.ran(s, c)) for s, c in requests if landscape.ran(s, c).family == c.family
    ]
    assert len(set(cells)) >= 0.9 * len(cells)  # a cap is not known until it has been met


def test_a_cap_on_channels_is_learnt_from_one_row():
    seen, ring = Substitutions(), Candidate("ring", "ll", 112)
    seen.record(8192, ring, replace(ring, channels=4))
    seen.record(8192, Candidate("tree", "simple", 8), ring)
    assert seen.runs_as(8192, replace(ring, channels=32)).channels == 4
    assert seen.runs_as(8192, replace(ring, channels=2)).channels == 2
    assert seen.runs_as(32768, ring).channels == 16
    assert seen.runs_as(16384, Candidate("tree", "simple", 2)) is None


def test_tied_sizes_share_the_candidate_with_the_fewest_channels():
    ladder = [Candidate("ring", "ll", n) for n in (1, 2, 4, 8, 64)]
    search, default = RuleSearch([4096, 8192], ladder, 0), Candidate("tree", "ll", 1)
    search.tell({}, {4096: default, 8192: default}, {4096: 30, 8192: 30})
    search.tell(
        {4096: ladder[4], 8192: ladder[4]}, {4096: ladder[1], 8192: ladder[2]}, {4096: 20, 8192: 20}
    )
    assert search.winners() == {4096: ladder[2], 8192: ladder[2]}


def test_wrong_values_at_one_size_disqualify_a_candidate_at_all():
    landscape = generated("smooth", 2)
    size, best = next(iter(searched(landscape)[1][0].items()))
    search, launches = searched(
        landscape, fails=lambda asked: [size] if asked.get(size) == best else None
    )
    assert search.winners() and best not in search.winners().values()
    assert all(best not in asked.values() for asked in launches[1:])


def test_a_family_that_hangs_is_found_out():
    landscape = generated("smooth", 2)

    def hangs(asked):
        return [] if any(c.family == ("tree", "ll") for c in asked.values()) else None

    search, launches = searched(landscape, fails=hangs)
    assert search.winners() and hangs(search.winners()) is None
    assert sum(hangs(asked) is not None for asked in launches) <= 4


def test_a_size_that_a_bypass_takes_gets_no_rule():
    plain = generated("smooth", 2)
    landscape = replace(plain, ran=lambda s, asked: plain.ran(s, asked) if s > 1 << 20 else None)
    _, launches = searched(landscape)
    assert launches and all(min(asked) > 1 << 20 for asked in launches)


@pytest.mark.parametrize("seed", range(4))
def test_the_uniform_search_finds_the_best_single_candidate_for_the_weights(seed):
    landscape = hiding_default(
        generated("smooth", seed).scaled(lambda s, asked: 1 if asked else 1.5)
    )
    weights = {size: 10 if size < 1 << 18 else 1 for size in landscape.sizes}
    search, launches = searched(landscape, UniformSearch(weights, landscape.candidates, 0))

    def score(candidate):
        return combine({size: landscape.time(size, candidate) for size in weights}, weights)

    assert all(len(set(asked.values())) == 1 for asked in launches) and len(launches) <= 10
    assert score(search.winner()) < 1.02 * min(map(score, landscape.candidates))


def test_the_uniform_search_steps_back_from_a_cliff_at_the_top_channel_count():
    plain = generated("smooth", 1)
    ring = [candidate for candidate in plain.candidates if candidate.family == ("ring", "simple")]
    landscape = hiding_default(plain.scaled(lambda s, c: 1.3 if c in (None, ring[-1]) else 1))
    search, _ = searched(landscape, UniformSearch(dict.fromkeys(plain.sizes[-6:], 1), ring, 0))
    assert search.winner() in ring[-3:-1]
