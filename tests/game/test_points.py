"""The scoreboard and the points, read from frames, against the emulator's RAM and rewards."""

import numpy as np
import pytest
from oracles import run_python

from pong_mcts.dataset.configs import bundled_games
from pong_mcts.game.points import UnreadableError, find_games, find_points, read_scoreboards
from pong_mcts.game.replay import replay


@pytest.fixture(scope="module")
def game():
    """Both sides score often, and at step 851 the ball meets a wall as it leaves the court."""
    (log,) = (log for log in bundled_games(["replay"]) if log.plan.episode_id == 2020)
    seen, outcomes = zip(*replay(log, lambda pong: (pong.observation(), pong.ram)), strict=True)
    frames, ram = map(np.array, zip(*seen, strict=True))
    return frames, ram[:, [13, 14]], np.array([outcome.reward for outcome in outcomes])


def test_a_scoreboard_stands_for_the_score_in_the_ram(game):
    frames, scores, rewards = game
    settled = np.roll(rewards, 1) == 0
    settled[0] = False  # The frame after a reset has no scoreboard.
    boards, scores = read_scoreboards(frames)[settled], scores[settled]
    pairs = np.unique(np.column_stack([boards, scores]), axis=0)
    assert len(pairs) == len({*boards}) == len(np.unique(scores, axis=0)) > 21


def test_points_are_exact_without_the_rewards(game):
    frames, _, rewards = game
    points = find_points(np.zeros(len(frames)), read_scoreboards(frames), frames.__getitem__)
    assert rewards[851] and np.array_equal(points, rewards != 0)


def test_games_are_found_in_frames_that_were_rounded_differently(game):
    frames, _, rewards = game
    noise = np.random.default_rng(0).integers(-1, 2, (50, *frames.shape[1:]), np.int8)
    parts = np.array_split(frames, 50)
    (found,) = find_games((part + noise[: len(part)]).astype(np.uint8) for part in parts)
    assert found.terminated and found.points == {t: r for t, r in enumerate(rewards) if r}


def test_a_game_that_starts_or_is_cut_anywhere_keeps_its_points(game):
    frames, _, rewards = game
    point = np.flatnonzero(rewards)[3]
    for first, end in [(point + k, point + 90) for k in range(-1, 4)] + [
        (point - 40, point + k) for k in range(5)
    ]:
        (found,) = find_games([frames[first:end]])
        assert found.points == {t: r for t, r in enumerate(rewards[first:end]) if r}, (first, end)
        assert not found.terminated


def test_frames_with_a_rally_left_out_are_refused(game):
    frames, _, rewards = game
    first, _, third = np.flatnonzero(rewards)[:3]
    with pytest.raises(UnreadableError, match="the score jumps"):
        find_games([frames[:first], frames[third + 2 : third + 40]])


def test_finding_points_needs_neither_the_emulator_nor_torch():
    loaded = run_python("import sys, pong_mcts.game.points; print(*sys.modules)").split()
    assert not {"ale_py", "torch"} & {*loaded}
