import numpy as np
import pytest
from oracles import raw_game

import pong_mcts
from pong_mcts import true_action_values
from pong_mcts.errors import PongError
from pong_mcts.game.agent import Decision
from pong_mcts.game.log import read_logs


def games(folder, protocol):
    """The expert's prior returns the first ball at about step 33, and loses it without moving."""
    pong_mcts.collect(folder, 1, protocol=protocol, simulations=0, max_steps=60, workers=1)
    return folder, read_logs(folder / "logs/games.parquet")[0]


@pytest.fixture(scope="module")
def sticky(tmp_path_factory):
    return games(tmp_path_factory.mktemp("sticky"), "sticky")


class Still:
    """It never moves, and remembers what it was shown."""

    def __init__(self):
        self.seen = []

    def act(self, stacks, memories):
        self.seen.append((stacks, memories))
        return Decision(np.eye(6)[[0] * len(stacks)], [(m or 0) + 1 for m in memories])


def test_without_sticky_actions_they_are_the_raw_emulators_next_points(tmp_path):
    source, log = games(tmp_path, "v4")
    start, step, wanted = log.plan.start, 30, []
    for action in range(6):
        actions = [*log.actions[:step], action, *[0] * 100]
        rewards = np.array(raw_game(start.seed, start.noops, "v4", actions)[1][step:])
        wanted.append(0.97 ** (t := rewards.nonzero()[0][0]) * rewards[t])
    assert len(set(wanted)) > 1
    for policy in (Still(), lambda frame: 0):
        found = true_action_values(source, 0, step, policy, rollouts=2, discount=0.97)
        np.testing.assert_allclose(found.values, wanted)
        assert found.errors.tolist() == [0] * 6


def test_the_policy_sees_the_rows_frames_and_keeps_its_memory(sticky):
    policy, (source, _) = Still(), sticky
    found = true_action_values(source, 0, 20, policy, rollouts=1, max_steps=3)
    frames = pong_mcts.load(source, "light").with_format("numpy")[17:21]["observation"]
    first, second, _ = seen = policy.seen[-3:]
    assert (first[0] == frames).all() and (second[0][:, :3] == frames[1:]).all()
    assert [memories for _, memories in seen] == [[20] * 6, [21] * 6, [22] * 6]
    assert not found.values.any() and np.isnan(found.errors).all()


def test_a_memory_holds_the_whole_game_and_belongs_to_one_rollout(sticky):
    class Keeps:
        def act(self, stacks, memories):
            self.memories = [memory or [] for memory in memories]
            for memory, stack in zip(self.memories, stacks, strict=True):
                memory.append(stack[-1])
            return Decision(np.eye(6)[[0] * len(stacks)], self.memories)

    source, policy = sticky[0], Keeps()
    true_action_values(source, 0, [24, 0, 9], policy, actions=[2, 3], rollouts=1, max_steps=1)
    frames = pong_mcts.load(source, "light").with_format("numpy")[:25]["observation"]
    for memory, step in zip(policy.memories, [24, 24, 0, 0, 9, 9], strict=True):
        assert np.array_equal(memory, frames[: step + 1])


@pytest.mark.parametrize("batched", [False, True])
def test_a_policy_that_observes_hears_the_game_before_each_rollout(sticky, batched):
    class Listens:
        def reset(self):
            heard.append([])

        def __call__(self, frames):
            return [0] * len(frames) if batched else 0

        def observe(self, action, reward):
            heard[-1].append(action)

    (source, log), heard = sticky, []
    policy = pong_mcts.load_agent(Listens(), batched=batched)
    true_action_values(source, 0, [3, 7], policy, actions=[2, 3], rollouts=1, max_steps=2)
    games = [game for block in heard for game in np.reshape(block, (len(block), -1)).T.tolist()]
    assert games == [[*log.actions[:step], first, 0] for step in (3, 7) for first in (2, 3)]


