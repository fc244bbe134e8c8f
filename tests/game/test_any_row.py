"""Resetting to a dataset's rows, copying a game, and rewinding one."""

import copy
import json
import pickle
import shutil
from dataclasses import replace

import ale_py
import gymnasium
import numpy as np
import pytest
from ale_py import roms
from oracles import raw_game

import pong_mcts
from pong_mcts import make_env
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game import emulator
from pong_mcts.game.emulator import Pong, resize_screen
from pong_mcts.game.log import read_logs, write_logs
from pong_mcts.game.protocols import Start
from pong_mcts.ops.png import decode_png
from pong_mcts.spec import ASSETS


def raw_frames(log):
    start = log.plan.start
    return raw_game(start.seed, start.noops, start.protocol, log.actions.tolist())


def row(source, episode_id, step):
    return {"episode_id": episode_id, "step": step, "source": source}


def play(env, actions):
    return [env.step(action)[:4] for action in actions]


@pytest.fixture(scope="module")
def random_games(tmp_path_factory):
    """Random actions, so that a sticky frame nearly always matters."""
    out = tmp_path_factory.mktemp("random")
    pong_mcts.collect(out, 2, agent="random", max_steps=260, workers=1)
    return out, read_logs(out / "logs/games.parquet")


def test_sticky_actions_are_ales_own_through_long_games_and_restarts(monkeypatch):
    monkeypatch.setattr(emulator, "_FIRST_FRAMES", 16)  # So the draws are extended many times.
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", 2**31 - 1)
    ale.loadROM(str(roms.get_rom_path("pong")))
    game, rng = Pong(Start(2**31 - 1, 1, "sticky"), pixels=False), np.random.default_rng(0)
    for _ in range(2):
        ale.reset_game()
        ale.act(ale_py.Action.NOOP)
        for action in rng.integers(6, size=150).tolist():
            for _ in range(4):
                ale.act(ale.getMinimalActionSet()[action])
            game.step(action)
            assert np.array_equal(game.ram, ale.getRAM())
        game.restart(1)


def test_a_reused_emulator_keeps_nothing_of_its_last_game():
    actions = [2, 3, 5, 1] * 10
    frames = raw_game(7, 1, "sticky", actions)[0]
    game = Pong(Start(1, 9, "sticky"))
    for _ in range(100):
        game.step(4)
    emulator = game._ale
    del game
    game = Pong(Start(7, 1, "sticky"))
    assert game._ale is emulator is not Pong(game.start)._ale
    seen = [game.observation(), *(game.step(action) and game.observation() for action in actions)]
    assert np.array_equal(seen, frames)


@pytest.mark.slow
def test_every_row_has_its_stack_and_continues_as_on_the_raw_emulator(random_games):
    (source, logs), env = random_games, make_env(frame_stack=4)
    actions, (frames, rewards, _) = logs[1].actions, raw_frames(logs[1])
    for step in np.random.default_rng(0).permutation(len(actions)):
        stack, info = env.reset(options=row(source, 1, step))
        assert np.array_equal(stack, frames[np.arange(step - 3, step + 1).clip(0)]), step
        assert (info["episode_id"], info["step"]) == (1, step)
        for t in range(step, min(step + 3, len(actions))):
            stack, reward, *_ = env.step(actions[t])
            assert np.array_equal(stack[-1], frames[t + 1]) and reward == rewards[t], (step, t)


def test_a_row_of_the_release_plays_to_its_games_end_and_nothing_is_built(own_cache):
    log = read_logs(ASSETS / "replay.parquet")[0]
    env = make_env(render_mode="rgb_array")
    frame, _ = env.reset(options=row(None, log.plan.episode_id, len(log) - 100))
    assert np.array_equal(resize_screen(env.render()), frame)
    steps = play(env, log.actions[-100:])
    assert [terminated for _, _, terminated, _ in steps] == [False] * 99 + [True]
    assert np.array_equal(steps[-1][0], decode_png(log.final_frame))
    assert not own_cache.exists()


def test_a_seed_draws_other_sticky_actions_from_the_same_row(random_games):
    (source, logs), env = random_games, make_env()

    def future(seed):
        first, _ = env.reset(seed=seed, options=row(source, 0, 70))
        return first.tobytes(), np.stack(
            [s[0] for s in play(env, logs[0].actions[70:99])]
        ).tobytes()

    firsts, futures = zip(*map(future, [None, 1, 2, 2**40, 1, None]), strict=True)
    assert len(set(firsts)) == 1 and len(set(futures[:4])) == 4
    assert futures[4:] == (futures[1], futures[0])


