import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import raw_game

from pong_mcts import evaluate, load_agent
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.agent import Agent, Decision
from pong_mcts.game.emulator import Pong, Screens, Tiles, resize_screen
from pong_mcts.game.log import Plan, read_logs, write_logs
from pong_mcts.game.play import BlockPlayer, draw_starts
from pong_mcts.game.protocols import Start
from pong_mcts.game.replay import replay, replay_in_chunks


@pytest.fixture(scope="module")
def lost_game():
    return evaluate(load_agent("random"), 1, "sticky").logs[0]


@given(st.integers(0, 2**32))
def test_resize_is_opencvs_area_resize(seed):
    screen = np.random.default_rng(seed).integers(256, size=(210, 160, 3), dtype=np.uint8)
    expected = cv2.resize(screen, (96, 96), interpolation=cv2.INTER_AREA)
    assert np.abs(resize_screen(screen).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("protocol", "noops"), [("v4", 1), ("sticky", 30)])
def test_a_game_is_the_raw_emulators(protocol, noops):
    actions = np.random.default_rng(0).integers(6, size=200).tolist()
    frames, rewards, _ = raw_game(5, noops, protocol, actions)
    game = Pong(Start(5, noops, protocol))
    for t, action in enumerate(actions):
        assert np.abs(game.observation().astype(int) - frames[t]).max() <= 1
        assert game.step(action).reward == rewards[t]
    assert any(rewards)


def test_only_sticky_games_depend_on_the_seed():
    def checksum(seed, protocol):
        game = Pong(Start(seed, 3, protocol))
        for t in range(60):
            game.step(2 + t % 2)
        return game.checksum

    assert checksum(1, "v4") == checksum(2, "v4")
    assert checksum(1, "sticky") == checksum(1, "sticky") != checksum(2, "sticky")


def test_truncation_is_not_termination(lost_game):
    outcomes = [outcome for _, outcome in replay(lost_game)]
    assert [o.terminated for o in outcomes] == [False] * (len(outcomes) - 1) + [True]
    assert not any(o.truncated for o in outcomes)
    assert sum(o.reward == -1 for o in outcomes) == 21

    game = Pong(Start(0, 1, "v4"), max_steps=2)
    assert [game.step(0)[1:] for _ in range(2)] == [(False, False), (False, True)]
    with pytest.raises(UsageError, match="over"):
        game.step(0)


def test_a_changed_action_does_not_replay(lost_game):
    actions = lost_game.actions.copy()
    actions[100] = 2 if actions[100] != 2 else 3
    with pytest.raises(DataError, match="does not replay"):
        list(replay(replace(lost_game, actions=actions)))


def test_logs_survive_a_file(tmp_path):
    logs = evaluate(load_agent("expert", simulations=5), 2, max_steps=30).logs
    write_logs(tmp_path / "logs.parquet", logs)
    for before, after in zip(logs, read_logs(tmp_path / "logs.parquet"), strict=True):
        np.testing.assert_equal(vars(before.search), vars(after.search))
        np.testing.assert_equal(vars(before) | {"search": 0}, vars(after) | {"search": 0})


def test_damaged_and_newer_logs_are_refused(tmp_path, lost_game):
    path = tmp_path / "logs.parquet"
    write_logs(path, [lost_game])
    table, whole = pq.read_table(path), path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(DataError, match="damaged"):
        read_logs(path)
    pq.write_table(table.replace_schema_metadata({"pong_mcts_game_log": "2"}), path)
    with pytest.raises(DataError, match=r"format 2.*Upgrade"):
        read_logs(path)


def test_actions_are_drawn_with_the_logged_probabilities():
    class Biased(Agent):
        def act(self, stacks, memories):
            return Decision(np.array([[0.75, 0.25, 0, 0, 0, 0]]))

    (log,) = BlockPlayer(Biased(), max_steps=700)([Plan(0, Start(0, 1, "v4"), epsilon=0.3)])
    probabilities = [0.7 * 0.75 + 0.05, 0.7 * 0.25 + 0.05, 0.05, 0.05, 0.05, 0.05]
    assert log.behaviour_logprobs == pytest.approx(
        [math.log(probabilities[a]) for a in log.actions]
    )
    assert np.bincount(log.actions) / len(log) == pytest.approx(probabilities, abs=0.05)


@given(st.integers(0, 2**31 - 1))
def test_thirty_games_use_each_start_and_never_a_training_game(seed):
    starts = draw_starts(30, "v4", seed, "evaluate")
    assert sorted(start.noops for start in starts) == list(range(1, 31))
    assert draw_starts(7, "v4", seed, "evaluate") == starts[:7]
    assert not set(starts) & set(draw_starts(30, "v4", seed, "collect"))


