import optuna
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend, JournalStorage

from commtune.search.knobs import KnobSearch

SPACE = {name: [None, "a", "b"] for name in "UVWXYZ"}
BASELINE = dict.fromkeys(SPACE)


def score(setting):
    return (0.9 if setting["U"] == "a" else 1) * {None: 1, "a": 1.1, "b": 0.95}[setting["V"]]


def finished(search, measure=score, width=1):
    search.tell(BASELINE, 1.0)
    tried = []
    while batch := search.ask(width):
        tried += batch
        for setting in batch:
            search.tell(setting, measure(setting))
    return tried


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(1, 4))
def test_it_finds_the_knobs_that_matter_and_proposes_nothing_twice(seed, width):
    search = KnobSearch(SPACE, seed)
    tried = finished(search, width=width)
    assert len({str(setting) for setting in [BASELINE, *tried]}) == len(tried) + 1 <= 25
    assert search.best() == BASELINE | {"U": "a", "V": "b"}
    assert set(list(search.importance())[:2]) == {"U", "V"}


def test_it_gives_up_soon_where_nothing_matters():
    search = KnobSearch(SPACE, 0)
    assert len(finished(search, lambda setting: 1.0)) <= 16
    assert search.best() == BASELINE


def test_a_value_that_fails_is_soon_avoided_and_never_best():
    search = KnobSearch(SPACE, 0)
    tried = finished(search, lambda setting: None if setting["U"] == "a" else score(setting))
    assert sum(setting["U"] == "a" for setting in tried) <= 2 and len(tried) <= 25
    assert search.best()["U"] != "a" and search.best()["V"] == "b"


def test_only_allowed_settings_are_proposed():
    search = KnobSearch(SPACE, 0, allowed=lambda setting: not (setting["U"] and setting["V"]))
    assert not any(setting["U"] and setting["V"] for setting in finished(search))
    assert search.best() == BASELINE | {"U": "a"}


def test_an_earlier_winner_that_still_wins_ends_the_search():
    assert finished(KnobSearch(SPACE, 0, start=[{"U": "a"}])) == [BASELINE | {"U": "a"}]
    assert len(finished(KnobSearch(SPACE, 0, start=[{"V": "a"}]))) > 1


def test_telling_the_history_again_resumes_the_search():
    tried = finished(KnobSearch(SPACE, 3))
    resumed = KnobSearch(SPACE, 3)
    for setting in [BASELINE, *tried[:5]]:
        resumed.tell(setting, score(setting))
    assert resumed.ask() == [tried[5]]


def test_optuna_reads_the_saved_study(tmp_path):
    path = tmp_path / "optuna.log"
    path.write_text('{"torn": ')
    tried = finished(KnobSearch(SPACE, 0, path))
    study = optuna.load_study(
        study_name="knobs", storage=JournalStorage(JournalFileBackend(str(path)))
    )
    assert [trial.params for trial in study.trials] == [BASELINE, *tried]
