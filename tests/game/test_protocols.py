import numpy as np
import pytest
from oracles import raw_game

import pong_mcts
from pong_mcts.game.objects import object_positions
from pong_mcts.game.protocols import PROTOCOLS


def frames_of(protocol, actions):
    env = pong_mcts.make_env(protocol)
    first, _ = env.reset(seed=3, options={"noops": 5})
    return np.stack([first, *(env.step(action)[0] for action in actions)])


def paddle_lengths(frame):
    return [(frame[16:88, column, 1] > 100).sum() for column in (10, 85)]


@pytest.mark.parametrize(
    ("protocol", "switches", "halved"),
    [
        ("small-opponent", (1, 0), [True, False]),
        ("small-paddle", (2, 0), [False, True]),
        ("small-paddles", (3, 0), [True, True]),
        ("whammy", (0, 1), [False, False]),
    ],
)
def test_a_variant_is_the_emulators_and_its_name_says_what_shows(protocol, switches, halved):
    actions = [0] * 25
    frames = frames_of(protocol, actions)
    assert np.array_equal(frames, raw_game(3, 5, "sticky", actions, *switches)[0])
    shares = np.divide(paddle_lengths(frames[22]), paddle_lengths(frames_of("sticky", actions)[22]))
    np.testing.assert_allclose(shares, np.where(halved, 0.5, 1), atol=0.15)


@pytest.mark.parametrize(
    ("protocol", "gains"), [("sticky", [True, True]), ("whammy", [False, True])]
)
def test_fire_at_the_hit_adds_speed_or_else_angle(protocol, gains):
    log = pong_mcts.evaluate(pong_mcts.load_agent(simulations=0), 1, protocol, max_steps=90).logs[0]
    speeds = []
    for held in ([0, 0, 2, 3, 2, 3], [1, 1, 4, 5, 4, 5]):
        env = pong_mcts.make_env(protocol)
        env.reset(seed=log.plan.start.seed, options={"noops": log.plan.start.noops})
        ball = object_positions(np.stack([env.step(held[action])[0] for action in log.actions]))[
            :, :2
        ]
        hit = np.nanargmax(ball[:, 0])
        speeds.append(  # Across, and up or down.
            np.median(abs(np.diff(ball[hit + 1 : hit + 8], axis=0)), axis=0)
        )
    assert (speeds[1] > 1.3 * speeds[0]).tolist() == gains


def test_collect_and_eval_take_a_variant(tmp_path, cli):
    pong_mcts.collect(tmp_path, 1, agent="random", protocol="small-paddle", max_steps=9, workers=1)
    assert pong_mcts.verify(tmp_path, workers=1).ok
    assert pong_mcts.load(tmp_path, "episodes")[0]["protocol"] == "small-paddle"
    _, out, _ = cli("eval", "random", "--protocol", "whammy", "--episodes", 1, "--max-steps", 5)
    assert "under whammy" in out and "no normalised score" in out
    assert PROTOCOLS["whammy"].normalised(0) == pytest.approx(100 * 20.13 / (20.13 + 20.73))