def test_all_six_actions_get_the_same_random_draws(sticky):
    found = true_action_values(sticky[0], 0, 28, "random", rollouts=10, discount=0.9)
    # Away from the paddle FIRE does nothing, so only the draws could tell these pairs apart.
    assert np.array_equal(found.returns[[0, 2, 3]], found.returns[[1, 4, 5]])
    assert len(np.unique(found.returns[0])) > 1
    np.testing.assert_allclose(found.values, found.returns.sum(1) / 10)
    squares = ((found.returns - found.values[:, None]) ** 2).sum(1)
    np.testing.assert_allclose(found.errors, np.sqrt(squares / 9 / 10))


def test_sticky_actions_are_drawn_anew_for_each_rollout(sticky):
    true_action_values(sticky[0], 0, 20, policy := Still(), rollouts=8, max_steps=3)
    after_up = policy.seen[-1][0][2::6]
    assert len({stack.tobytes() for stack in after_up}) > 1


def test_only_the_actions_that_are_asked_for_are_rolled_out(sticky):
    options = {"rollouts": 2, "discount": 0.9, "max_steps": 30}
    every = true_action_values(sticky[0], 0, [49, 46], "random", **options)
    for actions, wanted in ((3, [3]), ([5, 2], [5, 2]), ([[3, 0], [2, 2]], [[3, 0], [2, 2]])):
        some = true_action_values(sticky[0], 0, [49, 46], "random", actions=actions, **options)
        asked = np.broadcast_to(np.eye(6, dtype=bool)[wanted].any(-2), (2, 6))
        np.testing.assert_equal(some.returns, np.where(asked[..., None], every.returns, np.nan))
        np.testing.assert_equal(some.errors, np.where(asked, every.errors, np.nan))
    true_action_values(sticky[0], 0, [5, 9], policy := Still(), actions=2, rollouts=1, max_steps=2)
    assert [len(stacks) for stacks, _ in policy.seen[-3:]] == [1, 2, 2]


def test_a_policy_that_draws_from_a_global_generator_is_seeded(sticky):
    def draws(frame):
        drawn.append(np.random.randint(6))
        return drawn[-1]

    drawn = []
    true_action_values(sticky[0], 0, 5, draws, actions=[2, 3], rollouts=1, max_steps=10)
    assert drawn[-10:] == drawn[-20:-10]


@pytest.mark.slow
def test_a_rows_values_depend_on_the_seed_and_not_on_workers_or_other_rows(sticky):
    def returns(step, **options):
        options |= {"rollouts": 2, "discount": 0.9, "max_steps": 30}
        return true_action_values(sticky[0], 0, step, "random", **options).returns

    both = returns([[49], [46]], workers=2)
    assert both.shape == (2, 1, 6, 2)
    assert np.array_equal(both[:, 0], [returns(49), returns(46)])
    assert not np.array_equal(both, returns([[49], [46]], seed=1))
    assert returns([]).shape == (0, 6, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode_id": 4}, "no logged game 4"),
        ({"step": [3, 60]}, "from 0 to 59, got 60"),
        ({"policy": "exprt"}, "no run or checkpoint at exprt"),
        ({"rollouts": 0}, "rollouts must be"),
        ({"step": [1, 2], "rollouts": 10**6}, "Ask for fewer"),
        ({"episode_id": np.zeros((10**5, 1), int), "step": np.zeros(10**5, int)}, "Ask for fewer"),
        ({"step": range(10**11)}, "Ask for fewer"),
        ({"actions": [6]}, "one or more of 0 to 5"),
        ({"actions": []}, "one or more of 0 to 5"),
        ({"step": [1, 2], "actions": [[1], [2], [3]]}, "the rows have"),
        ({"discount": 1.1}, "discount must be"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_mistakes_are_named(sticky, changes, message):
    with pytest.raises(PongError, match=message):
        true_action_values(sticky[0], **{"episode_id": 0, "step": 0, "policy": "random"} | changes)
