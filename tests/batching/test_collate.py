import dataclasses
import json
import pickle
from collections.abc import Mapping
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import pong_mcts
from pong_mcts import DataLabels, RecordData, collate_records, collate_sequences, collate_steps
from pong_mcts.errors import DataError

FIELDS = [
    "scores",
    "advantages",
    "rewards",
    "steps",
    "target_ids",
    "assistant_mask",
    "advantage_mask",
    "create_step_mask",
    "per_token_logprobs",
]


@pytest.fixture(scope="module")
def rows(short_games):
    return pong_mcts.load(short_games)


def row(step, reward=0.0, **columns):
    frame = np.full((96, 96, 3), step, np.uint8)
    return {"observation": frame, "action": step % 6, "reward": reward, "step": step} | columns


def test_labels_by_hand():
    extra = {"episode_id": 4, "root_value": 0.25, "behaviour_logprob": -0.5, "created_at_step": 9}
    first = [row(7, 0, **extra), row(8, 1, **extra), row(9, -1, **extra)]
    batch = collate_sequences([first, [row(2, 1, **extra)]], discount=0.5, root_discount=0.5)
    assert batch.labels == DataLabels(
        scores=[0.25, 0.5, -1.0, 1.0],
        advantages=[0.25, 0.75, -1.25, 0.75],
        rewards=[0.0, 1.0],
        steps=[7, 2],
        target_ids=torch.tensor([[1, 2, 3], [2, -100, -100]]),
        assistant_mask=torch.tensor([[1, 1, 1], [1, 0, 0]]),
        advantage_mask=torch.tensor([[0.25, 0.75, -1.25], [0.75, 0, 0]]),
        create_step_mask=torch.tensor([[9, 9, 9], [9, 0, 0]], dtype=torch.int32),
        per_token_logprobs=torch.tensor([[-0.5, -0.5, -0.5], [-0.5, 0, 0]]),
    )
    assert batch.observations.shape == (2, 3, 1, 96, 96, 3)
    assert batch.observations[:, :, 0, 5, 5, 0].tolist() == [[7, 8, 9], [2, 0, 0]]
    assert (batch.lengths.tolist(), batch.episode_ids.tolist()) == ([3, 1], [4, 4])
    assert collate_sequences([first], stop_at_points=True).labels.scores[1:] == [1, -1]


@given(st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=5), min_size=1, max_size=4))
def test_without_root_values_the_baseline_is_the_batch_mean(games):
    labels = collate_sequences([[row(t, r) for t, r in enumerate(g)] for g in games]).labels
    scores = [sum(0.99**k * r for k, r in enumerate(g[t:])) for g in games for t in range(len(g))]
    assert labels.scores == pytest.approx(scores, abs=1e-6)
    assert labels.advantages == pytest.approx(np.array(scores) - np.mean(scores), abs=1e-5)
    assert labels.per_token_logprobs is None


def widened(dtype, channels_first=False):
    def change(r):
        frame = np.asarray(r["observation"]).astype(dtype)
        return r | {"observation": frame.transpose(2, 0, 1) if channels_first else frame}

    return lambda d: map(change, d)


