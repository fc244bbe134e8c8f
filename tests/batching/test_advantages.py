"""`advantages` compares a root value with the return that it estimates."""

from functools import partial

import numpy as np
import pytest

import pong_mcts
from pong_mcts import RecordData, collate_records, collate_sequences, collate_steps, make_loader
from pong_mcts.dataset.configs import bundled_games
from pong_mcts.train.methods.self_taught import SelfTaught


def literally(rewards, values, discount):
    """To the next point; failing that, to the last step's own value."""
    last, found = len(rewards) - 1, []
    for t in range(len(rewards)):
        end = next((k for k in range(t, last) if rewards[k]), last)
        found.append(discount ** (end - t) * (rewards[end] or values[end]) - values[t])
    return pytest.approx(found, abs=1e-5)


def test_every_route_gives_them_whatever_the_scores_use(whole_games):
    rows = pong_mcts.load(whole_games, "light").select(range(300))
    rewards, values = rows["reward"][:], rows["root_value"][:]
    assert any(rewards) and not rewards[-1]
    expected = literally(rewards, values, 0.995)
    for options in ({}, {"discount": 0.5}, {"discount": 1, "stop_at_points": True}):
        (batch,) = make_loader(rows, batch_size=99, window=32, shuffle=False, **options)
        assert batch.labels.advantages == expected
    assert collate_sequences([rows[:]], discount=0.5).labels.advantages == expected
    assert collate_records([RecordData.from_window(rows[:])]).labels.advantages == expected
    alone = collate_steps(rows[:])
    assert alone.labels.advantages == [] and "advantages" not in alone["labels"]
    assert not alone.labels.advantage_mask.any()
    (singles,) = make_loader(rows, batch_size=300, window=1, shuffle=False)
    assert singles.labels.advantages == expected


def released_rows(config, index):
    """A game's first root values, with blank frames and a point at the end."""
    log = bundled_games([config])[index]
    rows = {"observation": np.zeros((9, 96, 96, 3), np.uint8), "action": log.actions[:9]}
    rows |= {"episode_id": [log.plan.episode_id] * 9, "step": np.arange(9)}
    return log, rows | {"reward": [0] * 8 + [1], "root_value": log.search.root_values[:9]}


@pytest.mark.parametrize(("config", "index"), [("medium", 3), ("replay", 0), ("replay", -1)])
def test_the_releases_rows_are_known_by_their_values(config, index):
    log, rows = released_rows(config, index)
    method, discount = SelfTaught(), 0.98
    if config == "replay":
        rounds = int(log.created_at_steps[0]) // method.updates
        discount = method.discount_at(rounds * method.steps_per_batch())
    values = rows["root_value"].astype(float)
    expected = partial(literally, rows["reward"])
    assert collate_sequences([rows]).labels.advantages == expected(values, discount)
    rounded = values + np.eye(9)[2] / 1024  # As when `label` runs the same search again.
    again = collate_sequences([rows | {"root_value": rounded}])
    assert again.labels.advantages == expected(rounded, discount)
    relabelled = rows | {"root_value": values / 2}
    assert collate_sequences([relabelled]).labels.advantages == expected(values / 2, 0.995)


def test_a_folder_brings_its_players_discount(tmp_path):
    agent = pong_mcts.load_agent("medium", simulations=2)
    pong_mcts.collect(tmp_path / "data", 1, agent=agent, max_steps=12, workers=1)
    for options, discount in ({}, 0.98), ({"root_discount": 0.5}, 0.5):
        (batch,) = make_loader(tmp_path / "data", batch_size=1, window=12, **options)
        expected = literally(batch.rewards[0].tolist(), batch.root_values[0].tolist(), discount)
        assert batch.labels.advantages == expected
