import json
import sys

import minari
import numpy as np
import pytest
from oracles import ROOT
from safetensors.numpy import load_file

import pong_mcts
from pong_mcts.errors import DataError, UsageError


def test_minari_loads_every_game_without_loss(short_games, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    pong_mcts.export(short_games, tmp_path / "pong/short/noisy-v0", "minari")
    dataset = minari.load_dataset("pong/short/noisy-v0")
    assert (dataset.total_episodes, dataset.total_steps, dataset.id) == (
        10,
        1300,
        "pong/short/noisy-v0",
    )

    about = dataset.storage.metadata
    assert about["author"] == {f"Recorded with pong-mcts {pong_mcts.__version__}"}
    assert about["algorithm_name"].endswith("MCTS agent `expert`; epsilon 0.2")
    assert about["requirements"][0].startswith("pong-mcts>=") and "author_email" not in about
    assert list(minari.list_local_datasets()) == ["pong/short/noisy-v0"]
    assert minari.namespace.list_local_namespaces() == ["pong", "pong/short"]
    game, rows = dataset[9], pong_mcts.load(short_games, split="test").with_format("numpy")[:]
    final = np.asarray(pong_mcts.load(short_games, "episodes")[9]["final_frame"])
    np.testing.assert_equal(game.observations, np.concatenate([rows["observation"], final[None]]))
    np.testing.assert_equal(
        [game.actions, game.rewards, game.terminations, game.truncations],
        [rows[name] for name in ("action", "reward", "terminated", "truncated")],
    )
    names = "behaviour_logprob", "visit_counts", "root_value", "hidden_state"
    np.testing.assert_equal({k: v[:-1] for k, v in game.infos.items()}, {k: rows[k] for k in names})
    assert np.isnan(game.infos["root_value"][130]) and not game.infos["visit_counts"][130].any()

    env, (started,) = dataset.recover_environment(), dataset.storage.get_episode_metadata([9])
    seen = [env.reset(seed=started["seed"], options=started["options"])[0]]
    np.testing.assert_equal(seen + [env.step(a)[0] for a in game.actions], game.observations)
    ends = [ROOT / f"results/baselines/{name}.sticky.0.json" for name in ("random", "expert")]
    means = np.array([np.mean(json.loads(end.read_text())["returns"]) for end in ends])
    assert minari.get_normalized_score(dataset, means) == pytest.approx([0, 1], abs=1e-3)


def test_one_split_of_one_config(short_games, tmp_path):
    pong_mcts.export(short_games, tmp_path / "file", config="light", split="validation")
    rows = pong_mcts.load(short_games, "light", "validation").with_format("numpy")[:]
    expected = {"obs": rows["observation"], "actions": rows["action"]}
    np.testing.assert_equal(load_file(tmp_path / "file"), expected)


def test_mistakes_leave_everything_as_it_was(copy_of_short_games, tmp_path, monkeypatch):
    data, mine, new = copy_of_short_games, tmp_path / "mine", tmp_path / "new"
    mine.write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        pong_mcts.export(data, mine)
    with pytest.raises(UsageError, match="safetensors, minari"):
        pong_mcts.export(data, new, "hdf5")
    with pytest.raises(UsageError, match=r"config 'episodes'.*default, light"):
        pong_mcts.export(data, new, config="episodes")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[minari\]'"):
        pong_mcts.export(data, new, "minari")
    (data / "default/test-00000.parquet").write_bytes(b"cut")
    with pytest.raises(DataError, match=r"test-00000\.parquet is damaged"):
        pong_mcts.export(data, new)
    assert sorted(tmp_path.iterdir()) == [data, mine] and mine.read_text() == "mine"
