"""Each method learns a problem whose answer is known: move towards the ball, in games of one step.

The data's player is wrong more often than right, so copying its actions fails.
"""

import datasets
import numpy as np
import pytest

import pong_mcts
from pong_mcts.train.methods import METHODS

RIGHT = np.array([2, 3])
FRAMES = np.full((2, 96, 96, 3), 72, np.uint8)
FRAMES[0, 24:30, 44:52] = FRAMES[1, 72:78, 44:52] = 236
SETTINGS = {
    "bc": {"steps": 15},
    "filtered-bc": {"steps": 15, "share": 0.3},
    "pc": {"steps": 20},
    "impala": {"steps": 30, "rollout": 1},
    "cql": {"alpha": 0.02},
    "dt": {"steps": 150, "context": 1, "width": 32, "layers": 1},
    "muzero": {"steps": 100, "simulations": 8, "batch": 40, "cloning": 0.1, "ema_rate": 0.5}
    | {"threshold": 0, "correction": 1, "policy_weight": 1, "value_weight": 10},
}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*scoreboard")]


@pytest.fixture(scope="module")
def problem():
    games = np.arange(41)
    sides, won = games % 2, games % 5 < 2
    counts = np.eye(6, dtype=np.int32)[RIGHT[sides]] * 9
    columns = {
        "observation": FRAMES[sides],
        "action": np.where(won, RIGHT[sides], RIGHT[1 - sides]),
        "reward": np.where(won, 1.0, -1.0),
        "terminated": games >= 0,
        "truncated": games < 0,
        "episode_id": games,
        "step": 0 * games,
        "behaviour_logprob": np.log(np.where(won, 0.4, 0.6)),
        "visit_counts": counts,
        "search_path": np.tile(RIGHT[sides, None], 8).astype(np.int8),
        "hidden_state": np.ones((41, 64, 6, 6), np.float32)
        * sides[:, None, None, None].astype("f"),
    }
    return datasets.Dataset.from_dict(columns)


def choices(run):
    stacks = np.repeat(FRAMES[:, None], 4, axis=1)
    return pong_mcts.load_agent(run).act(stacks, [None, None]).probabilities.argmax(1)


@pytest.mark.parametrize("name", sorted({*METHODS} - {"dyna"}))  # It needs rallies.
def test_it_learns_to_move_towards_the_ball(name, problem, tmp_path):
    pong_mcts.fit(
        name, problem, out=tmp_path, **{"steps": 60, "batch": 20} | SETTINGS.get(name, {})
    )
    assert choices(tmp_path).tolist() == RIGHT.tolist()


@pytest.mark.parametrize(
    ("name", "settings"), [("bc", {"labels": "action"}), ("bcq", {"threshold": 1})]
)
def test_cloning_the_actions_does_not(name, settings, problem, tmp_path):
    pong_mcts.fit(name, problem, out=tmp_path, steps=30, batch=40, **settings)
    assert choices(tmp_path).tolist() == RIGHT[::-1].tolist()
