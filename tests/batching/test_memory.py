"""A batch owns its memory, and too large a one is refused before any is taken."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from oracles import noise_dataset

import pong_mcts
from pong_mcts import RecordData, collate_records, collate_sequences, collate_steps
from pong_mcts.errors import UsageError


def tensors(batch):
    held = [*vars(batch).values(), *batch.columns.values()]
    held += vars(batch.labels).values() if hasattr(batch, "labels") else []
    return [value for value in held if torch.is_tensor(value)]


def routes(folder):
    """Functions that each give the same batch every time."""

    def first(loader):
        loader.seek(0)
        return next(iter(loader))

    options = {"split": "test", "batch_size": 3, "columns": ["action", "hidden_state"]}
    for cropped in (False, True):
        stacks = options | {"cropped": cropped, "frame_stack": 3}
        yield partial(first, pong_mcts.make_loader(folder, window=5, hidden_states=True, **stacks))
        for n_step in (1, 2):
            yield partial(first, pong_mcts.make_transitions(folder, n_step=n_step, **stacks))
    rows = pong_mcts.load(folder, split="test").with_format("numpy")
    yield partial(collate_steps, rows[:3])
    yield partial(collate_sequences, [rows[:3]] * 2)
    yield partial(collate_records, [RecordData.from_window(rows[:3])] * 2)


def test_writing_to_a_tensor_changes_nothing_else(short_games):
    for make in routes(short_games):
        batch = make()
        kept = copy.deepcopy(batch)
        for written, before in zip(tensors(batch), tensors(kept), strict=True):
            assert torch.equal(written, before) and written.is_contiguous()
            written.copy_(written == 0)
        assert make() == kept


def test_shared_frames_are_views_with_the_same_values():
    rows = noise_dataset([6, 3])[0]
    for make in (partial(pong_mcts.make_loader, window=3), pong_mcts.make_transitions):
        loader = partial(make, rows, batch_size=2, frame_stack=3)
        shared = list(loader(share_frames=True))
        assert shared == list(loader()) and not shared[0].observations.is_contiguous()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (pong_mcts.make_loader, {"batch_size": 64, "window": 100, "frame_stack": 100}),
        (pong_mcts.make_loader, {"batch_size": 64, "window": 1, "burn_in": 9_000}),
        (
            pong_mcts.make_loader,
            {"batch_size": 9, "window": 99_999, "cropped": True, "hidden_states": True},
        ),
        (pong_mcts.make_transitions, {"batch_size": 10**9}),
        (pong_mcts.make_transitions, {"batch_size": 20_000, "n_step": 27_000}),
    ],
)
def test_a_loader_refuses_a_huge_batch_before_it_builds_a_store(own_cache, make, options):
    with pytest.raises(UsageError, match="8 GiB"):
        make(**options)
    assert not list(own_cache.glob("frames-*"))


def test_a_huge_batch_is_refused_before_its_frames_are_decoded():
    row = {"observation": b"Not a PNG.", "action": 0}
    record = RecordData.from_window([row | {"observation": np.zeros((96, 96, 3), np.uint8)}])
    for collate, items in [
        (collate_steps, [row] * 400_000),
        (collate_sequences, [[row] * 20_000, *[[row]] * 20]),
        (collate_records, [record] * 400_000),
    ]:
        with pytest.raises(UsageError, match="8 GiB"):
            collate(items)
