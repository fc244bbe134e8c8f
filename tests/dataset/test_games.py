"""`open_games`: every kind of game gives the same rows, and games are chosen and joined."""

import json
import pickle

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pong_mcts
from pong_mcts.dataset import configs
from pong_mcts.dataset.games import logged_games, open_games, open_training_games
from pong_mcts.dataset.source import Source
from pong_mcts.errors import DataError, UsageError


@pytest.fixture(scope="module")
def kinds(short_games):
    """Game 1 from Parquet, from a Dataset and from its log; and its rows by plain `datasets`."""
    rows = datasets.load_dataset(str(short_games), split="train")
    opened = open_games(short_games), open_games(rows), logged_games(short_games)
    plain = rows.with_format("numpy")[130:260]
    return [games.get(1) for games in opened], plain


def assert_same_rows(chunk, plain, steps):
    for name, values in chunk.items():
        if name == "search_path":
            values = np.pad(values, [(0, 0), (0, 64 - values.shape[1])], constant_values=-1)
        np.testing.assert_allclose(values, plain[name][steps], atol=1e-5, err_msg=name)


def test_every_kind_of_game_has_the_rows_of_the_files(kinds):
    games, plain = kinds
    for game in games:
        assert_same_rows(game.read(plain), plain, np.arange(130))
        assert (game.length, game.score) == (130, plain["reward"].sum())
        assert [len(chunk["step"]) for chunk in game.chunks(["step", "action"], 50)] == [50, 50, 30]
    assert np.array_equal(games[0].final_frame, games[2].final_frame)
    assert games[1].log is games[1].final_frame is None


@given(st.sets(st.integers(0, 129), min_size=1, max_size=6), st.integers(1, 140))
def test_some_steps_are_those_rows_of_the_whole(kinds, wanted, size):
    (games, plain), steps = kinds, np.array(sorted(wanted))
    for game in games:
        chunks = list(game.chunks(["observation", "step", "search_path"], size, steps))
        assert np.concatenate([chunk["step"] for chunk in chunks]).tolist() == steps.tolist()
        for chunk in chunks:
            assert_same_rows(chunk, plain, chunk["step"])


def test_games_are_found_whatever_the_row_groups(short_games, copy_of_short_games):
    shard = copy_of_short_games / "light/train-00000.parquet"
    pq.write_table(pq.read_table(shard), shard, row_group_size=333)
    theirs, ours = (open_games(data, config="light") for data in (copy_of_short_games, short_games))
    assert theirs.ids == ours.ids == list(range(8))
    for one, other in zip(theirs, ours, strict=True):
        np.testing.assert_equal(one.read(["step", "action"]), other.read(["step", "action"]))


def test_joined_games_keep_their_logs_and_can_be_widened(all_players, short_games):
    first = open_games(all_players, config="light").select([1])
    joined = first + open_games(all_players).where(lambda game: game.id == 0)
    assert joined.ids == [1, 1_000_000] and joined.config == ["light", "default"]
    assert joined[1].log.plan.episode_id == 0 and "hidden_state" not in joined.columns
    assert set(joined[1].read(["episode_id"])["episode_id"]) == {1_000_000}
    assert (joined + open_games(short_games, split="test")).ids[-1] == 2_000_009

    wide = joined.with_columns(["ball_x"])
    details = datasets.load_dataset(str(all_players), "details", split="train")
    assert wide.ids == joined.ids
    assert wide[0].read(["ball_x"])["ball_x"].tolist() == details["ball_x"][150:]
    with pytest.raises(DataError, match="no 'ball_x' column"):
        joined[0].read(["ball_x"])
    with pytest.raises(UsageError, match="already chosen"):
        open_games(joined, split="test")


def test_a_split_may_be_left_out_or_be_named_as_datasets_names_it(short_games):
    assert len(pong_mcts.load(short_games, "light", None)) == 8 * 130
    assert len(pong_mcts.load(short_games, "light", datasets.Split.TEST)) == 130
    assert open_games(short_games, split=datasets.Split.VALIDATION).ids == [8]
    assert len(open_games([short_games] * 2, all_splits=True)) == 20


