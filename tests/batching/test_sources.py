"""What a loader reads: further columns, several sources, and rows that it must refuse."""

import datasets
import numpy as np
import pytest
import torch
from oracles import noise_dataset

import pong_mcts
from pong_mcts import collate_sequences, make_loader
from pong_mcts.dataset.games import replayed_games
from pong_mcts.dataset.write.build import write_games
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import read_logs

WHOLE = {"batch_size": 99, "shuffle": False}


@pytest.fixture(scope="module")
def rows():
    return noise_dataset([5, 3])[0]


def test_returns_to_go_count_to_the_games_end_and_timesteps_from_its_start(rows):
    (batch,) = make_loader(rows, window=2, burn_in=1, discount=0.5, **WHOLE)
    rewards = {7: rows["reward"][:5], 17: rows["reward"][5:]}
    assert batch.timesteps.tolist() == [[0, 1, 0], [1, 2, 3], [3, 4, 0], [0, 1, 0], [1, 2, 0]]
    for b, t in np.ndindex(5, 3):
        rest = rewards[int(batch.episode_ids[b])][batch.timesteps[b, t] :]
        assert batch.returns_to_go[b, t] == (sum(rest) if batch.mask[b, t] else 0)
    assert collate_sequences([rows[3:5]]).returns_to_go.tolist() == [
        batch.returns_to_go[2, :2].tolist()
    ]
    assert collate_sequences([rows[:2]]).returns_to_go is None


def test_a_users_own_columns_arrive_padded_and_follow_their_values(rows):
    for scale in (1.0, 2.0):
        mine = rows.map(lambda _, i, s=scale: {"weight": i * s, "pair": [i, -i]}, with_indices=True)
        (batch,) = make_loader(mine, window=5, columns=["weight", "pair", "step"], **WHOLE)
        assert (batch.columns["weight"] / scale).tolist() == [[0, 1, 2, 3, 4], [5, 6, 7, 0, 0]]
    assert batch.columns["pair"][1].tolist() == [[5, -5], [6, -6], [7, -7], [0, 0], [0, 0]]
    assert torch.equal(batch.columns["step"], batch.timesteps)
    assert batch.to("meta").columns["pair"].is_meta
    (steps,) = pong_mcts.make_transitions(mine, columns=["weight"], **WHOLE)
    assert steps.columns["weight"].tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a"] * 8, "must hold numbers"),
        ([[1]] * 7 + [[1, 2]], "one shape"),
        ([None, 1] * 4, "missing"),
    ],
)
def test_a_column_that_is_no_array_is_named(rows, values, message):
    with pytest.raises(DataError, match=f"'mine'.*{message}"):
        make_loader(rows.add_column("mine", values), window=2, columns=["mine"], **WHOLE)
    with pytest.raises(UsageError, match=r"Unknown column 'mine'.*reward"):
        make_loader(rows, window=2, columns=["mine"], **WHOLE)


def test_a_column_of_the_same_bytes_and_another_type_is_another_column(rows):
    for values in (np.full(8, 255, np.uint8), np.full(8, -1, np.int8)):
        (batch,) = make_loader(rows.add_column("w", values), window=1, columns="w", **WHOLE)
        assert batch.columns["w"].flatten().tolist() == values.tolist()


def test_a_missing_reward_is_refused_and_a_missing_end_is_announced(rows, capsys):
    with pytest.raises(DataError, match="'reward' has missing values"):
        make_loader(
            rows.remove_columns("reward").add_column("reward", [1.0, None] * 4), window=1, **WHOLE
        )
    make_loader(rows.select(range(7)), window=1, **WHOLE)
    assert "1 game(s) stop short" in capsys.readouterr().err


def test_several_sources_are_one_with_their_ids_apart(rows, short_games, capsys):
    loader = make_loader([rows, (short_games, "light"), rows], window=130, **WHOLE)
    assert loader.episode_ids == [7, 17, *range(1_000_000, 1_000_008), 2_000_007, 2_000_017]
    assert "Only some of the sources have behaviour_logprob" in capsys.readouterr().err
    (batch,), (alone,) = loader, make_loader(short_games, window=130, **WHOLE)
    assert torch.equal(batch.observations[2:10], alone.observations) and batch.visit_counts is None
    assert batch.actions[10, :5].tolist() == rows["action"][:5]


def test_two_games_with_one_id_are_called_that(rows):
    for part in (rows, rows.select(range(5))):
        twice = datasets.concatenate_datasets([part, part])
        with pytest.raises(DataError, match=r"7 .*same id"):
            make_loader(twice, window=2, **WHOLE)
    stream = datasets.concatenate_datasets([rows, rows]).to_iterable_dataset()
    with pytest.raises(DataError, match="same id"):
        list(pong_mcts.windows(stream, 2))


def test_what_cannot_apply_to_a_loaded_dataset_is_refused(short_games):
    rows = pong_mcts.load(short_games, "light", "test")
    assert make_loader(rows, config="light", split="test", window=1, **WHOLE).episode_ids == [9]
    for option in ({"split": "train"}, {"config": "default"}, {"revision": "v1"}):
        with pytest.raises(UsageError, match=f"{next(iter(option))}=.*already loaded"):
            make_loader(rows, window=1, **WHOLE, **option)
    with pytest.raises(UsageError, match="has a transform"):
        make_loader(rows.with_transform(dict), window=1, **WHOLE)
    with pytest.raises(UsageError, match="Only a Hub id has revisions"):
        make_loader(short_games, revision="v1", window=1, **WHOLE)


def test_upstreams_layout_gets_its_games_from_the_logs(short_games, tmp_path, cli):
    name, data = "Pong-v4-expert-MCTS", tmp_path / "data"
    logs = read_logs(short_games / "logs/games.parquet")
    write_games(data, replayed_games(logs[2:5]), [name], 1)
    options = {"window": 100, "frame_stack": 2, "hidden_states": True, **WHOLE}
    (theirs,), (ours,) = (
        make_loader(data, config=name, **options),
        make_loader(short_games, episodes=[2, 3, 4], **options),
    )
    for field in ("observations", "actions", "hidden_states", "episode_ids", "timesteps"):
        assert torch.equal(theirs[field], ours[field])
    assert (
        cli("train", "bc", data, "--config", name, "--steps", 1, "--out", tmp_path / "run")[0] == 0
    )
    assert pong_mcts.view(data, tmp_path / "page.html", episode=4)["episode_id"] == 4


def test_ranks_that_cannot_take_equally_many_batches_are_refused(rows):
    def batches(rank, **options):
        return list(make_loader(rows, batch_size=1, window=2, rank=rank, **options))

    with pytest.raises(UsageError, match="fewer windows"):
        batches(0, world_size=6)
    with pytest.raises(UsageError, match="drop_last=True"):
        batches(0, world_size=2)
    assert [len(batches(rank, world_size=2, drop_last=True)) for rank in (0, 1)] == [2, 2]
