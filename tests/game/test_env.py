import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from oracles import raw_game, run_python

import pong_mcts
from pong_mcts import make_env
from pong_mcts.errors import UsageError
from pong_mcts.game.protocols import PROTOCOLS


@pytest.mark.parametrize(
    "options", [{}, {"protocol": "v4", "frame_stack": 3, "render_mode": "rgb_array"}]
)
def test_gymnasiums_checker_passes_it_and_its_spec_makes_it_again(options):
    env = make_env(**options)
    check_env(env)
    again = gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    np.testing.assert_equal(again.reset(seed=5), env.reset(seed=5))


def test_a_row_of_episodes_replays_to_the_datasets_pixels(short_games):
    game = pong_mcts.load(short_games, "episodes")[9]
    rows = pong_mcts.load(short_games, "light", "test").with_format("numpy")[:]
    env = make_env(game["protocol"], max_steps=game["length"], frame_stack=2)
    first, _ = env.reset(seed=game["seed"], options={"noops": game["noops"]})
    stacks, *outcomes, _ = zip(*map(env.step, rows["action"]), strict=True)
    frames = np.concatenate([rows["observation"], np.asarray(game["final_frame"])[None]])
    np.testing.assert_equal(first, frames[[0, 0]])
    np.testing.assert_equal(np.stack(stacks), np.stack([frames[:-1], frames[1:]], axis=1))
    np.testing.assert_equal(
        outcomes, [rows[name] for name in ("reward", "terminated", "truncated")]
    )


@pytest.mark.parametrize("protocol", ["v4", "sticky"])
def test_a_start_that_it_draws_replays_on_the_raw_emulator(protocol):
    env, actions = make_env(protocol), np.random.default_rng(0).integers(6, size=100).tolist()
    _, first = env.reset(seed=2**32 - 1)
    seen, info = env.reset()
    assert info != first
    frames, rewards, _ = raw_game(info["seed"], info["noops"], protocol, actions)
    steps = [env.step(action) for action in actions]
    assert np.abs(np.stack([seen, *(s[0] for s in steps)]).astype(int) - frames).max() <= 1
    assert [step[1] for step in steps] == rewards


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_vector_of_them_plays_the_games_that_single_ones_do(mode):
    envs = gymnasium.make_vec(make_env(max_steps=30).spec, 2, mode)
    envs.reset(seed=3)
    for _ in range(30):
        frames, _, terminated, truncated, _ = envs.step(np.array([0, 2]))
    assert not envs.step(np.array([0, 0]))[3].any()
    envs.close()
    (env := make_env()).reset(seed=4)
    np.testing.assert_equal([env.step(2)[0] for _ in range(30)][-1], frames[1])
    assert truncated.all() and not terminated.any()


def test_stable_baselines3_trains_in_it():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_checker import check_env as check_for_them

    check_for_them(make_env())
    model = PPO("CnnPolicy", make_env(max_steps=10), n_steps=16, batch_size=16, n_epochs=1, seed=0)
    assert [game["l"] for game in model.learn(32).ep_info_buffer] == [10] * 3
    played = pong_mcts.evaluate(lambda frame: model.predict(frame)[0], 1, max_steps=5)
    assert played.lengths == [5]


def test_it_needs_no_registered_game_and_no_torch():
    code = """
import sys, gymnasium, pong_mcts
env = pong_mcts.make_env()
gymnasium.registry.clear()
print(gymnasium.make(env.spec).reset(seed=0)[0].shape, "torch" in sys.modules)
"""
    assert run_python(code).strip() == "(96, 96, 3) False"


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, pong_mcts",
        "import pong_mcts; assert find_spec('gymnasium') and 'numpy' not in sys.modules",
    ],
)
def test_each_protocol_has_an_id_whichever_is_imported_first(imports):
    code = f"""
import sys
from importlib.util import find_spec
{imports}
import gymnasium
env = gymnasium.make("pong_mcts/Pong-v4-v0", frame_stack=2)
print(env.protocol, len(env.reset()[0]), *(id for id in gymnasium.registry if "pong_mcts" in id))
"""
    ids = [make_env(protocol).spec.id for protocol in PROTOCOLS]
    assert run_python(code).split() == ["v4", "2", *ids]


def test_no_emulator_is_left_at_exit_even_if_the_modules_are_never_freed():
    code = """
import ctypes, pong_mcts
from pong_mcts.game import emulator, replay
pong_mcts.make_env().reset(options={"episode_id": 0, "step": 30})
ctypes.pythonapi.Py_IncRef(ctypes.py_object([vars(emulator), vars(replay)]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "leaked" not in done.stderr


def test_mistakes_are_named():
    env = make_env(max_steps=1)
    for mistake, message in [
        (lambda: env.step(0), "Call `reset`"),
        (lambda: env.reset(options={"noop": 3}), "Unknown option 'noop'"),
        (lambda: env.reset(options={"noops": 31}), "noops must be"),
        (lambda: env.reset() and env.step(1.5), "action must be.*1.5"),
        (lambda: env.step(0) and env.step(0), "game is over"),
        (lambda: make_env("v5"), "Unknown protocol"),
        (lambda: make_env(render_mode="ansi"), "Unknown render_mode"),
    ]:
        with pytest.raises(UsageError, match=message):
            mistake()
