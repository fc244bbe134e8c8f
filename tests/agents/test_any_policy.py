"""`evaluate`, `collect` and the commands take the same things."""

import json
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracles import opinionated_policy, raw_game

import pong_mcts
from pong_mcts import collect, evaluate, load_agent
from pong_mcts.errors import ShapeError, UsageError
from pong_mcts.game.agent import Decision
from pong_mcts.nets.checkpoint import save_model

SMALL = {"max_steps": 6, "workers": 1}
CHANCES = [0.5, 0.25, 0.25, 0, 0, 0]


class Prefers(torch.nn.Module):
    """The action `2` in stacks, and `3` in single frames."""

    def __init__(self, axes=5):
        super().__init__()
        self.axes, self.dropout = axes, torch.nn.Dropout(1.0)

    def forward(self, frames):
        assert frames.ndim == self.axes and frames.dtype == torch.uint8
        return self.dropout(torch.eye(6)[7 - self.axes].expand(len(frames), 6))

    def act(self, observation, epsilon=0.0):
        raise NotImplementedError


class OneFrame(torch.nn.Module):
    def forward(self, frame):
        return 4 * isinstance(frame, np.ndarray)


class Always:
    def __init__(self, action):
        self.action = action

    def act(self, stacks, memories):
        return Decision(torch.eye(6)[[self.action] * len(stacks)])


def actions_of(result):
    return [log.actions.tolist() for log in result.logs]


@pytest.mark.parametrize(
    ("make", "action", "stated"),
    [
        (lambda: lambda frame: 1, 1, False),
        (lambda: lambda frame: [0, 1, 0, 0, 0, 0], 1, True),
        (Prefers, 2, True),
        (lambda: Prefers(4), 3, True),
        (OneFrame, 4, False),
        (lambda: Always(5), 5, True),
        (lambda: load_agent(lambda frames: np.ones(len(frames), int), batched=True), 1, False),
    ],
)
def test_each_kind_of_policy_is_scored_and_collected(tmp_path, make, action, stated):
    assert actions_of(evaluate(make(), 3, **SMALL)) == [[action] * 6] * 3
    collect(tmp_path, 3, agent=make(), epsilon=0, **SMALL)
    rows = pong_mcts.load(tmp_path)
    assert (
        rows["action"][:] == [action] * 18 and ("behaviour_logprob" in rows.column_names) == stated
    )
    assert "collector's own, not the expert" in (tmp_path / "README.md").read_text()
    assert pong_mcts.verify(tmp_path, workers=1).ok


def test_a_name_a_run_and_a_network_play_as_their_agents_do(tmp_path):
    save_model(tmp_path / "model.safetensors", policy := opinionated_policy("gru"))
    for same in (("random", load_agent("random")), (tmp_path, load_agent(tmp_path), policy)):
        assert len({str(actions_of(evaluate(each, 2, **SMALL))) for each in same}) == 1


def test_an_expert_object_leaves_the_weights_that_it_played_with(tmp_path):
    expert = load_agent("expert", simulations=2)
    collect(tmp_path / "same", 1, agent=expert, **SMALL)
    assert "The pong-mcts expert, with 2" in (tmp_path / "same/README.md").read_text()
    expert.model.encoder.last.bias.data += 1
    collect(tmp_path / "changed", 1, agent=expert, **SMALL)
    assert "other than the bundled one" in (tmp_path / "changed/README.md").read_text()
    same, changed = (pong_mcts.load(tmp_path / n)[0]["hidden_state"] for n in ("same", "changed"))
    assert np.mean(changed) > np.mean(same) and pong_mcts.verify(tmp_path / "changed", workers=1).ok


def test_stated_probabilities_are_recorded_with_the_noise(tmp_path):
    collect(tmp_path, 1, agent=lambda _: CHANCES, epsilon=0.3, max_steps=60, workers=1)
    rows = pong_mcts.load(tmp_path)
    wanted = [math.log(0.7 * CHANCES[action] + 0.05) for action in rows["action"]]
    assert rows["behaviour_logprob"][:] == pytest.approx(wanted) and len(set(wanted)) == 3


def test_a_policy_hears_each_action_that_was_taken_and_its_reward(tmp_path):
    class Listener:
        def __call__(self, frame):
            return CHANCES

        def observe(self, action, reward):
            heard.append((action, reward))

    class ManyGames(Always):
        observe = Listener.observe

    heard = []
    (log,) = evaluate(Listener(), 1, max_steps=100).logs
    rewards = raw_game(log.plan.start.seed, log.plan.start.noops, "sticky", log.actions)[1]
    assert heard == list(zip(log.actions.tolist(), rewards, strict=True)) and any(rewards)
    heard = []
    result = evaluate(ManyGames(1), 3, max_steps=100, block_size=3)
    assert np.sum([rewards for _, rewards in heard], axis=0).tolist() == result.returns


