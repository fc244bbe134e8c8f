import io
import json
import pickle
import zipfile

import cv2
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_torch

import pong_mcts
from pong_mcts.dataset.builder import PongMCTS
from pong_mcts.dataset.configs import games_of
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import read_logs
from pong_mcts.game.points import find_games
from pong_mcts.game.replay import replay
from pong_mcts.spec import RELEASE_LOGS

ABSENT = ["behaviour_logprob", "visit_counts", "root_value", "search_path"]


@pytest.fixture(scope="module")
def exported(short_games, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "mes parties é.safetensors"
    pong_mcts.export(short_games, path)
    return path


@pytest.fixture(scope="module")
def arrays(exported):
    """The first 40 rows. Hidden states are rounded so that every float type holds them."""
    found = {key: value[:40] for key, value in load_file(exported).items()}
    return found | {"hidden_state": found["hidden_state"].round().clip(0, 100)}


def rows_of(folder, config="default", split="train"):
    return pong_mcts.load(folder, config, split).with_format("numpy")[:]


@pytest.mark.slow
def test_whole_games_come_back_with_exact_rewards_and_boundaries(cli, whole_games, tmp_path):
    file, folder = tmp_path / "games.safetensors", tmp_path / "imported"
    assert cli("export", whole_games, file, "--config", "light")[0] == 0
    code, out, _ = cli("import", file, folder, "--json")
    assert (code, json.loads(out)["configs"]["default"]["absent"]) == (0, ["hidden_state", *ABSENT])
    for config in ("light", "episodes"):
        found, true = rows_of(folder, config), rows_of(whole_games, config)
        np.testing.assert_equal(found, {name: true[name] for name in found})
    assert rows_of(folder)["terminated"].sum() == 2
    assert pong_mcts.verify(folder).ok


@pytest.mark.parametrize("interpolation", [None, cv2.INTER_AREA])
@pytest.mark.slow
def test_the_scoreboard_gives_the_emulators_rewards_for_both_sides(interpolation):
    logs = games_of("mixed", read_logs(RELEASE_LOGS))["test"][-3:]

    def look(game):
        return cv2.resize(game.screen(), (96, 96), interpolation=interpolation)

    played = [list(replay(log, look if interpolation else Pong.observation)) for log in logs]
    games = find_games(np.stack([frame for frame, _ in steps]) for steps in played)
    rewards = [outcome.reward for steps in played for _, outcome in steps]
    assert [(len(game), game.terminated) for game in games] == [(len(log), True) for log in logs]
    assert {row: r for game in games for row, r in game.points.items()} == {
        row: reward for row, reward in enumerate(rewards) if reward
    }


def test_cut_games_and_hidden_states_survive_a_round_trip(short_games, exported, tmp_path):
    stored = load_file(exported)
    assert {key: (value.dtype.name, value.shape) for key, value in stored.items()} == {
        "obs": ("uint8", (1300, 96, 96, 3)),
        "actions": ("int64", (1300,)),
        "hidden_state": ("float32", (1300, 64, 6, 6)),
    }
    np.testing.assert_equal(stored["obs"][-130:], rows_of(short_games, split="test")["observation"])
    pong_mcts.import_file(exported, tmp_path / "in")
    for split in ("train", "validation", "test"):
        found, true = rows_of(tmp_path / "in", split=split), rows_of(short_games, split=split)
        for name in ("hidden_state", "episode_id", "step", "truncated", "terminated"):
            np.testing.assert_equal(found[name], true[name])
    pong_mcts.export(tmp_path / "in", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == exported.read_bytes()


def save_bfloat16(arrays, path):
    tensors = {key: torch.tensor(value) for key, value in arrays.items()}
    save_torch(tensors | {"hidden_state": tensors["hidden_state"].bfloat16()}, path)


def save_npz(save):
    def write(arrays, path):
        with open(path, "wb") as file:
            save(file, **arrays)

    return write


@pytest.mark.parametrize(
    ("change", "save"),
    [
        (lambda a: {"observation": a.pop("obs"), "action": a.pop("actions")} | a, save_file),
        (lambda a: a | {"obs": a["obs"].transpose(0, 3, 1, 2).copy()}, save_file),
        (lambda a: a | {"obs": a["obs"].astype(np.float32)}, save_file),
        (lambda a: a | {"actions": a["actions"].astype(np.int32)[:, None]}, save_file),
        (lambda a: a | {"hidden_state": a["hidden_state"].astype(np.float16)}, save_file),
        (lambda a: a | {"hidden_state": a["hidden_state"].transpose(0, 2, 3, 1).copy()}, save_file),
        (lambda a: {key: value[None] for key, value in a.items()}, save_file),
        (lambda a: {key: value[:, None] for key, value in a.items()}, save_file),
        (lambda a: a, save_bfloat16),
        (lambda a: a | {"actions": a["actions"].astype(">i4")}, save_npz(np.savez)),
        (lambda a: a | {"notes": np.array([{}])}, save_npz(np.savez_compressed)),
    ],
)
def test_other_spellings_give_the_same_rows(arrays, tmp_path, change, save):
    save(change(dict(arrays)), tmp_path / "file")
    pong_mcts.import_file(tmp_path / "file", tmp_path / "out")
    rows = rows_of(tmp_path / "out")
    np.testing.assert_equal(
        [rows[name] for name in ("observation", "action", "hidden_state")],
        [arrays[key] for key in ("obs", "actions", "hidden_state")],
    )


def test_without_a_readable_scoreboard_nothing_is_invented_and_cloning_runs(cli, arrays, tmp_path):
    frames = arrays["obs"].copy()
    frames[:, :11] = 0
    save_file({"obs": frames, "actions": arrays["actions"]}, tmp_path / "file")
    code, out, said = cli("import", tmp_path / "file", tmp_path / "out")
    assert code == 0 and "scoreboard cannot be read" in said and "episodes" not in out
    assert list(rows_of(tmp_path / "out")) == ["observation", "action"]
    code, out, said = cli("train", "bc", tmp_path / "out", "--out", tmp_path / "run", "--steps", 2)
    assert code == 0 and "boundaries are unknown" in said
    assert cli("view", tmp_path / "out", "--out", tmp_path / "page.html")[0] == 0
    assert "final frame" in cli("export", tmp_path / "out", tmp_path / "m", "--format", "minari")[2]
    assert "no logs" in cli("export", tmp_path / "out", tmp_path / "d", "--format", "dqn-replay")[2]


@pytest.mark.parametrize("config", ["default", "episodes"])
def test_the_builder_takes_such_a_file(arrays, tmp_path, config):
    save_file(arrays, tmp_path / "file")
    pong_mcts.import_file(tmp_path / "file", tmp_path / "out")
    builder = PongMCTS(config_name=config, file=str(tmp_path / "file"), cache_dir=str(tmp_path))
    builder.download_and_prepare()
    built = builder.as_dataset("train").with_format("numpy")[:]
    np.testing.assert_equal(built, rows_of(tmp_path / "out", config))


def changed(**changes):
    def write(arrays, path):
        new = arrays | {key: change(arrays) for key, change in changes.items()}
        save_file({key: value for key, value in new.items() if value is not None}, path)

    return write


def cut(save):
    def write(arrays, path):
        save(arrays, path)
        path.write_bytes(path.read_bytes()[:-1000])

    return write


def header(shape, size):
    text = json.dumps({"obs": {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}}).encode()
    return lambda _, path: path.write_bytes(len(text).to_bytes(8, "little") + text)


def absurd_npz(_, path):
    member = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 96, 96, 3)}
    np.lib.format.write_array_header_1_0(member, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("obs.npy", member.getvalue())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda a, p: None, "does not exist"),
        (lambda a, p: p.write_bytes(b""), "is empty"),
        (lambda a, p: p.write_text("<html>Not found</html>"), "neither safetensors nor"),
        (lambda a, p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda a, p: p.write_bytes(pickle.dumps(a)), "pickle"),
        (torch.save, "pickle"),
        (lambda a, p: save_npz(np.savez)(a | {"obs": np.array([{}])}, p), "pickle"),
        (cut(save_file), "cut off"),
        (cut(save_npz(np.savez)), "cut off"),
        (lambda a, p: p.write_bytes((2**60).to_bytes(8, "little") + b"{}"), "header claims"),
        (lambda a, p: p.write_bytes((2).to_bytes(8, "little") + b"{]"), "header is damaged"),
        (header([10**12, 96, 96, 3], 5), "header claims"),
        (header([10**12, 96, 96, 3], 10**12 * 27648), "header claims"),
        (absurd_npz, "header claims"),
        (lambda a, p: save_torch({"obs": torch.zeros(1, dtype=torch.float8_e5m2)}, p), "F8_E5M2"),
        (changed(actions=lambda a: a["actions"][1:]), "unequal lengths"),
        (changed(actions=lambda a: None), "no key 'actions'"),
        (changed(action=lambda a: a["actions"]), "ambiguous"),
        (changed(actions=lambda a: a["actions"] * 0 + 6), "6 in row 0"),
        (changed(actions=lambda a: a["actions"] * np.nan), "NaN in row 0"),
        (changed(hidden_state=lambda a: a["hidden_state"] * np.nan), "NaN in row 0"),
        (changed(obs=lambda a: a["obs"] / 255), "scaled is ambiguous"),
        (changed(obs=lambda a: a["obs"].reshape(10, 4, 96, 96, 3)), "axes is time"),
        (changed(obs=lambda a: a["obs"][:, :84, :84].copy()), "[40, 84, 84, 3]"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_output(cli, arrays, tmp_path, write, message):
    write(arrays, tmp_path / "file")
    code, out, error = cli("import", tmp_path / "file", tmp_path / "out")
    assert (code, out) == (1, "")
    assert message in error and "\n" not in error
    assert {path.name for path in tmp_path.iterdir()} <= {"file"}


def test_frames_in_opencvs_order_are_turned_to_rgb(short_games, tmp_path, capsys):
    rows = pong_mcts.load(short_games, "light", "test").with_format("numpy")[:]
    np.savez(tmp_path / "bgr.npz", obs=rows["observation"][..., ::-1], actions=rows["action"])
    pong_mcts.import_file(tmp_path / "bgr.npz", tmp_path / "out")
    assert "BGR" in capsys.readouterr().err
    found = pong_mcts.load(tmp_path / "out").with_format("numpy")[:]
    np.testing.assert_equal(*([r["observation"], r["reward"]] for r in (found, rows)))
