"""Rows that a user has changed: values that are missing, and rewards that were shaped."""

import dataclasses
import shutil
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from oracles import noise_dataset

import pong_mcts
from pong_mcts import RecordData, collate_sequences, collate_steps, make_loader, make_transitions
from pong_mcts.dataset.configs import bundled_games
from pong_mcts.errors import DataError
from pong_mcts.game.points import find_points, points_of_single_steps
from pong_mcts.game.points import read_scoreboards as scoreboard_hashes
from pong_mcts.game.replay import replay

FORMATS = None, "numpy", "torch", "pandas", "arrow"
SHAPINGS = {
    "unchanged": lambda r: r,
    "bonus": lambda r: r + np.float32(0.01),
    "scaled": lambda r: r / 10,
    "wins only": lambda r: r.clip(0),
    "step penalty": lambda r: r - 1,
    "delayed": lambda r: np.roll(r, 1),
    "potential": lambda r: r + np.diff(np.sin(np.arange(len(r) + 1, dtype=np.float32))),
}


@pytest.fixture(scope="module")
def three_rows(short_games):
    return pong_mcts.load(short_games, split="test").with_format("arrow")[:3]


def with_value(table, name, value, inside=False):
    """`table` as a Dataset, with `value` in its second row or `inside` that row's lists."""
    values, kind = table[name].to_pylist(), table.schema.field(name).type
    holder, place = values, 1
    while inside and isinstance(holder[place], list):
        holder, place = holder[place], 0
    holder[place] = value
    column = pa.array(values, getattr(kind, "storage_type", kind))
    column = kind.wrap_array(column) if isinstance(kind, pa.ExtensionType) else column
    index = table.column_names.index(name)
    return datasets.Dataset(table.set_column(index, table.schema.field(name), column))


def collations(rows, slices=True):
    """Every way from a Dataset of one game to a batch, through a collate function."""
    for form in FORMATS:
        held, stream = rows.with_format(form), rows.to_iterable_dataset().with_format(form)
        if slices:
            yield lambda held=held: collate_steps(held[:3])
            yield lambda held=held: collate_steps([held[i] for i in range(3)])
        for cut in (held, stream):
            yield lambda cut=cut: collate_sequences(list(pong_mcts.windows(cut, 3)))


def test_every_format_gives_the_same_batch(three_rows):
    batches = [collate() for collate in collations(datasets.Dataset(three_rows))]
    assert batches == [batches[0], batches[0], batches[2], batches[2]] * len(FORMATS)


@pytest.mark.parametrize(
    ("name", "value", "inside"),
    [
        *((name, None, False) for name in ("observation", "action", "reward", "terminated")),
        *((name, None, False) for name in ("episode_id", "step")),
        *((n, None, i) for n in ("hidden_state", "visit_counts", "search_path") for i in (0, 1)),
        ("reward", np.nan, False),
        ("root_value", np.inf, False),
        ("hidden_state", np.nan, True),
    ],
)
def test_a_missing_value_is_refused_by_name(three_rows, name, value, inside):
    kept = {"observation", "action", "reward", "episode_id", name}
    table = three_rows.select([column for column in three_rows.column_names if column in kept])
    rows = with_value(table, name, value, inside)
    extra = [name] if name == "hidden_state" else []
    for call in (
        # `datasets` itself cannot slice an Array3D that has a null inside.
        *collations(rows, slices=not (extra and inside and value is None)),
        partial(RecordData.from_window, rows.with_format("arrow")[:3]),
        partial(make_loader, rows, batch_size=1, window=1, hidden_states=bool(extra)),
        partial(make_transitions, [rows, rows], batch_size=1, columns=extra),
    ):
        with pytest.raises(DataError, match=f"'{name}' has missing values"):
            call()


@pytest.mark.parametrize("name", ["observation", "episode_id", "step"])
def test_rows_with_a_missing_value_are_not_labelled(three_rows, name):
    with pytest.raises(DataError, match=f"'{name}' has missing values"):
        pong_mcts.label(with_value(three_rows, name, None), simulations=1)


@pytest.mark.parametrize("values", [[1.0, np.nan, 1.0], [True, None, True], [[1], [None], [1]]])
def test_an_extra_column_with_a_missing_value_is_refused(three_rows, values):
    rows = datasets.Dataset(three_rows).add_column("weight", values)
    with pytest.raises(DataError, match="'weight' has missing values"):
        make_loader(rows, batch_size=1, window=1, columns=["weight"])


@pytest.mark.parametrize("name", ["episode_id", "final_frame", "length"])
def test_final_frames_with_a_missing_value_are_refused(short_games, three_rows, name):
    finals = with_value(pong_mcts.load(short_games, "episodes").with_format("arrow")[:], name, None)
    with pytest.raises(DataError, match=f"'{name}' has missing values"):
        make_transitions(datasets.Dataset(three_rows), batch_size=1, final_frames=finals)


