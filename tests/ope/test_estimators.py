"""Each estimator, on small problems whose values follow from dynamic programming."""

from functools import cache

import numpy as np
import pytest

import pong_mcts
from pong_mcts.game.objects import object_positions
from pong_mcts.nets import mlp
from pong_mcts.ope.estimators import (
    FittedQ,
    Problem,
    agreement,
    doubly_robust,
    effective_sample_size,
    has_support,
    importance_sampling,
    value_at_serves,
)
from pong_mcts.ope.rallies import Rallies, as_candidates
from pong_mcts.ope.simulator import scoreboards
from pong_mcts.spec import COURT, COURT_COLOUR

# Three states. A step leads to one of them, or to a win or a loss, and low actions are better.
MOVES = np.random.default_rng(0).dirichlet(np.ones(5), (3, 6))
MOVES[:, :3, 3] += 0.5
MOVES[:, 3:, 4] += 0.5
MOVES /= MOVES.sum(2, keepdims=True)
BEHAVIOUR = np.array([[1, 1, 1, 2, 2, 2], [1, 2, 1, 2, 1, 2], [2, 1, 1, 1, 2, 2]]) / 9
TARGETS = {
    "better": np.tile([0.3, 0.3, 0.3, 0.05, 0.05, 0], (3, 1)),
    "worse": np.tile([0, 0.05, 0.05, 0.3, 0.3, 0.3], (3, 1)),
    "varying": np.array([[1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 0, 1], [1, 0, 0, 0, 1, 1]]) / 3,
}


def true_q(policy):
    rewards, onward = MOVES[..., 3] - MOVES[..., 4], MOVES[..., :3]
    chain = np.einsum("sa,sat->st", policy, onward)
    return rewards + onward @ np.linalg.solve(np.eye(3) - chain, (policy * rewards).sum(1))


@cache
def logged(count):
    rng, steps = np.random.default_rng(1), []
    for _ in range(count):
        state = 0
        while state < 3:
            action = BEHAVIOUR[state].cumsum().searchsorted(rng.random())
            following = MOVES[state, action].cumsum().searchsorted(rng.random())
            steps.append((state, action, {3: 1, 4: -1}.get(following, 0)))
            state = following
    states, actions, rewards = np.transpose(steps)
    mu = BEHAVIOUR[states, actions]
    return states, Rallies(actions, rewards.astype(np.float32), mu, np.arange(len(mu)), None)


@pytest.mark.parametrize("policy", TARGETS.values(), ids=TARGETS)
def test_the_estimators_find_a_tabular_problems_value(policy):
    states, rallies = logged(20_000)
    pi, q = policy[states].astype(np.float32), true_q(policy)
    value = pytest.approx(policy[0] @ q[0], abs=0.06)
    assert importance_sampling(rallies, pi) == value
    fitted = FittedQ(rallies, np.eye(3)[states], 6).action_values(pi)
    assert abs(fitted - q[states]).mean() < 0.03
    assert value_at_serves(rallies, pi, fitted) == value
    assert doubly_robust(rallies, pi, fitted) == value


def test_the_doubly_robust_estimator_survives_wrong_values_or_wrong_weights():
    (states, rallies), policy = logged(20_000), TARGETS["better"]
    pi, q = policy[states], true_q(policy)[states]
    value = pytest.approx(policy[0] @ true_q(policy)[0], abs=0.04)
    assert value_at_serves(rallies, pi, -q) != value
    assert doubly_robust(rallies, pi, -q) == value
    unweighted = Rallies(rallies.actions, rallies.rewards, rallies.taken(pi) + 1e-9, None, None)
    assert importance_sampling(unweighted, pi) != value
    assert doubly_robust(unweighted, pi, q) == value


def test_the_weighted_estimators_are_their_papers_formulas():
    (states, rallies), policy = logged(12), TARGETS["better"]
    pi, q = policy[states], np.random.default_rng(2).normal(size=(len(states), 6))
    episodes = np.split(np.arange(len(states)), rallies.ends[:-1] + 1)
    ratios = [[pi[i, rallies.actions[i]] / rallies.behaviour_probs[i] for i in e] for e in episodes]

    def weight(n, t):
        return np.prod(ratios[n][: t + 1]) / sum(np.prod(other[: t + 1]) for other in ratios)

    steps = [(n, t, i) for n, episode in enumerate(episodes) for t, i in enumerate(episode)]
    sampled = sum(weight(n, t) * rallies.rewards[i] for n, t, i in steps)
    control = sum(
        weight(n, t) * q[i, rallies.actions[i]] - weight(n, t - 1) * pi[i] @ q[i]
        for n, t, i in steps
    )
    assert importance_sampling(rallies, pi) == pytest.approx(sampled)
    assert doubly_robust(rallies, pi, q) == pytest.approx(sampled - control)


def test_the_datas_own_policy_gets_the_datas_mean():
    states, rallies = logged(12)
    assert importance_sampling(rallies, BEHAVIOUR[states]) == pytest.approx(
        rallies.rewards.sum() / 12
    )
    assert effective_sample_size(rallies, BEHAVIOUR[states]) == pytest.approx(12)