def test_a_batched_policy_that_listens_keeps_a_row_for_each_game():
    class Scorer:
        def reset(self):
            self.returns = np.zeros(2)

        def __call__(self, frames):
            return [[1, 0, 0, 0, 0, 0], [1 / 6] * 6]

        def observe(self, actions, rewards):
            self.returns += rewards

    result = evaluate(load_agent(scorer := Scorer(), batched=True), 2, block_size=2)
    assert result.lengths[0] < result.lengths[1] and scorer.returns.tolist() == result.returns


def test_a_module_is_played_in_eval_mode_and_left_as_it_was():
    module, before = Prefers(), torch.get_rng_state()
    sampled = evaluate(load_agent(module, temperature=1), 1, **SMALL).logs[0]
    assert module.dropout.training and torch.equal(before, torch.get_rng_state())
    wanted = np.where(sampled.actions == 2, 1, 0) - math.log(5 + math.e)
    assert sampled.behaviour_logprobs == pytest.approx(wanted)


@pytest.mark.slow
def test_an_agent_of_a_script_reaches_the_workers_or_the_reason_is_given():
    class Local(Always):
        pass

    agent = Local(2)
    assert actions_of(evaluate(agent, 2, max_steps=3, workers=2)) == [[2] * 3] * 2
    agent.lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to a worker.*lock"):
        evaluate(agent, 2, max_steps=3, workers=2)
    seen = []
    evaluate(lambda _: seen.append(1) or 0, 2, max_steps=3, workers=2)
    assert len(seen) == 6  # A function stays in this process.


def test_the_commands_take_a_function_from_a_file(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restored afterwards")
    (tmp_path / "my_own.py").write_text(
        "def act(stack):\n    print('noise')\n    return len(stack)\n"
    )
    policy, small = (
        f"{tmp_path}/my_own.py:act",
        ("--episodes", 1, "--max-steps", 3, "--frame-stack", 2),
    )
    assert json.loads(cli("eval", policy, *small, "--json")[1])["lengths"] == [3]
    assert cli("collect", tmp_path / "out", "--agent", policy, "--epsilon", 0, *small)[0] == 0
    assert pong_mcts.load(tmp_path / "out")["action"][:] == [2] * 3
    assert "no attribute 'other'" in cli("eval", policy.replace(":act", ":other"))[2]


def test_an_interrupted_collection_keeps_no_games_of_a_function(tmp_path):
    script = iter([0] * 8)
    with pytest.raises(UsageError, match="StopIteration"):
        collect(tmp_path / "out", 2, agent=lambda _: next(script), **SMALL)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda _: [1, 2, 3, 4, 5, 6.0], "sum to 1"),
        (lambda _: [math.nan] * 6, "nan"),
        (torch.nn.Flatten(), r"scores \[B, 6\].*gave the shape \[1, 110592\]"),
        (type("Raw", (), {"act": lambda *_: 3})(), "must return a `Decision`"),
        (3, "Cannot play 3"),
    ],
)
def test_a_bad_answer_is_named(policy, message):
    with pytest.raises((ShapeError, UsageError), match=message):
        evaluate(policy, 1)


def test_an_object_with_act_is_played_by_it_and_is_handed_back_as_it_is():
    class Both(Prefers):
        def act(self, observations, state):
            return Decision(np.eye(6)[[5] * len(observations)])

    class EpsilonGreedy(Prefers):
        def act(self, observation, epsilon):
            raise NotImplementedError

    assert load_agent(agent := Always(1)) is agent
    assert actions_of(evaluate(Both(), 1, **SMALL)) == [[5] * 6]
    assert actions_of(evaluate(EpsilonGreedy(), 1, **SMALL)) == [[2] * 6]


def test_the_error_of_a_module_that_fails_its_trial_is_chained():
    with pytest.raises(ShapeError, match="must map frames to scores") as caught:
        load_agent(Prefers(axes=2))
    assert isinstance(caught.value.__cause__, AssertionError)


def test_a_fault_in_a_modules_own_code_is_not_taken_for_the_wrong_input():
    class ReadsArrays(torch.nn.Module):
        def forward(self, frame):
            return 1 // int(frame.astype(int).sum())

    class BadReset(Prefers):
        def reset(self):
            raise ValueError("Its own fault.")

    for options in ({}, {"frame_stack": 2}):
        with pytest.raises(ShapeError, match="ZeroDivisionError") as caught:
            load_agent(ReadsArrays(), **options)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(ValueError, match=r"^Its own fault"):
        load_agent(BadReset())