@pytest.mark.parametrize(
    ("name", "value", "format"),
    [
        ("reward", None, "minari"),
        ("reward", np.nan, "minari"),
        ("action", None, "safetensors"),
        ("episode_id", None, "safetensors"),
        ("hidden_state", np.nan, "safetensors"),
    ],
)
def test_an_edited_folder_is_not_exported_with_missing_values(
    short_games, tmp_path, name, value, format
):
    folder = shutil.copytree(short_games, tmp_path / "edited")
    path = folder / "default/test-00000.parquet"
    pq.write_table(with_value(pq.read_table(path), name, value, inside=True).data.table, path)
    with pytest.raises(DataError, match=f"'{name}' has missing values"):
        pong_mcts.export(folder, tmp_path / "out", format, split="test")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", [None, np.nan, -np.inf])
def test_a_record_with_a_missing_value_is_refused(three_rows, value):
    record = RecordData.from_window(three_rows)
    with pytest.raises(DataError, match="'logprobs' has missing values"):
        dataclasses.replace(record, logprobs={1: [value]})
    for name, holder, key in ("reward", record.messages[1], "reward"), ("scores", record.scores, 3):
        holder[key] = value
        for call in (record.to_json, lambda: pong_mcts.collate_records([record])):
            with pytest.raises(DataError, match=f"'{name}' has missing values"):
                call()


@pytest.fixture(scope="module")
def whole_game():
    """The frames and the emulator's rewards of a short game in which both sides score."""
    (log,) = (log for log in bundled_games(["replay"]) if log.plan.episode_id == 2012)
    frames, outcomes = zip(*replay(log), strict=True)
    return np.stack(frames), np.array([outcome.reward for outcome in outcomes], np.float32)


@pytest.mark.parametrize("shaping", SHAPINGS)
def test_points_are_the_emulators_wherever_a_sequence_starts_and_ends(whole_game, shaping):
    frames, rewards = whole_game
    shaped, boards = SHAPINGS[shaping](rewards), scoreboard_hashes(frames)
    near = [t + offset for t in np.flatnonzero(rewards)[::3] for offset in range(-1, 4)]
    cuts = [slice(None), *(slice(0, t) for t in near), *(slice(t, None) for t in near)]
    for cut in cuts if shaping in ("unchanged", "bonus", "wins only") else cuts[:1]:
        if len(rewards[cut]):
            points = find_points(shaped[cut], boards[cut], frames[cut].__getitem__)
            assert np.array_equal(points, rewards[cut] != 0), cut
    if shaping != "delayed":
        points = points_of_single_steps(shaped[-300:], frames[-300:])
        assert np.array_equal(points, rewards[-300:] != 0)


@pytest.mark.parametrize("shaping", ["unchanged", "bonus", "wins only"])
def test_sums_of_shaped_rewards_stop_at_real_points_only(whole_game, shaping):
    end = np.flatnonzero(whole_game[1])[2] + 1  # The rows end with a point.
    frames, true = (part[:end] for part in whole_game)
    shaped, points = SHAPINGS[shaping](true), true != 0
    columns = {"observation": [datasets.Image().encode_example(frame) for frame in frames]}
    columns |= {"action": [0] * end, "reward": shaped, "episode_id": [0] * end}
    rows = datasets.Dataset.from_dict(columns | {"terminated": np.arange(end) == end - 1})
    to_point = [int(points[t:].argmax()) + 1 for t in range(end)]
    scores = [sum(0.9**k * shaped[t + k] for k in range(to_point[t])) for t in range(end)]

    options = {"discount": 0.9, "stop_at_points": True}
    (batch,) = make_loader(rows, batch_size=1, window=end + 5, **options)
    collated = collate_sequences([rows[:]], **options)
    assert batch.points[0].tolist() == [*points, *[False] * 5]
    assert collated.points[0].tolist() == collate_steps(rows[:]).points[:, 0].tolist() == [*points]
    assert batch.labels.scores == collated.labels.scores == pytest.approx(scores, abs=1e-6)
    (steps,) = make_transitions(rows, batch_size=end, n_step=5, shuffle=False, **options)
    assert torch.equal(steps.discounts == 0, torch.tensor(to_point) <= 5)


def test_points_that_cannot_be_known_are_not_guessed():
    rows = noise_dataset([4])[0]
    shaped = rows.remove_columns("reward").add_column("reward", [0.5] * 4)
    for make in (
        partial(make_loader, batch_size=1, window=4),
        partial(make_transitions, batch_size=1),
        lambda rows, **options: collate_sequences([rows[:]], **options),
    ):
        with pytest.warns(UserWarning, match="Every reward of 1 or -1 counts as a point"):
            make(rows, stop_at_points=True)
        with pytest.raises(DataError, match="scoreboard, which these frames do not show"):
            make(shaped, stop_at_points=True)
    assert next(iter(make_loader(shaped, batch_size=1, window=4))).points is None
    assert collate_sequences([rows[:], shaped[:]]).points is None
    assert collate_steps(rows.remove_columns("reward")[:]).points is None
