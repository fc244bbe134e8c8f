"""`estimate` and `pong-mcts rank`, with the agents and estimators that a user might hand them."""

import json
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from oracles import ROOT
from q_method import QLearner, Rows

import pong_mcts
from pong_mcts import PongError, estimate, load_agent
from pong_mcts.errors import WriteError
from pong_mcts.nets.checkpoint import save_model
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.ope import simulator
from pong_mcts.ope.estimators import ESTIMATORS
from pong_mcts.ope.simulator import Sprites, scoreboards
from pong_mcts.spec import COURT
from pong_mcts.train.methods.dt import DecisionTransformer, TransformerConfig

UNIFORM = [1 / 6] * 6


@pytest.fixture
def no_data(monkeypatch):
    """Fails a test that reaches for a task's frames."""
    monkeypatch.setattr("pong_mcts.ope.rallies.FrameStore", None)


def zeros(agents, task):
    return dict.fromkeys(agents, 0)


def test_the_probabilities_are_those_that_an_agent_gives_on_the_loaders_stacks(small_tasks):
    def by_brightness(stack):
        return torch.tensor(stack[..., 1].sum((1, 2)).tolist() * 2)[:6].div(99).softmax(0)

    agents = {
        "bundled": load_agent("policy-02"),
        "searching": load_agent("medium", simulations=2),
        "module": load_agent(Rows(), temperature=0.01),
        "function": load_agent(by_brightness, frame_stack=4),
    }
    rallies = pong_mcts.load_rallies("medium", small_tasks)
    found = rallies.probabilities(agents)
    loader = pong_mcts.make_transitions(small_tasks, task="medium", batch_size=999, shuffle=False)
    (batch,) = loader
    ahead = [batch.rewards[i:][batch.episode_ids[i:] == e] for i, e in enumerate(batch.episode_ids)]
    finished = np.array([rewards.any() for rewards in ahead])
    assert 0 < finished.sum() == len(rallies) < len(batch)
    stacks, actions = batch.observations.numpy()[finished], batch.actions[finished]
    assert rallies.actions.tolist() == actions.tolist()
    for name, agent in agents.items():
        parts = stacks[:, None] if name == "function" else [stacks]
        wanted = np.concatenate([agent.act(p, [None] * len(p)).probabilities for p in parts])
        assert found[name] == pytest.approx(wanted, abs=1e-3)


def test_sprites_redraw_the_logged_frames(small_tasks):
    rallies, rows = pong_mcts.load_rallies("replay", small_tasks), np.arange(20, 60)
    sprites, positions = Sprites(rallies), rallies.positions
    drawn = sprites.draw(positions[rows], positions[rows - 1], False)
    assert (drawn[COURT] == sprites.draw(positions[rows], positions[rows - 1], True)).all()
    real = rallies.frames(rows, True).astype(int)
    assert abs(drawn[COURT] - real).sum() < 0.1 * abs(real - np.median(real, axis=0)).sum()


@pytest.mark.parametrize(("gap", "value"), [(0, 1), (40, -1)])
def test_without_misses_to_learn_from_a_far_return_is_lost(small_tasks, monkeypatch, gap, value):
    """These dynamics send every ball back at once, at a given distance from the paddle."""

    class Returns(simulator.Simulation):
        def step(self, state, actions, noise):
            positions = np.array([[[x, 30 + gap, 30, 50, 8] for x in (78.0, 80, 82, 80)]])
            return state._replace(positions=positions.repeat(len(actions), 0)), actions * 0 + 1

    monkeypatch.setattr("pong_mcts.dynamics._fitted", lambda *_: None)
    monkeypatch.setattr(simulator, "Simulation", Returns)
    assert estimate(["random"], "expert", source=small_tasks) == {"random": value}


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_estimate_is_repeatable_and_ignores_the_other_agents(
    estimator, small_tasks, monkeypatch
):
    monkeypatch.setattr(simulator, "RALLIES", 8)
    monkeypatch.setattr(simulator, "MAX_STEPS", 25)
    monkeypatch.setattr("pong_mcts.nets.mlp._MOST_EPOCHS", 3)
    options, state = {"estimator": estimator, "source": small_tasks}, torch.get_rng_state()
    agents = {"other": lambda frame: UNIFORM, 1: "policy-02", 2: pong_mcts.POLICIES["policy-02"]}
    found = estimate(agents, "replay", **options)
    assert torch.equal(state, torch.get_rng_state())
    assert list(found) == list(agents)
    alone = estimate(["policy-02"], "replay", **options)
    np.testing.assert_equal([alone, found[2]], [{"policy-02": found[1]}, found[1]])
    assert estimator != "agreement" or found["other"] == pytest.approx(1 / 6)


class Counting:
    def reset(self):
        pass

    def __call__(self, frame):
        return UNIFORM


