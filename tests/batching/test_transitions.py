import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from hypothesis import given
from hypothesis import strategies as st
from oracles import noise_dataset

import pong_mcts
from pong_mcts import make_transitions
from pong_mcts.errors import DataError, UsageError

LENGTHS, IDS = [1, 9, 4, 6], [7, 17, 27, 37]
CUT_OFF = 17, 27


@pytest.fixture(scope="module")
def games():
    """Rows of which two games are truncated, their frames by game, and the final ones as rows."""
    rows, frames = noise_dataset(LENGTHS)
    cut, last = np.isin(rows["episode_id"], CUT_OFF), np.array(rows["terminated"])
    rows = rows.remove_columns(["terminated", "truncated"])
    rows = rows.add_column("terminated", last & ~cut).add_column("truncated", last & cut)
    finals = noise_dataset([4], seed=1)[1]
    table = {"episode_id": IDS, "final_frame": [Image().encode_example(f) for f in finals]}
    parts = zip(np.split(frames, np.cumsum(LENGTHS)[:-1]), finals, strict=True)
    by_game = dict(zip(IDS, (np.concatenate([p, f[None]]) for p, f in parts), strict=True))
    return rows, by_game, Dataset.from_dict(table)


def places(batches):
    return [p for b in batches for p in zip(b.episode_ids.tolist(), b.steps.tolist(), strict=True)]


@given(
    st.integers(1, 7),
    st.integers(1, 5),
    st.integers(1, 10),
    st.sampled_from([0, 0.5, 1]),
    st.booleans(),
)
def test_each_step_is_what_a_literal_reading_gives(games, size, stack, n_step, discount, stop):
    rows, frames, finals = games
    options = {"frame_stack": stack, "n_step": n_step, "discount": discount, "stop_at_points": stop}
    batches = list(make_transitions(rows, batch_size=size, final_frames=finals, **options))
    table = rows.remove_columns("observation").to_list()
    assert sorted(places(batches)) == [(row["episode_id"], row["step"]) for row in table]
    for batch in batches:
        for b, (game, step) in enumerate(places([batch])):
            ahead = [row for row in table if row["episode_id"] == game and row["step"] >= step]
            total, weight = 0, 1
            for row in ahead[:n_step]:
                total, weight = total + weight * row["reward"], weight * discount
                if row["terminated"] or (stop and row["reward"]):
                    weight = 0
                    break
            assert (batch.actions[b], batch.rewards[b], batch.discounts[b]) == (
                ahead[0]["action"],
                total,
                weight,
            )
            assert (batch.terminated[b], batch.truncated[b]) == (
                row["terminated"],
                row["truncated"],
            )
            for found, at in (batch.observations, step), (batch.next_observations, row["step"] + 1):
                shown = [max(at - back, 0) for back in reversed(range(stack))]
                assert np.array_equal(found[b], frames[game][shown])


def test_a_folder_brings_its_final_frames_and_lends_them_to_its_rows(short_games):
    options = {"batch_size": 200, "shuffle": False}
    (batch,) = make_transitions(short_games, split="test", **options)
    final = np.asarray(pong_mcts.load(short_games, "episodes")[9]["final_frame"])
    assert len(batch) == 130 and np.array_equal(batch.next_observations[-1, -1], final)
    assert batch.truncated[-1] and batch.discounts[-1] == pytest.approx(0.99)
    rows = pong_mcts.load(short_games, "light", "test")
    assert list(make_transitions(rows, final_frames=short_games, **options)) == [batch]
    (both,) = make_transitions([short_games] * 2, split="test", batch_size=260, shuffle=False)
    assert np.array_equal(both.next_observations[-1, -1], final)


def test_without_final_frames_nothing_bootstraps_from_an_invented_one(games, capsys):
    (batch,) = make_transitions(games[0], batch_size=99, n_step=2)
    assert "no final frame" in capsys.readouterr().err
    assert len(batch) == sum(LENGTHS) - 2 and not {(17, 8), (27, 3)} & set(places([batch]))
    blank = batch.next_observations[:, -1].flatten(1).amax(1) == 0
    assert torch.equal(blank, batch.terminated) and torch.equal(blank, batch.discounts == 0)


def test_ranks_workers_and_resuming_are_the_loaders(games):
    def fresh(**options):
        return make_transitions(games[0], batch_size=3, final_frames=games[2], **options)

    whole = list(fresh())
    assert list(fresh(num_workers=2)) == whole
    assert list(fresh(num_workers=1, multiprocessing_context="fork")) == whole
    shares = [list(fresh(rank=rank, world_size=3)) for rank in range(3)]
    assert [len(share) for share in shares] == [3] * 3
    assert sorted(place for share in shares for place in places(share)) == sorted(places(whole))
    broken, resumed = fresh(), fresh()
    seen = list(islice(broken, 2))
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert seen + list(resumed) == whole
    with pytest.raises(UsageError, match="another transitions"):
        resumed.load_state_dict(
            pong_mcts.make_loader(games[0], batch_size=3, window=1).state_dict()
        )


def test_mistakes_are_named(games, short_games):
    with pytest.raises(DataError, match="need the column 'reward'"):
        make_transitions(games[0].remove_columns("reward"), batch_size=1)
    with pytest.raises(UsageError, match="n_step must be"):
        make_transitions(games[0], batch_size=1, n_step=0)
    rows = pong_mcts.load(short_games, "light", "test")
    other = rows.remove_columns("action").add_column("action", [0] * 130)
    with pytest.raises(DataError, match="Game 1000009 of final_frames has other steps"):
        make_transitions([rows, other], batch_size=1, final_frames=[short_games] * 2)
    with pytest.raises(UsageError, match="a list of as many"):
        make_transitions([rows, other], batch_size=1, final_frames=short_games)
    with pytest.raises(UsageError, match="its own final frames"):
        make_transitions(short_games, batch_size=1, final_frames=short_games)


def test_cropped_frames_are_that_part_of_the_whole_frames(short_games):
    for make in (
        partial(pong_mcts.make_loader, noise_dataset([5, 2])[0], window=3, frame_stack=2),
        partial(pong_mcts.make_transitions, short_games, episodes=[0], n_step=3),
    ):
        frames, crops = make(batch_size=130), make(batch_size=130, cropped=True)
        (whole,), (part,) = frames, crops
        for name in {"observations", "next_observations"} & {*whole}:
            assert torch.equal(part[name], whole[name][..., 16:88, :, 1])