def test_a_users_function_sees_frames_and_is_reset_for_each_game():
    class Still:
        def __init__(self):
            self.games = []

        def reset(self):
            self.games.append([])

        def __call__(self, frame):
            self.games[-1].append(frame)
            return np.int64(0)

    player = Still()
    result = evaluate(player, 2, max_steps=120)
    start = result.logs[1].plan.start
    frames, rewards, _ = raw_game(start.seed, start.noops, "v4", [0] * 120)
    assert result.lengths == [len(game) for game in player.games] == [120, 120]
    assert result["returns"][1] == sum(rewards) < 0
    assert np.abs(np.stack(player.games[1]).astype(int) - frames[:-1]).max() <= 1


def test_a_function_can_ask_for_a_stack():
    seen = []
    evaluate(lambda stack: seen.append(stack) or 0, 1, max_steps=40, frame_stack=3)
    assert seen[0].shape == (3, 96, 96, 3)
    assert (seen[0] == seen[0][0]).all()
    assert (seen[-1][:2] == seen[-2][1:]).all() and (seen[-1][2] != seen[-1][1]).any()


@pytest.mark.parametrize("answer", [6, -1, 1.5, None, "UP"])
def test_a_functions_bad_action_is_named(answer):
    with pytest.raises(UsageError, match=f"returned {answer!r}"):
        evaluate(lambda frame: answer, 1)


@pytest.mark.slow
def test_games_depend_on_the_seed_and_not_on_workers():
    agent = load_agent("expert", simulations=3)

    def checksums(seed, workers):
        logs = evaluate(agent, 3, "sticky", seed, max_steps=60, workers=workers).logs
        return [log.checksum for log in logs]

    assert checksums(1, 1) == checksums(1, 2) != checksums(2, 1)


@given(st.integers(0, 2**31), st.sampled_from([1e-4, 0.01, 1]))
def test_resizing_only_what_changed_gives_the_whole_resize_of_any_screens(seed, density):
    class Console:
        def getScreen(self, out=None):
            return numbers.copy() if out is None else np.copyto(out, numbers)

        def getScreenRGB(self):
            return palette[numbers]

    rng = np.random.default_rng(seed)
    palette, numbers = (
        rng.integers(256, size=(256, 3), dtype=np.uint8),
        np.zeros((210, 160), np.uint8),
    )
    screens, shown = Screens(Console(), Tiles()), [palette[numbers]] * 2
    for slot in (1, 0, 1, 1, 0):
        numbers = np.where(
            rng.random((210, 160)) < density, rng.integers(256, size=(210, 160)), numbers
        ).astype(np.uint8)
        screens.take(slot)
        shown[slot] = palette[numbers]
        assert np.array_equal(screens.maximum(), np.maximum(*shown))
        assert slot or np.array_equal(screens.observation(), resize_screen(np.maximum(*shown)))


@given(st.integers(0, 2**31), st.sampled_from([1e-4, 0.01, 1]))
def test_resizing_many_steps_together_gives_the_whole_resize_of_any_screens(seed, density):
    rng = np.random.default_rng(seed)
    palette = rng.integers(256, size=(256, 3), dtype=np.uint8)
    screens = rng.integers(256, size=(4, 2, 210, 160), dtype=np.uint8)
    for before, after in pairwise(screens):
        np.copyto(after, before, where=rng.random(after.shape) >= density)
    tiles, colours = Tiles(), np.arange(256, dtype=np.uint8)
    assert tiles.observations(screens) is None
    tiles.learn(SimpleNamespace(getScreen=lambda: colours, getScreenRGB=lambda: palette), colours)
    expected = [resize_screen(np.maximum(*palette[pair])) for pair in screens]
    for _ in range(2):  # The second time, every tile is remembered.
        assert np.array_equal(tiles.observations(screens), expected)


@pytest.mark.parametrize("knows_colours", [True, False])
def test_a_replay_in_chunks_gives_the_steps_of_a_plain_one(monkeypatch, knows_colours):
    (log,) = evaluate("random", 1, "sticky", 0, max_steps=70, workers=1).logs
    seen, outcomes = zip(*replay(log, lambda game: (game.observation(), game.ram)), strict=True)
    if not knows_colours:
        monkeypatch.setattr(Tiles, "observations", lambda *_: None)
    frames, ram, chunks = zip(*replay_in_chunks(log, 32), strict=True)
    assert np.array_equal(np.concatenate(frames), [frame for frame, _ in seen])
    assert np.array_equal(np.concatenate(ram), [memory for _, memory in seen])
    assert [outcome for chunk in chunks for outcome in chunk] == list(outcomes)
    with pytest.raises(DataError, match="checksum differs"):
        list(replay_in_chunks(replace(log, checksum="0" * 64), 32))