class RemembersTheBall:
    height = 0

    def __call__(self, frame):
        rows, _ = np.nonzero(frame[16:88, :, 2] > 180)
        self.height = rows.mean() if len(rows) else self.height
        return np.eye(6)[2 if self.height < 36 else 3]


def fires_at_first():
    calls = count()
    return lambda frame: np.eye(6)[int(next(calls) < 100)]


def epsilon_greedy(seed):
    rng = np.random.default_rng(seed)
    return lambda frame: np.eye(6)[rng.integers(6) if rng.random() < 0.05 else 0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lambda frame: 2, "states no probabilities"),
        (lambda: Policy(PolicyConfig("gru")), "needs a memory"),
        (lambda: DecisionTransformer(TransformerConfig(2, 0.0, 8, 1)), "needs a memory"),
        (Counting, "needs a memory"),
        (lambda: lambda frame, calls=count(): np.eye(6)[next(calls) % 6], "same frames again"),  # noqa: B008
        (RemembersTheBall, "same frames again"),
        (fires_at_first, "same frames again"),
        *((partial(epsilon_greedy, seed), "same frames again") for seed in range(5)),
        (lambda: lambda frame: UNIFORM if (frame[16:88, :, 2] > 180).any() else 0, "states no"),
        (lambda: lambda frame: [0.5] * 6, "sum to 1"),
        (lambda: "no/such/run", "no run or checkpoint"),
        (lambda: None, "Cannot play None"),
    ],
)
def test_an_agent_that_cannot_be_estimated_is_refused_by_name(make, reason, no_data):
    with pytest.raises(PongError, match=f"'odd one' cannot be estimated.*{reason}"):
        estimate({"fine": "random", "odd one": make()}, "replay")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"agents": {}}, "is empty"),
        ({"agents": "random"}, "must be a dict"),
        ({"agents": ["random", "random"]}, "random is given twice"),
        ({"task": "pong"}, "Unknown task 'pong'"),
        ({"estimator": "magic"}, "Unknown estimator 'magic'.*fqe"),
        ({"estimator": lambda agents: {}}, r"must take \(agents, task\)"),
        ({"estimator": zeros, "source": "data"}, "zeros must take .*source"),
        ({"estimator": lambda agents, task: [0]}, "must return a dict"),
        ({"estimator": lambda agents, task: agents.clear() or {}}, r"no estimate for \['a'\]"),
        ({"estimator": lambda agents, task: {"a": 0, "b": 0}}, r"estimates for \['b'\]"),
        ({"estimator": lambda agents, task: {"a": np.nan}}, "gave nan for 'a'"),
        ({"estimator": lambda agents, task: {"a": np.ma.masked}}, "one finite number"),
        ({"estimator": lambda agents, task: {"a": "0.5"}}, "one finite number"),
        ({"estimator": lambda agents, task: {"a": np.zeros(2)}}, "one finite number"),
    ],
)
def test_bad_arguments_and_bad_estimates_are_refused(changes, reason, no_data):
    with pytest.raises(PongError, match=reason):
        estimate(**{"agents": {"a": "random"}, "task": "replay", **changes})


def test_an_estimator_gets_probabilities_and_nothing_else(no_data):
    def look(agents, task, source):
        assert (type(task), task, source) == (str, "noisy", "data")
        for agent in agents.values():
            public = {name for name in dir(agent) if not name.startswith("_")}
            assert public == {"act", "probabilities", "takes_cropped"}
            decision = agent.act(np.zeros((1, 4, 96, 96, 3), np.uint8), [None])
            assert decision[1:] == pong_mcts.Decision(None)[1:]
        return {name: torch.tensor([0.5], requires_grad=True) for name in agents}

    agents = {"searching": load_agent("medium", simulations=2), "bundled": "policy-01"}
    assert estimate(agents, "noisy", estimator=look, source="data") == dict.fromkeys(agents, 0.5)


@pytest.mark.parametrize("agent", ["policy-01", lambda frame: UNIFORM])
def test_probabilities_takes_only_a_batch_of_stacks(agent, no_data):
    def ask(agents, task):
        stacks = np.zeros((2, 4, 96, 96, 3), np.uint8)
        for wrong in stacks[0], stacks[:, 0], stacks / 255:
            with pytest.raises(PongError, match="takes a batch of uint8 frame stacks"):
                agents["a"].probabilities(wrong)
        assert agents["a"].probabilities(stacks[:0]).shape == (0, 6)
        return {"a": agents["a"].probabilities(stacks).sum()}

    assert estimate({"a": agent}, "replay", estimator=ask) == {"a": pytest.approx(2)}


def test_an_error_in_an_agents_own_code_names_the_agent(no_data):
    with pytest.raises(IndexError, match="raised by the agent 'broken'"):
        estimate({"fine": "random", "broken": lambda frame: frame[200]}, "replay")


