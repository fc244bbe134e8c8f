import json
from pathlib import Path

import pong_mcts


def entries(cli, *options):
    code, out, error = cli("cache", *options, "--json")
    assert code == 0, error
    return json.loads(out)["entries"]


def test_entries_have_names_and_sizes(cli, short_games, own_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path / "hub")
    for repo, text in ("ours", (short_games / "manifest.json").read_text()), ("theirs", "{}"):
        (folder := tmp_path / f"hub/datasets--a--{repo}/snapshots/0").mkdir(parents=True)
        (folder / "manifest.json").write_text(text)
    pong_mcts.make_loader(short_games, split="test", batch_size=1, window=1)
    pong_mcts.load(short_games, "light", "test")

    store, loaded, downloaded = found = entries(cli)
    assert store["name"] == f"frames of 1 game(s): config default, test, in {short_games.resolve()}"
    assert loaded["name"].startswith("light-test-") and downloaded["name"] == "datasets--a--ours"
    text = cli("cache")[1]
    for entry in found:
        files = filter(Path.is_file, Path(entry["path"]).rglob("*"))
        assert entry["bytes"] == sum(file.stat().st_size for file in files) > 0
        assert entry["name"] in text
    assert entries(cli, "--clear") == [loaded, downloaded]


def test_pruning_deletes_only_older_formats(cli, short_games, own_cache):
    store = pong_mcts.make_loader(short_games, split="test", batch_size=1, window=1).store
    older = [own_cache / "frames-3" / ("a" * 64), own_cache / f"release/0-{'a' * 16}/light"]
    kept = [own_cache / "frames-9" / ("a" * 64), own_cache / "frames-3/mine"]
    for folder in older + kept:
        folder.mkdir(parents=True)
        (folder / "data").write_text("12345")
    assert cli("cache")[1].count("older format") == 2
    assert json.loads(cli("cache", "--prune", "--json")[1])["freed"] == 10
    assert not any(map(Path.exists, older)) and all(map(Path.exists, kept + store.folders))


def test_a_filled_cache_serves_a_tasks_loaders(cli, small_tasks, own_cache, monkeypatch):
    code, _, error = cli("cache", "--fill", "expert-small", "--fill", "hard")
    assert code and "Unknown task" in error and not list(own_cache.glob("frames-*"))
    found = entries(cli, "--fill", "expert-small", "--hidden-states", "--workers", 1)
    assert any("hidden_state of" in e["name"] and "task expert-small" in e["name"] for e in found)
    monkeypatch.setattr("pong_mcts.batching.frame_store._fill", None)
    loader = pong_mcts.make_loader(task="expert-small", batch_size=1, window=1, hidden_states=True)
    assert next(iter(loader)).hidden_states.any()
