import gzip
import sys

import ale_py
import cv2
import gymnasium
import minari
import numpy as np
import pytest
from safetensors.numpy import load_file

import pong_mcts
from pong_mcts.dataset.write import export
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import read_logs


def test_minari_loads_every_game_without_loss(short_games, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    pong_mcts.export(short_games, tmp_path / "pong/short/noisy-v0", "minari")
    dataset = minari.load_dataset("pong/short/noisy-v0")
    assert (dataset.total_episodes, dataset.total_steps, dataset.id) == (
        10,
        1300,
        "pong/short/noisy-v0",
    )

    hidden_states, frames = 1310 * 64 * 36 * 4, 1310 * 96 * 96 * 3
    size = (dataset.storage.data_path / "main_data.hdf5").stat().st_size
    assert size < hidden_states + frames / 20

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
    means = np.array([-604, 622]) / 30  # Of random play and of the expert, in 30 sticky games.
    assert minari.get_normalized_score(dataset, means) == pytest.approx([0, 1], abs=1e-3)


def unzipped(path):
    with gzip.open(path) as file:
        return np.load(file)


def gymnasium_steps(log):
    """Each frame before an action, and that action's reward, from Gymnasium's own wrapper."""
    start = log.plan.start
    raw = ale_py.AtariEnv("pong", frameskip=1, repeat_action_probability=0.25)
    env, ale = gymnasium.wrappers.AtariPreprocessing(raw, noop_max=0), raw.ale

    def reset(**_):
        ale.setInt("random_seed", start.seed)
        raw.load_game()
        ale.reset_game()
        for _ in range(start.noops):
            ale.act(ale_py.Action.NOOP)
        return None, {}

    raw.reset = reset
    frames, steps = [env.reset()[0]], [env.step(action) for action in log.actions]
    return (frames + [step[0] for step in steps])[:-1], [step[1] for step in steps]


def test_dqn_replay_has_gymnasiums_frames_in_dopamines_layout(all_players, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "CHECKPOINT_ROWS", 2 * 153 + 1)
    pong_mcts.export(all_players, tmp_path / "one", "dqn-replay", config="replay")
    logs = read_logs(all_players / "logs/games.parquet")[-2:]
    found = {path.name: unzipped(path) for path in (tmp_path / "one").iterdir()}

    wanted = {"observation": [], "action": [], "reward": [], "terminal": []}
    for log in logs:
        frames, rewards = gymnasium_steps(log)
        wanted["observation"] += [np.zeros((84, 84))] * 3 + frames
        wanted["action"] += [0, 0, 0, *log.actions]
        wanted["reward"] += [0, 0, 0, *rewards]
        wanted["terminal"] += [0] * 152 + [1]
    assert any(wanted["reward"])
    for (name, values), dtype in zip(wanted.items(), ("u1", "i4", "f4", "u1"), strict=True):
        stored = found.pop(f"$store$_{name}_ckpt.0.gz")
        np.testing.assert_array_equal(stored, np.array(values, dtype), strict=True)
    rest = {name: array.tolist() for name, array in found.items()}
    assert rest == {"add_count_ckpt.0.gz": 306, "invalid_range_ckpt.0.gz": [305, 306, 0, 1, 2]}

    monkeypatch.setattr(export, "CHECKPOINT_ROWS", 2 * 153)
    pong_mcts.export(all_players, tmp_path / "two", "dqn-replay", config="replay")
    second = unzipped(tmp_path / "two/$store$_action_ckpt.1.gz")
    assert second.tolist() == wanted["action"][153:]


def test_the_grey_resize_rounds_as_opencv_does():
    for screen in np.random.default_rng(0).integers(0, 256, (20, 210, 160), np.uint8):
        expected = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(export.resize_grey(screen), expected)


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
    with pytest.raises(UsageError, match=r"pip install 'pong-mcts\[minari\]'"):
        pong_mcts.export(data, new, "minari")
    (data / "default/test-00000.parquet").write_bytes(b"cut")
    with pytest.raises(DataError, match=r"test-00000\.parquet is damaged"):
        pong_mcts.export(data, new)
    assert sorted(tmp_path.iterdir()) == [data, mine] and mine.read_text() == "mine"