def test_a_policy_that_never_agrees_with_the_data_gets_zero():
    _, rallies = logged(12)
    same, other = np.eye(6)[rallies.actions], np.eye(6)[(rallies.actions + 1) % 6]
    assert agreement(rallies, 0.3 * same + 0.7 * other) == pytest.approx(0.3)
    assert agreement(rallies, other) == 0
    assert importance_sampling(rallies, other) == effective_sample_size(rallies, other) == 0


def test_importance_sampling_needs_weight_on_more_than_one_rally():
    states, rallies = logged(12)
    same, other = np.eye(6)[rallies.actions], np.eye(6)[(rallies.actions + 1) % 6]
    only_the_first = np.where(np.arange(len(states))[:, None] <= rallies.ends[0], same, other)
    assert importance_sampling(rallies, only_the_first) == rallies.rewards[rallies.ends[0]]
    assert not has_support(rallies, only_the_first) and not has_support(rallies, other)
    assert has_support(rallies, BEHAVIOUR[states])


# Catch, in Pong's colours: the ball appears at one of three heights and crosses the court. The
# player wins if its paddle is then at that height. One move in four fails.
HEIGHTS, LENGTH, PUSH, SLIP = (36, 52, 68), 8, np.array([0, 0, -8, 8, -8, 8]), 0.25
SKILLS = 0.0, 0.6, 1.0


def moved(paddle, action):
    return int(np.clip(paddle + PUSH[action], 28, 76))


def draw(states):
    frames = np.full((len(states), 96, 96, 3), COURT_COLOUR, np.uint8)
    for frame, (t, ball, paddle) in zip(frames, states, strict=True):
        frame[paddle - 2 : paddle + 3, 84:86], frame[50:55, 10:12] = (92, 186, 92), (213, 130, 74)
        if t > 1:
            frame[ball, 52 + 4 * t] = 236
    return frames


def catcher(skill):
    def probabilities(frames):
        _, ball, paddle, _ = object_positions(frames).T
        best = np.where(ball < paddle - 1, 2, np.where(ball > paddle + 1, 3, 0))
        return skill * np.eye(6)[best] + (1 - skill) / 6

    return probabilities


def value_of_catching(skill):
    @cache
    def value(t, ball, paddle):
        if t == LENGTH - 1:
            return 1 if paddle == ball else -1
        (pi,) = catcher(skill)(draw([(t, ball, paddle)]))
        pushed = [value(t + 1, ball, moved(paddle, action)) for action in range(6)]
        return SLIP * value(t + 1, ball, paddle) + (1 - SLIP) * pi @ pushed

    return np.mean([value(0, ball, 52) for ball in HEIGHTS])


@pytest.fixture(scope="module")
def catch():
    """1,200 games of random play, and three players to estimate from them."""
    rng, steps = np.random.default_rng(0), []
    for ball in rng.choice(HEIGHTS, 1200):
        paddle = 52
        for t, action in enumerate(rng.integers(6, size=LENGTH)):
            reward = 0 if t < LENGTH - 1 else 1 if paddle == ball else -1
            steps.append((t, ball, paddle, action, reward))
            paddle = paddle if rng.random() < SLIP else moved(paddle, action)
    steps = np.array(steps)

    def frames(rows, cropped):
        drawn = draw(steps[rows.ravel(), :3]).reshape(*rows.shape, 96, 96, 3)
        return drawn[COURT] if cropped else drawn

    mu, rewards = np.full(len(steps), 1 / 6), steps[:, 4].astype(np.float32)
    rallies = Rallies(steps[:, 3], rewards, mu, np.arange(len(steps)), frames)
    agents = {skill: pong_mcts.load_agent(catcher(skill), batched=True) for skill in SKILLS}
    return Problem(rallies, as_candidates(agents))


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "epochs"), [("model", 4), ("fqe", 12)])
def test_the_learned_estimators_find_the_values_of_a_game_from_its_pixels(
    catch, estimator, epochs, monkeypatch
):
    monkeypatch.setattr(mlp, "BATCH", 256)
    monkeypatch.setattr(mlp, "_MOST_EPOCHS", epochs)
    truth = {skill: value_of_catching(skill) for skill in SKILLS}
    assert truth[0] < -0.6 and truth[1] > 0.9
    assert catch.estimates(estimator) == pytest.approx(truth, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("good_until", [1, 11])
def test_the_model_shows_an_agent_the_score_that_it_has_reached(catch, good_until, monkeypatch):
    monkeypatch.setattr(mlp, "BATCH", 256)
    monkeypatch.setattr(mlp, "_MOST_EPOCHS", 4)

    def gives_up(frames):
        """It catches until it has some points, and then runs from the ball."""
        own = (frames[:, None, :11, 48:] == scoreboards()[:good_until, 0, :, 48:]).all((2, 3, 4))
        return np.where(own.any(1)[:, None], catcher(1.0)(frames), np.eye(6)[2])

    (agent,) = as_candidates({0: pong_mcts.load_agent(gives_up, batched=True)}).values()
    value = (good_until - 21) / (good_until + 21)
    assert catch.simulator.point_value(agent) == pytest.approx(value, abs=0.15)