def test_a_row_keeps_its_protocol_and_a_rewritten_folder_is_read_again(tmp_path):
    env, data = make_env("sticky"), tmp_path / "data"
    for protocol in ("small-paddle", "v4"):
        shutil.rmtree(data, ignore_errors=True)
        pong_mcts.collect(data, 1, agent="random", protocol=protocol, max_steps=40, workers=1)
        rows = pong_mcts.load(data).with_format("numpy")[25:]
        frame, info = env.reset(options=row(data, 0, 25))
        seen = [frame, *(step[0] for step in play(env, rows["action"][:-1]))]
        assert np.array_equal(seen, rows["observation"]) and info["protocol"] == protocol
    np.testing.assert_equal(env.reset(seed=1), (other := make_env("sticky")).reset(seed=1))
    np.testing.assert_equal(play(env, [2, 3] * 10), play(other, [2, 3] * 10))


def test_details_are_those_of_the_config(all_players):
    details = pong_mcts.load(all_players, "details").with_format("numpy")
    env = gymnasium.make(make_env(details=True).spec)
    actions = pong_mcts.load(all_players, "light")["action"]
    _, info = env.reset(options=row(all_players, 0, 5))
    for step in range(5, 150):
        wanted = details[step]
        names = wanted.keys() - {"prior", "action_values"}
        np.testing.assert_equal({n: info[n] for n in names}, {n: wanted[n] for n in names})
        info = env.step(actions[step])[4]
    assert make_env().reset(seed=0)[1].keys() == {"seed", "noops"}


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
@pytest.mark.parametrize("protocol", ["sticky", "small-paddles"])
def test_a_copy_at_any_step_goes_on_as_the_original_does(clone, protocol):
    spec = make_env(protocol, frame_stack=2, max_steps=80, render_mode="rgb_array").spec
    (env := clone(gymnasium.make(spec))).reset(seed=5)
    twin = env
    for action in np.random.default_rng(0).integers(6, size=80):
        twin = clone(twin)
        assert np.array_equal(twin.render(), env.render())
        np.testing.assert_equal(twin.step(action), env.step(action))
    with pytest.raises(UsageError, match="over"):
        (twin := clone(twin)).step(0)
    np.testing.assert_equal(twin.reset(), env.reset())


def test_rewinding_restores_the_observation_and_the_sticky_actions():
    actions = np.random.default_rng(1).integers(6, size=120).tolist()
    frames = raw_game(3, 2, "sticky", actions)[0]
    game, other, snapshots = Pong(Start(3, 2, "sticky")), Pong(Start(0, 9, "v4")), []
    for action in actions:
        snapshots.append(game.snapshot())
        game.step(action)
    for step in [*range(117, -1, -1), 50, 50]:
        other.rewind(snapshots[step])
        for t in range(step, step + 3):
            assert np.array_equal(other.observation(), frames[t]) and other.steps == t
            other.step(actions[t])
    with pytest.raises(UsageError, match="no checksum"):
        _ = other.checksum


def test_a_row_that_does_not_exist_is_refused_and_the_game_goes_on(random_games, tmp_path):
    (source, _), env = random_games, make_env(max_steps=200)
    env.reset(seed=0)
    twin = copy.deepcopy(env)
    for options, message in [
        (row(source, 2, 0), "no logged game 2. Its episode ids are 0 to 1"),
        (row(None, 999_999, 0), "bundled release has no logged game 999999"),
        (row(source, 0, 260), "step of game 0 .* from 0 to 259, got 260"),
        (row(source, 0, -1), "got -1"),
        (row(source, 0, 1.5), "got 1.5"),
        (row(source, "0", 1), "episode_id must be"),
        (row(source, 0, 200), "max_steps=200"),
        (row(tmp_path / "none", 0, 0), "does not exist"),
        (row([source], 0, 0), "got list"),
        ({"step": 3}, "takes the option `episode_id`"),
        ({"episode_id": 0, "noops": 3}, "not `noops`"),
    ]:
        with pytest.raises((UsageError, DataError), match=message):
            env.reset(options=options)
    np.testing.assert_equal(play(env, [2] * 5), play(twin, [2] * 5))


def test_damaged_logs_and_imported_data_are_refused(random_games, tmp_path):
    source, logs = random_games
    data = shutil.copytree(source, tmp_path / "damaged")
    write_logs(data / "logs/games.parquet", [replace(logs[0], actions=logs[1].actions)])
    with pytest.raises(DataError, match="Game 0 does not replay"):
        make_env().reset(options=row(data, 0, 3))
    data = shutil.copytree(source, tmp_path / "other")
    manifest = json.loads((data / "manifest.json").read_text()) | {"imported_sha256": "0"}
    (data / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataError, match=r"imported data.*cannot be replayed"):
        make_env().reset(options=row(data, 0, 3))