def test_the_key_follows_the_content_and_not_the_place(short_games, copy_of_short_games):
    games = open_games(short_games)
    assert games.key == open_games(copy_of_short_games).key == pickle.loads(pickle.dumps(games)).key
    rows = pong_mcts.load(short_games, "light", "test")
    weighted = [open_games(rows.add_column("weight", [w] * 130)) for w in (1.0, 2.0)]
    others = games.select([0, 1]), games.select([0, 2]), games.only(["action"]), *weighted
    assert len({games.key, *(other.key for other in others)}) == 6
    assert len({other.only(rows.column_names).key for other in weighted}) == 1


def test_training_gets_a_validation_split_only_from_one_source_that_has_it(
    short_games, all_players
):
    def ids(source, **options):
        train, validation = open_training_games(source, **options)
        return train.config, len(train), validation and validation.ids

    assert ids(short_games, prefer="light") == ("light", 8, [8])
    assert ids((short_games, "light")) == ("light", 8, [8])
    assert ids(datasets.load_dataset(str(short_games), "light")) == (None, 8, [8])
    assert ids([short_games, all_players]) == (["default", "default"], 10, None)
    assert ids(None, task="expert-small") == (None, 8, [8])
    assert ids(all_players) == ("default", 2, None)
    assert ids(short_games, prefer="mixed")[0] == "default"


def test_a_method_never_gets_a_guess_among_different_games(all_players):
    def config(kept, prefer):
        manifest = json.loads((all_players / "manifest.json").read_text())
        manifest["configs"] = {name: manifest["configs"][name] for name in kept}
        return open_games(Source(str(all_players), manifest), prefer=prefer).config

    assert config(["default", "mixed"], "light") == "default"
    assert config(["episodes", "medium"], "default") == "medium"
    with pytest.raises(UsageError, match=r"no config `mixed`.*light, medium with"):
        config(["light", "medium"], "mixed")


def test_only_all_of_a_tasks_training_games_name_it():
    games = open_games(task="expert-small")
    assert games.task == games.select(range(8)).only(["action"]).task == "expert-small"
    validation = open_games(task="expert-small", split="validation")
    others = games.select([0, 1]), validation, games + validation, open_games(episodes=range(8))
    assert [other.task for other in others] == [None] * 4
    with pytest.raises(UsageError, match="withholds"):
        open_games(task="noisy", episodes=[90]).with_columns(["visit_counts"])


def test_limits_are_checked_before_memory_is_taken():
    games, many = logged_games(None), 10**6
    for ids, steps in [(np.zeros((many, 1), int), np.zeros(many, int)), (0, range(many**2))]:
        with pytest.raises(UsageError, match="1,000,000,000,000 rows, which exceeds the limit"):
            games.rows(ids, steps)
    with pytest.raises(UsageError, match=r"Unknown episode ids \[180, "):
        games.select(range(many**2))


@pytest.fixture
def release(all_players, own_cache, monkeypatch):
    """`all_players`, whose games stand in for the bundled release."""
    monkeypatch.setattr(configs, "logs_files", lambda _: [all_players / "logs/games.parquet"])
    return all_players


def test_the_release_is_replayed_into_the_store_and_gives_the_batches_of_its_files(
    release, own_cache
):
    options = {"batch_size": 3, "window": 40, "frame_stack": 2, "hidden_states": True}
    options |= {"columns": ["ram", "ball_x"], "build_workers": 1}
    one = pong_mcts.make_loader(episodes=[1], **options)
    assert len(one.store.columns["step"]) == 150
    assert list(one) == list(pong_mcts.make_loader(release, episodes=[1], **options))

    whole = pong_mcts.make_loader(**options)
    assert pong_mcts.make_loader(episodes=[0], **options).store.folders == whole.store.folders
    assert not (own_cache / "release").exists()
    assert list(pickle.loads(pickle.dumps(whole))) == list(
        pong_mcts.make_loader(release, **options)
    )