def test_a_module_is_only_ever_tried_on_a_copy():
    class Counts(Prefers):
        def forward(self, frames):
            self.calls += 1
            return super().forward(frames)

    module = Counts()
    module.calls, module.lock = 0, threading.Lock()
    module.last = [torch.ones(1, requires_grad=True) * 2]
    load_agent(module)
    module.numbers = (number for number in range(3))
    with pytest.raises(UsageError, match=r"Counts .* cannot be copied .*generator"):
        load_agent(module)
    assert module.calls == 0


@pytest.mark.parametrize("base", [object, pong_mcts.Agent])
def test_an_object_with_act_is_reset_before_each_block(base):
    class Steps(base):
        def reset(self):
            self.steps = 0

        def act(self, stacks, memories):
            assert memories == [self.steps or None] * len(stacks)
            self.steps += 1
            return Decision(np.eye(6)[[self.steps - 1] * len(stacks)], [self.steps] * len(stacks))

    assert actions_of(evaluate(Steps(), 4, **SMALL)) == [[*range(6)]] * 4


@pytest.mark.parametrize(
    "bases",
    [(torch.nn.Module, pong_mcts.Agent), (pong_mcts.Agent, torch.nn.Module), (pong_mcts.Agent,)],
)
def test_a_subclass_of_agent_may_use_its_attributes_names(bases, tmp_path):
    class Own(*bases):
        def __init__(self):
            super().__init__()
            self.network, self.critic = torch.nn.Linear(1, 6), torch.nn.Linear(1, 1)
            self.world_model, self.batched = torch.nn.Identity(), False
            self.temperature = torch.nn.Parameter(torch.ones(1))

        def act(self, stacks, memories):
            inputs = self.critic(self.world_model(self.temperature)).expand(len(stacks), 1)
            prior = self.network(inputs).softmax(1).detach()
            value = torch.zeros(len(stacks))
            found = pong_mcts.mcts(prior, value, value, lambda s, _: (0, 1, prior, value, s))
            return Decision(np.eye(6)[found.actions], search=found)

    own = Own()
    assert load_agent(own) is own
    pong_mcts.collect(tmp_path, 2, agent=own, max_steps=2, workers=1)
    labelled = pong_mcts.label(tmp_path, own)
    assert labelled["visit_counts"][:] == pong_mcts.load(tmp_path)["visit_counts"][:]
    assert "hidden_state" not in labelled.column_names


def test_only_whole_games_have_a_normalised_score():
    whole = evaluate(lambda _: 0, 1, max_steps=2000)
    assert (whole.protocol, whole.cut, whole.returns) == ("sticky", 0, [-21])
    assert whole.normalised_score == pytest.approx(100 * (-21 + 20.13) / (20.73 + 20.13))
    cut = evaluate("random", 2, **SMALL)
    assert cut.cut == 2 and cut.normalised_score is cut["normalised_score"] is None


def test_policies_that_draw_in_several_threads_get_their_seeds_games():
    def draws(frame):
        time.sleep(0.001)  # Another thread runs meanwhile.
        return (random.randrange(6) + np.random.randint(6) + int(torch.randint(6, ()))) % 6

    def played(seed):
        return actions_of(evaluate(draws, 2, seed=seed, max_steps=20))

    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(played, range(3))] == [*map(played, range(3))]


def test_a_hook_that_cannot_be_called_is_refused():
    class Seeded(Prefers):
        def reset(self, seed):
            raise NotImplementedError

    with pytest.raises(UsageError, match=r"`Seeded.reset` takes \(seed\).*as `reset\(\)`"):
        load_agent(Seeded())


@pytest.mark.parametrize(
    ("policy", "option"),
    [
        ("random", {"simulations": 5}),
        ("random", {"frame_stack": 1}),
        ("random", {"revision": "main"}),
        ("expert", {"temperature": 1}),
        ("expert", {"batched": True}),
        (lambda _: 0, {"temperature": 1}),
        (Always(0), {"network": Prefers()}),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(policy, option):
    with pytest.raises(UsageError, match=f"Leave out `{next(iter(option))}`"):
        load_agent(policy, **option)


def test_an_option_leaves_the_given_agent_as_it_was():
    expert, policy = load_agent("expert"), load_agent(opinionated_policy("none"))
    fewer, greedy = load_agent(expert, simulations=3), load_agent(policy, temperature=0)
    assert [agent.search_settings.simulations for agent in (expert, fewer)] == [50, 3]
    assert (policy.temperature, greedy.temperature) == (0.25, 0) and fewer.sha256 == expert.sha256
