"""`follow` shows an agent a recorded game as `play` would have shown it."""

import numpy as np
import pytest
import torch
from oracles import opinionated_policy

from pong_mcts.agents.policy import as_agent
from pong_mcts.errors import UsageError
from pong_mcts.game.agent import Agent, Critic, Decision, RecordedFrames, follow
from pong_mcts.game.log import Plan
from pong_mcts.game.play import play
from pong_mcts.game.protocols import Start
from pong_mcts.game.replay import replay


class Recorded:
    def __init__(self, **columns):
        self.columns, self.length = columns, len(columns["observation"])

    def chunks(self, names, steps):
        for first in range(0, len(steps), 7):
            yield {name: self.columns[name][steps[first : first + 7]] for name in names}


def numbered(length, **columns):
    """A game whose frames are filled with their step."""
    frames = np.arange(length, dtype=np.uint8)[:, None, None, None]
    return Recorded(observation=frames * np.ones((96, 96, 3), np.uint8), **columns)


class Reader(Agent):
    """Its scores begin with its frames' numbers. It reuses one array, and spoils its input."""

    def __init__(self):
        self.batches, self.scores = [], np.zeros((100, 6))

    def act(self, stacks, memories):
        self.batches.append(len(stacks))
        self.scores[: len(stacks), :4] = stacks[:, :, 0, 0, 0]
        stacks[:] = 255
        return Decision(np.eye(6)[[0] * len(stacks)], scores=self.scores[: len(stacks)])


@pytest.mark.parametrize(
    ("steps", "batches"),
    [
        (range(20), [8, 8, 4]),
        ([1, 9, 19], [3]),
        ([3, 7, 11, 15, 19], [5]),
        ([*range(8), 19], [8, 1]),
        ([], []),
    ],
)
def test_an_agent_without_a_memory_gets_batches_of_the_wanted_steps(steps, batches):
    parts = [*follow(agent := Reader(), numbered(20), np.array(steps, int), batch_size=8)]
    wanted = [[max(step - age, 0) for age in (3, 2, 1, 0)] for step in steps]
    assert agent.batches == batches and [s for part in parts for s in part.steps] == [*steps]
    assert [row[:4].tolist() for part in parts for row in part.decision.scores] == wanted
    assert [stack[:, 0, 0, 0].tolist() for part in parts for stack in part.stacks] == wanted


@pytest.mark.parametrize("core", ["none", "gru"])
def test_it_gives_the_probabilities_that_the_game_was_played_with(core):
    agent = as_agent(opinionated_policy(core), temperature=1)
    (log,) = play(agent, [Plan(0, Start(3, 30, "sticky"))], max_steps=25)
    game = RecordedFrames(np.stack([frame for frame, _ in replay(log)]))
    steps = np.array([0, 11, 12, 24])
    decisions = [part.decision for part in follow(agent, game, steps)]
    found = np.concatenate([decision.probabilities for decision in decisions])
    taken = found[np.arange(4), log.actions[steps]]
    assert np.log(taken) == pytest.approx(log.behaviour_logprobs[steps], abs=1e-4)
    scores = torch.tensor(np.concatenate([decision.scores for decision in decisions]))
    assert scores.softmax(1).numpy() == pytest.approx(found)


@pytest.mark.parametrize("rewards", [{}, {"reward": np.array([0, -1, 0, 1, 0], np.float32)}])
def test_a_listener_hears_the_recorded_game_from_its_start(rewards):
    class Listener:
        def reset(self):
            heard.append("reset")

        def __call__(self, frame):
            return 5

        def observe(self, action, reward):
            heard.append((action, reward))

    heard, game = [], numbered(5, action=np.arange(5), **rewards)
    (part,) = follow(as_agent(Listener()), game, np.array([2]))
    assert heard == ["reset", (0, 0), (1, -1 if rewards else 0), (2, 0)]
    assert part.steps.tolist() == [2] and not part.decision.stated


def test_a_critic_adds_its_estimates_and_a_wrong_shape_is_named():
    agent = Reader()
    agent.critic = Critic("", lambda s: {"q": s[:, -1, 0, :6, 0], "other": np.ones((len(s), 6))})
    ((_, _, decision),) = follow(agent, numbered(3))
    assert decision.q_values[:, 0].tolist() == [0, 1, 2] and [*decision.details] == ["other"]
    agent.critic = Critic("", lambda stacks: {"q": np.ones(len(stacks))})
    with pytest.raises(UsageError, match=r"q_values of shape \(3,\), expected \(3, 6\)"):
        next(follow(agent, numbered(3)))
