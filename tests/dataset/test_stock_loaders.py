"""Plain `datasets`, a stock `DataLoader` and the card's own snippets, and folders of format 1."""

import hashlib
import json
import re
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import pong_mcts
from pong_mcts.dataset.builder import PongMCTS
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.games import open_games, replayed_games
from pong_mcts.dataset.write import build
from pong_mcts.game.log import read_logs
from pong_mcts.migrations import is_earlier_hash_of

UPSTREAM = "Pong-v4-expert-MCTS"


def write(out, logs, configs, **facts):
    build.write_games(out, replayed_games(logs), configs, 1, **facts)
    return out


def paths_of(logs):
    searches = [log.search for log in logs]
    split = (np.split(s.path_actions, s.path_lengths.cumsum()[:-1]) for s in searches)
    return [path.tolist() for paths in split for path in paths]


def without_padding(paths):
    return [path[path >= 0].tolist() for path in paths]


@pytest.fixture(scope="module")
def logs(all_players):
    return read_logs(all_players / "logs/games.parquet")


@pytest.fixture(scope="module")
def upstream(logs, tmp_path_factory):
    return write(tmp_path_factory.mktemp("upstream"), logs[:1], ["episodes", UPSTREAM])


@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_stacks_whether_streamed_or_not(all_players, upstream, logs, config):
    source = str(upstream if config == UPSTREAM else all_players)
    rows = datasets.load_dataset(source, config, split="train")
    stream = pong_mcts.load(source, config, streaming=True)
    size = min(len(rows), 40)
    arrays = rows.with_format("numpy")[:size]
    assert all(array.dtype != object for array in arrays.values())
    np.testing.assert_equal(next(stream.with_format("numpy").iter(size)), arrays)
    for each in (rows, stream):
        batch = next(iter(DataLoader(each.with_format("torch"), batch_size=size)))
        for name, array in arrays.items():
            is_image = isinstance(rows.features[name], datasets.Image)
            np.testing.assert_equal(
                np.asarray(batch[name]), np.moveaxis(array, -1, 1) if is_image else array
            )
    if "search_path" in arrays:
        held = [log for log in logs if log.plan.config == CONFIGS[config].games]
        paths = rows.with_format("numpy")["search_path"][:]
        assert paths.shape == (len(rows), 64) and without_padding(paths) == paths_of(held)


def test_datasets_of_other_searches_stack_with_each_other(all_players, short_games):
    parts = [pong_mcts.load(all_players, "medium"), pong_mcts.load(short_games)]
    rows = datasets.concatenate_datasets(parts).select(range(290, 310)).with_format("torch")
    (batch,) = DataLoader(rows, batch_size=20)
    assert batch["search_path"].shape == (20, 64)


def test_a_longer_path_widens_every_row_and_is_not_cut(logs, short_games, tmp_path):
    search = logs[1].search
    lengths = np.append(search.path_lengths[:-1], search.path_lengths[-1] + 70).astype(np.uint16)
    actions = np.append(search.path_actions, np.arange(70) % 6).astype(np.uint8)
    deep = replace(logs[1], search=replace(search, path_lengths=lengths, path_actions=actions))
    data = write(tmp_path / "data", [logs[0], deep], ["light"])
    rows = pong_mcts.load(data)
    (batch,) = DataLoader(rows.with_format("torch"), batch_size=300)
    assert batch["search_path"].shape == (300, 128)
    assert without_padding(batch["search_path"]) == paths_of([logs[0], deep])
    built = PongMCTS(config_name="light", logs=str(data / "logs/games.parquet"))
    assert next(iter(built.as_streaming_dataset("train")))["search_path"] == rows[0]["search_path"]
    assert pong_mcts.verify(data, workers=1).ok
    joined = datasets.concatenate_datasets([rows, pong_mcts.load(short_games, "light")])
    assert len(pong_mcts.collate_sequences([joined[299:300], joined[300:301]]).search_paths) == 2


@pytest.mark.parametrize(
    ("configs", "default", "snippets"),
    [
        (["light"], "light", 3),
        (["episodes", "replay"], "replay", 4),
        (["episodes"], "episodes", 1),
        (None, UPSTREAM, 2),
    ],
)
def test_the_cards_snippets_run_on_its_folder(
    logs, upstream, tmp_path, monkeypatch, configs, default, snippets
):
    monkeypatch.chdir(tmp_path)
    data, names = tmp_path / "data", {}
    write(data, [logs[0], logs[-1]], configs) if configs else data.symlink_to(upstream)
    blocks = re.findall(r"```python\n(.*?)```", (data / "README.md").read_text(), re.DOTALL)
    for block in blocks:
        exec(block, names)
    assert len(blocks) == snippets
    assert names["rows"].config_name == pong_mcts.load(data).config_name == default


def test_format_1_opens_verifies_and_keeps_its_hashes(logs, all_players, tmp_path):
    old = write(tmp_path / "old", logs[:2], ["light"], format_version=1)
    rows = pong_mcts.load(old), pong_mcts.load(all_players, "light")
    assert rows[0]["search_path"][:] == paths_of(logs[:2])
    assert pong_mcts.verify(old, workers=1).ok
    sizes = {"config": "light", "batch_size": 2, "window": 150}
    (first,), (second,) = (pong_mcts.make_loader(data, **sizes) for data in (old, all_players))
    assert torch.equal(first.search_paths, second.search_paths)
    # A state's hash of rows from `load()` was of format 1, and `load()` now gives format 2.
    for chosen in (range(300), range(21, 277), [*range(0, 150, 2), 151]):
        before, now = (open_games(each.select(chosen)) for each in rows)
        stored = before[0].places[0][0].sha256(before.columns)
        saved = hashlib.sha256(repr((stored, before.ids)).encode()).hexdigest()
        for games in (before, now):
            assert is_earlier_hash_of(saved, games, set(), {}, None)


def test_a_collection_begun_in_format_1_keeps_its_games(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out, options = tmp_path / "out", {"simulations": 2, "max_steps": 5, "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(build.FORMAT_VERSIONS, "dataset", 1)
        patch.setattr(build, "write_episodes", interrupt)
        pong_mcts.collect(out, 1, **options)
    assert json.loads((tmp_path / ".out.unfinished/settings.json").read_text())["format"] == 1
    monkeypatch.setattr("pong_mcts.game.play.BlockPlayer.__call__", None)
    pong_mcts.collect(out, 1, **options)
    assert pong_mcts.load(out).with_format("numpy")[:]["search_path"].shape == (5, 64)