FORMS = {
    "numpy": lambda d: d.with_format("numpy"),
    "torch": lambda d: d.with_format("torch"),
    "undecoded": lambda d: d.cast_column("observation", datasets.Image(decode=False)),
    "streamed": lambda d: d.to_iterable_dataset(),
    "streamed numpy": lambda d: d.to_iterable_dataset().with_format("numpy"),
    "streamed torch": lambda d: d.to_iterable_dataset().with_format("torch"),
    "int64": widened(np.int64),
    "float, channels first": widened(np.float32, channels_first=True),
    "lists": lambda d: (r | {"observation": np.asarray(r["observation"]).tolist()} for r in d),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_row_gives_the_same_batch(rows, form):
    few = rows.select(range(125, 130))
    plain, held = list(few), list(FORMS[form](few))
    assert collate_steps(held) == collate_steps(plain)
    assert collate_sequences([held, held[:2]]) == collate_sequences([plain, plain[:2]])


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_slices_give_the_same_batch_as_rows(rows, form):
    batch = collate_sequences([rows.with_format(form)[60:64]])
    assert batch == collate_sequences([[rows[i] for i in range(60, 64)]])
    assert batch.hidden_states[0, 1].tolist() == rows[61]["hidden_state"]
    light = collate_sequences([rows.remove_columns("hidden_state").with_format(form)[60:64]])
    assert light == dataclasses.replace(batch, hidden_states=None)


def test_upstreams_three_columns_invent_nothing(rows):
    batch = collate_steps(rows.select_columns(["observation", "action", "hidden_state"])[:3])
    assert batch.labels.target_ids[:, 0].tolist() == rows[:3]["action"]
    assert (batch.rewards, batch.episode_ids, batch.labels.scores) == (None, None, [])
    assert collate_records(RecordData.from_batch(batch)).labels == batch.labels


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_a_stock_loader_with_workers_gives_the_same_batches(short_games, context):
    cut = pong_mcts.windows(pong_mcts.load(short_games, "light", "test"), 32)
    make = partial(DataLoader, cut, batch_size=2, collate_fn=collate_sequences)
    batches = list(make(num_workers=2, multiprocessing_context=context))
    assert batches == list(make())
    assert [n for batch in batches for n in batch.lengths.tolist()] == [32, 32, 32, 32, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_streamed_windows_cover_each_step_once(short_games, workers):
    parts = [pong_mcts.load(short_games, "light", s, streaming=True) for s in ("train", "test")]
    cut = pong_mcts.windows(datasets.concatenate_datasets(parts), 50)
    found = [
        window
        for b in DataLoader(cut, batch_size=3, collate_fn=collate_sequences, num_workers=workers)
        for window in zip(b.episode_ids.tolist(), b.labels.steps, b.lengths.tolist(), strict=True)
    ]
    expected = [(g, s, n) for g in (*range(8), 9) for s, n in ((0, 50), (50, 50), (100, 30))]
    assert sorted(found) == expected


def test_labels_are_a_proper_mapping(rows):
    labels = collate_steps(rows[:2]).labels
    assert isinstance(labels, Mapping) and dataclasses.is_dataclass(labels)
    assert list(labels) == [f.name for f in dataclasses.fields(labels)] == FIELDS
    assert "scores" in labels and "items" not in labels and labels.get("nope", 3) == 3
    with pytest.raises(KeyError):
        labels["to"]
    items = labels.items()
    assert len(list(items)) == len(list(items)) == 9
    assert labels == DataLabels(**labels) == pickle.loads(pickle.dumps(labels))
    assert labels != dataclasses.replace(labels, target_ids=labels.target_ids + 1)
    assert labels != dataclasses.replace(labels, per_token_logprobs=None)


def test_moving_and_pinning_reach_every_tensor_and_keep_the_types(rows, monkeypatch):
    # Real pinning needs an accelerator, so a move to the meta device stands in for it.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    batch = collate_steps(rows[:2])
    for moved in (batch.to("meta"), pin_memory(batch)):
        assert (type(moved), type(moved.labels)) == (pong_mcts.Batch, DataLabels)
        tensors = [v for v in (*vars(moved).values(), *moved.labels.values()) if torch.is_tensor(v)]
        assert len(tensors) == 18 and all(tensor.is_meta for tensor in tensors)
    assert type(pin_memory(batch.labels)) is DataLabels
    assert batch.observations.is_cpu


def test_a_window_becomes_a_record_with_the_same_labels(rows):
    cuts = [rows[60:100], rows[250:260]]
    records = [RecordData.from_window(cut) for cut in cuts]
    assert [m["role"] for m in records[1].messages] == ["user", "assistant"] * 10
    assert list(records[1].scores) == list(range(1, 20, 2))
    again = [RecordData.from_json(records[0].to_json()), json.loads(records[1].to_json())]
    assert again[0] == records[0]
    absent = dict.fromkeys(["hidden_states", "visit_counts", "root_values", "search_paths"])
    assert collate_records(again) == dataclasses.replace(collate_sequences(cuts), **absent)


def test_a_loaders_windows_keep_their_labels_as_records(short_games):
    loader = pong_mcts.make_loader(short_games, batch_size=6, window=9, burn_in=3, frame_stack=2)
    batch = next(iter(loader))
    again = collate_records(RecordData.from_batch(batch))
    assert again.labels == batch.labels
    assert torch.equal(again.observations[:, :, 0], batch.observations[:, :, 1])


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "batch is empty"),
        (iter([]), "batch is empty"),
        ([[]], "sequence is empty"),
        ([row(0)], "collate_steps"),
        ([[row(0, episode_id=1), row(1, episode_id=2)]], r"mixes the games.*\[1, 2\]"),
        ([[row(0, terminated=True), row(1, terminated=False)]], "mixes games"),
        ([[row(0), row(5)]], "step 0 to 5"),
        ([[row(0, observation=np.zeros((84, 84, 3)))]], r"\(84, 84, 3\)"),
        ([[row(0, observation=np.full((96, 96, 3), 0.5))]], "0 to 255"),
        ([[row(0, observation=np.full((96, 96, 3), 256))]], "0 to 255"),
        ([[row(0, observation=b"junk")]], "PNG"),
        ([[row(0, hidden_state=np.zeros((6, 6, 64)))]], r"'hidden_state' has shape \(6, 6, 64\)"),
        ([[row(0, action=6)]], "from 0 to 5"),
        ([[row(0, action="LEFT")]], "must hold numbers"),
        ([[{"action": 1}]], "no 'observation'"),
        ([[row(0, root_value=1)], [row(0)]], "root_value"),
    ],
)
def test_bad_sequences_are_named(sequences, message):
    with pytest.raises(DataError, match=message):
        collate_sequences(sequences)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": {0: 1.0}}, "not indices of assistant"),
        ({"scores": {1: 1.0}}, r"scores has no entry for the messages \[3\]"),
        ({"messages": [{"role": "assistant", "content": "NOOP"}]}, "PNG data URL"),
        ({"messages": []}, "empty"),
    ],
)
def test_bad_records_are_named(change, message):
    record = dataclasses.replace(RecordData.from_window([row(0), row(1)]), **change)
    with pytest.raises(DataError, match=message):
        collate_records([record])


@pytest.mark.parametrize("collate", [collate_steps, collate_records])
def test_an_empty_batch_is_named(collate):
    with pytest.raises(DataError, match="batch is empty"):
        collate([])


def test_windows_refuse_a_shuffled_dataset(rows):
    with pytest.raises(DataError, match="mixed up"):
        pong_mcts.windows(rows.shuffle(seed=0), 8)