def test_rank_leaves_unranked_what_importance_sampling_cannot_estimate(cli, monkeypatch):
    """The data is random play, and `policy-02` hardly ever plays one of its rallies."""
    actions, blank = np.random.default_rng(0).integers(6, size=200), np.zeros((96, 96, 3), np.uint8)

    def frames(rows, cropped):
        return np.broadcast_to(blank, (*rows.shape, 96, 96, 3))[COURT if cropped else ...].copy()

    rewards = np.tile(np.float32([0] * 19 + [-1]), 10)
    rallies = pong_mcts.Rallies(actions, rewards, np.full(200, 1 / 6), np.arange(200), frames)
    monkeypatch.setattr("pong_mcts.ope.estimators.load_rallies", lambda *_: rallies)
    words = "rank", "policy-02", "random", "--task", "noisy", "--estimator", "importance-sampling"
    assert json.loads(cli(*words, "--json")[1])["ranking"] == [
        {"rank": 1, "run": "random", "estimate": pytest.approx(-1)},
        {"rank": None, "run": "policy-02", "estimate": None},
    ]
    assert cli(*words)[1].splitlines()[2].split() == ["unranked", "policy-02", "none"]


def test_the_simulated_scoreboards_are_those_of_a_real_game():
    env, (won, lost), since = pong_mcts.make_env(), (0, 0), 0
    env.reset(seed=0)
    while lost < 12:
        frame, reward, *_ = env.step(0)
        won, lost, since = won + (reward > 0), lost + (reward < 0), 0 if reward else since + 1
        if since == 10:
            np.testing.assert_equal(scoreboards()[won, lost], frame[:11])


def test_a_plot_that_cannot_be_written_is_refused_before_the_work(tmp_path, no_data):
    (tmp_path / "file").touch()
    with pytest.raises(WriteError, match="plots cannot be written"):
        pong_mcts.score_estimator("fqe", "replay", plot=tmp_path / "file/plots/mine.png")


def test_rank_orders_runs_as_estimate_does(cli, small_tasks, tmp_path):
    save_model(path := tmp_path / "run é.safetensors", Policy(PolicyConfig()))
    runs = [str(path), "policy-02", "medium"]
    words = "rank", *runs, "--task", "medium", "--estimator", "agreement", "--source", small_tasks
    code, out, _ = cli(*words, "--json")
    wanted = estimate(runs, "medium", estimator="agreement", source=small_tasks)
    ranking = json.loads(out)["ranking"]
    assert {row["run"]: row["estimate"] for row in ranking} == wanted
    assert [(row["rank"], row["run"]) for row in ranking] == [*enumerate(runs[::-1], 1)]
    # These are not the games that the stored reliability was measured on.
    assert (code, json.loads(out)["reliability"]) == (0, None)
    assert "has not been measured" in cli(*words)[1]


def test_rank_prints_the_stored_reliability(cli, monkeypatch):
    monkeypatch.setattr("pong_mcts.ope.estimators.load_rallies", lambda *_: None)
    monkeypatch.setitem(ESTIMATORS, "model", lambda problem, name: 0.25)
    stored = json.loads((ROOT / "results/ope/replay.json").read_text())["estimators"]["model"]
    wanted = pong_mcts.score_estimator(lambda agents, task: stored["estimates"], "replay")
    found = json.loads(cli("rank", "random", "policy-03", "--task", "replay", "--json")[1])
    assert [row["rank"] for row in found["ranking"]] == [1, 1]
    assert found["reliability"]["rank_correlation"] == wanted.rank_correlation
    text = " ".join(cli("rank", "random", "--task", "replay")[1].split())
    assert f"rank correlation of {wanted.row()[1]}" in text and "not scores" in text


def test_rank_takes_a_run_of_ones_own_method_and_ones_own_estimator(
    cli, short_games, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_ranking.py").write_text(
        "from q_method import QLearner\n"
        "class Greedy(QLearner):\n"
        "    def agent(self, network): return network.online\n"
        "def by_length(agents, task): return print('hello') or {a: len(a) for a in agents}\n"
    )
    from own_ranking import Greedy

    assert issubclass(Greedy, QLearner)
    pong_mcts.fit(Greedy, short_games, out="q", steps=1, batch=4)
    words = "rank", "q", "medium", "--task", "replay", "--estimator", "own_ranking.py:by_length"
    assert "--method FILE.py:Greedy" in cli(*words)[2]
    _, out, _ = cli(*words, "--method", "own_ranking.py:Greedy", "--json")
    assert [row["run"] for row in json.loads(out)["ranking"]] == ["medium", "q"]
    assert "given twice" in cli("rank", "q", tmp_path / "q", "--task", "replay")[2]
