"""`windows` over a user's dataset: from the frame store, and from the rows themselves."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import noise_dataset
from torch.utils.data import DataLoader

import pong_mcts
from pong_mcts import collate_sequences, collate_steps, make_loader, windows
from pong_mcts.errors import DataError


@pytest.fixture(scope="module")
def noise():
    return noise_dataset([1, 7, 4])[0]


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_the_store_gives_the_slices_batch_and_decodes_nothing(short_games, monkeypatch, form):
    rows = pong_mcts.load(short_games, split="test").with_format(form)
    options = {"discount": 0.9, "stop_at_points": True}
    expected = collate_sequences([rows[i : i + 11] for i in range(0, 130, 11)], **options)
    cut = windows(rows, 11)
    monkeypatch.setattr("pong_mcts.batching.collate.read_rows", None)
    for _ in range(2):
        assert collate_sequences(list(cut), **options) == expected


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3))
def test_stacks_and_burn_in_are_the_loaders_by_every_route(noise, length, stack, burn_in):
    options = {"frame_stack": stack, "burn_in": burn_in}
    stored = collate_sequences(list(windows(noise, length, **options)))
    assert stored == collate_sequences([dict(w) for w in windows(noise, length, **options)])
    for rows in (noise.to_iterable_dataset(), noise.with_format("arrow")):
        assert stored == collate_sequences(list(windows(rows, length, **options)))

    (batch,) = make_loader(noise, batch_size=99, window=length, shuffle=False, **options)
    longest = int(batch.lengths.max())
    assert torch.equal(stored.observations, batch.observations[:, :longest])
    assert torch.equal(stored.labels.target_ids, batch.labels.target_ids[:, :longest])
    assert (stored.labels.steps, stored.labels.rewards) == (
        batch.labels.steps,
        batch.labels.rewards,
    )


def test_a_window_is_its_slice_and_a_change_to_it_counts(noise):
    rows = noise.with_format("numpy")
    cut = windows(rows, 2)
    for window in (cut[1], copy.copy(cut[1]), pickle.loads(pickle.dumps(cut[1])), cut[1] | {}):
        np.testing.assert_equal(dict(window), rows[1:3])
    assert next(iter(DataLoader(cut, sampler=[1, 2], batch_size=2)))["step"].shape == (2, 2)
    window = cut[1]
    window["reward"] = [5, 6]
    assert collate_sequences([window, cut[2]]).rewards.tolist() == [[5, 6], noise["reward"][3:5]]

    rows.set_transform(lambda columns: columns | {"action": [5] * len(columns["action"])})
    assert collate_sequences(list(cut)).actions[:, 0].unique().tolist() == [5]
    fewer = noise.with_format("torch", columns=["observation", "action"])
    assert collate_sequences(list(windows(fewer, 2))).rewards is None


def test_rows_that_the_store_refuses_still_make_windows(noise):
    gappy = noise.select([1, 2, 5, 6])
    assert collate_sequences(list(windows(gappy, 2))).labels.steps == [0, 4]
    with pytest.raises(DataError, match="jumps from step 1 to 4"):
        windows(gappy, 2, frame_stack=2)[1]


@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas", "arrow"])
def test_padded_and_ragged_search_paths_give_the_same_batches(short_games, form):
    padded = pong_mcts.load(short_games, "light", "test").select(range(60, 72))
    paths = [[action for action in path if action >= 0] for path in padded["search_path"]]
    assert len({*map(len, paths)}) > 1 == len({*map(len, padded["search_path"])})
    ragged = padded.remove_columns("search_path").add_column("search_path", paths)
    expected = [(path + [-1] * 8)[:8] for path in paths]
    for rows in (padded, ragged):
        assert collate_steps(rows.with_format(form)[:]).search_paths[:, 0].tolist() == expected
        for held in (rows, rows.to_iterable_dataset()):
            batch = collate_sequences(list(windows(held.with_format(form), 6, frame_stack=2)))
            assert batch.search_paths.flatten(0, 1).tolist() == expected
