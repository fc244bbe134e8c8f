"""`view --agent`: what any policy would have done in a recorded game."""

import json
import shutil

import numpy as np
import pytest
import q_method
import torch
from hypothesis import given
from hypothesis import strategies as st
from pages import data_of, go, marked, step_of, table

import pong_mcts
from pong_mcts.errors import CheckpointError, UsageError
from pong_mcts.report import view as view_module
from pong_mcts.report.view_contents import choose_steps
from pong_mcts.spec import ACTION_NAMES

MOVES = np.array([0, 0, 1, -1, 1, -1])


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """Random play without the search, long enough to lose a point."""
    out = tmp_path_factory.mktemp("data") / "random"
    pong_mcts.collect(out, 1, agent="random", max_steps=110, workers=1)
    return out


@pytest.fixture(scope="module")
def rows(game):
    found = pong_mcts.load(game).with_format("numpy")[:]
    steps = np.maximum(np.arange(110)[:, None] + np.arange(-3, 1), 0)
    return found | {"stacks": torch.from_numpy(found["observation"].astype(np.uint8)[steps])}


@pytest.fixture
def explain(game, tmp_path):
    """The agent's part of the page, with its columns as arrays."""

    def write(agent, **options):
        (tmp_path / "agent.html").unlink(missing_ok=True)
        result = pong_mcts.view(game, tmp_path / "agent.html", agent=agent, **options)
        data = data_of(tmp_path / "agent.html")
        columns = {k: np.array(v, float) / 1000 for k, v in data["agent"]["columns"].items()}
        return data["agent"] | {"columns": columns, "marks": data["marks"], "result": result}

    return write


def train(method, game, out, **settings):
    pong_mcts.fit(method, game, config="light", out=out, steps=3, batch=8, **settings)
    return out


def test_the_experts_advice_before_each_lost_point(cli, visit, game, rows, tmp_path):
    path = tmp_path / "page.html"
    code, out, _ = cli(
        "view", game, "--agent", "expert", "--simulations", 8, "--out", path, "--json"
    )
    result, page = json.loads(out), visit(path)
    labels = pong_mcts.label(game, "expert", config="light", simulations=8)[:]
    choices = np.array([line[0] for line in labels["search_path"]])
    differs = MOVES[choices] != MOVES[rows["action"]]
    assert (code, result["agent"], result["disagreements"]) == (0, "expert", differs.sum())
    assert marked(page, "disagreements") == np.flatnonzero(differs).tolist()

    lost, values = np.flatnonzero(rows["reward"] < 0).tolist(), labels["root_value"]
    assert [point["step"] for point in result["lost_points"]] == lost != []
    for point in result["lost_points"]:
        in_time = [t for t in range(point["step"] - 29, point["step"] - 1) if differs[t]]
        key = max(in_time, key=lambda t: values[t] - values[t + 2])
        page.keyboard.press("v")
        assert step_of(page) == point["key_step"] == key
        assert page.inner_text("#choice").split()[0] == ACTION_NAMES[choices[key]]
        assert page.inner_text("#verdict") == "Agent disagrees"
        assert table(page, "agent")["Visit count"].tolist() == labels["visit_counts"][key]
        assert f"point that was lost at step {point['step']}" in page.inner_text("#agent .remark")
    assert "A key step is" in page.inner_text("#overview")
    for step in range(point["step"] - 6, point["step"]):
        go(page, step)
        unvisited = labels["visit_counts"][step][rows["action"][step]] == 0
        assert ("never visited" in page.inner_text("#agent .remark")) == unvisited
        assert (page.inner_text("#agent .played .q") == "unvisited") == unvisited
    strip = page.locator("#rallies .strip").first.locator("span")
    red = strip.evaluate_all("all => all.map(cell => cell.classList.contains('differs'))")
    assert red == differs[lost[0] - 29 : lost[0] + 1].tolist()
    strip.nth(20).click()
    assert step_of(page) == lost[0] - 9


def test_the_reader_chooses_what_counts_as_a_disagreement(show, game, rows):
    page, actions = show(game, agent=lambda _: [0.55, 0, 0.2, 0.05, 0.2, 0]), rows["action"]
    go(page, 0)
    assert table(page, "agent")["Probability"].tolist() == [0.55, 0, 0.2, 0.05, 0.2, 0]
    rules = {"Any other": actions > 0, "Only strong": MOVES[actions] < 0, "move": actions > 1}
    for rule, differs in rules.items():
        page.click(f"#rule button:has-text('{rule}')")
        steps = np.flatnonzero(differs).tolist()
        page.reload()
        assert marked(page, "disagreements") == steps
        assert rule in page.inner_text("#rule [aria-pressed=true]")
        for key, step in (("End", 110), ("d", steps[-1]), ("d", steps[-2]), ("f", steps[-1])):
            page.keyboard.press(key)
            assert step_of(page) == step


def test_tied_actions_all_count_as_the_agents_choice(explain):
    found = explain("random")
    assert found["marks"]["otherActions"] == [] and found["result"]["disagreements"] == 0
    assert found["result"]["lost_points"][0]["key_step"] is None


def test_a_function_with_state_is_told_the_recorded_game(explain, rows):
    class Diary:
        def reset(self):
            self.seen, self.told = [], []

        def observe(self, action, reward):
            self.told.append((action, reward))

        def __call__(self, frames):
            self.seen.append(frames)
            return 2

    found = explain(diary := Diary(), frame_stack=2)
    np.testing.assert_equal(diary.seen, rows["stacks"][:, 2:].numpy())
    assert diary.told == [*zip(rows["action"], rows["reward"], strict=True)]
    assert found["name"] == "Diary" and {*found["best"]} == {2**2}


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize("wrap", [lambda module: module, torch.jit.script], ids=["plain", "script"])
def test_a_greedy_module_shows_its_outputs(explain, rows, wrap):
    class Masked(torch.nn.Module):
        def forward(self, stacks):
            scores = stacks[:, -1, 20:80, 80:86, 1].float().mean(1)
            return scores.masked_fill(torch.arange(6) == 5, -torch.inf)

    columns, expected = explain(wrap(Masked()))["columns"], Masked()(rows["stacks"]).numpy()
    assert [*columns] == ["output"] and np.isnan(columns["output"][:, 5]).all()
    assert columns["output"][:, :5] == pytest.approx(expected[:, :5], abs=6e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "settings"), [("bc", {"core": "gru"}), ("dt", {"context": 4})])
def test_a_run_with_memory_gets_the_recorded_history(game, tmp_path, method, settings):
    """Its probabilities of the recorded actions must be those that it had when it played them."""
    agent = pong_mcts.load_agent(train(method, game, tmp_path / "run", **settings), temperature=3)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # Three updates leave the history without much effect.
        for name, weight in agent.policy.named_parameters():
            if "head" in name or "embedding" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator))
    pong_mcts.collect(tmp_path / "own", 1, agent=agent, epsilon=0.5, max_steps=110, workers=1)
    own = pong_mcts.load(tmp_path / "own").with_format("numpy")[:]
    pong_mcts.view(tmp_path / "own", tmp_path / "page.html", agent=agent)
    shown = np.array(data_of(tmp_path / "page.html")["agent"]["columns"]["probability"]) / 1000
    played = 2 * (np.exp(own["behaviour_logprob"]) - 0.5 / 6)
    assert shown[np.arange(110), own["action"]] == pytest.approx(played, abs=1e-3)
    assert own["reward"].any() and shown.std(0).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cql", "bcq", "iql"])
def test_q_learning_runs_show_their_q_values(explain, visit, game, rows, tmp_path, method):
    run = train(method, game, tmp_path / "run", learning_rate=0.3)
    online = pong_mcts.load_network(run).online
    with torch.no_grad():
        q = (online.q_and_logits if method == "bcq" else online)(rows["stacks"])
    q = (q if method == "cql" else q[0]).numpy()
    assert abs(q.mean()) > 0.003 and q.std(1).mean() > 0.002
    assert explain(run)["columns"]["q"] == pytest.approx(q, abs=6e-4)
    page = visit(tmp_path / "agent.html", "#step=50")
    assert table(page, "agent")["Q-value"] == pytest.approx(q[50], abs=6e-4)

    alone = explain(shutil.copy(run / "model.safetensors", tmp_path / "copy.safetensors"))
    assert ("q" in alone["columns"]) == (method == "bcq") != ("state.safetensors" in alone["note"])
    if method == "cql":
        advantages = q - q.mean(1, keepdims=True)
        assert alone["columns"]["advantage"] == pytest.approx(advantages, abs=6e-4)


def test_a_run_of_a_users_method_from_the_command_line(cli, game, rows, tmp_path):
    run, page = train(q_method.QLearner, game, tmp_path / "run"), tmp_path / "page.html"
    assert "--method FILE.py:QLearner" in cli("view", game, "--agent", run, "--out", page)[2]
    method = f"{q_method.__file__}:QLearner"
    code, out, _ = cli("view", game, "--agent", run, "--method", method, "--out", page)
    choices = pong_mcts.load_network(run, method=q_method.QLearner).target(rows["stacks"]).argmax(1)
    assert data_of(page)["agent"]["best"] == (2**choices).tolist()
    count = (MOVES[choices] != MOVES[rows["action"]]).sum()
    assert code == 0 and f"run would have moved the paddle differently at {count} of 110" in out


def test_an_agent_built_on_mcts_shows_its_search(show, game):
    class Searcher:
        def act(self, stacks, memories):
            uniform, zeros = np.full((1, 6), 1 / 6), np.zeros(1)

            def step(state, action):
                return action == 3, 0.5, uniform, zeros, state

            self.found = pong_mcts.mcts(uniform, zeros, zeros, step, simulations=9, rule="gumbel")
            return pong_mcts.Decision(np.eye(6)[self.found.actions], search=self.found)

    page = show(game, agent=(agent := Searcher()))
    np.testing.assert_equal(table(page, "agent")["Visit count"], agent.found.visit_counts[0])
    assert page.inner_text("#agent .line b").split()[0] == "LEFT"


def test_a_users_agent_shows_the_numbers_in_its_decision(show, game):
    class Own:
        def act(self, stacks, memories):
            q = np.arange(6)[None] / 10
            return pong_mcts.Decision(np.eye(6)[[5]], q_values=q, details={"<b>Risk": 1 - q})

    page = show(game, agent=Own())
    found = table(page, "agent")
    assert [*found] == ["<b>Risk", "Q-value"] and page.inner_text("#agent .value b") == "0.500"
    assert found["Q-value"] == pytest.approx(np.arange(6) / 10) == 1 - found["<b>Risk"]


def test_an_agent_with_no_simulations_shows_its_prior(explain):
    found = explain(pong_mcts.load_agent("medium"), simulations=0)
    assert found["name"] == "medium" and [*found["columns"]] == ["prior"] and "trees" not in found


def test_mistakes_write_nothing(game, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(view_module, "MAX_SIMULATIONS", 1_100)
    for options, error, message in (
        ({"simulations": 5}, UsageError, "Give `agent` too"),
        ({"agent": "./nowhere"}, CheckpointError, "no run or checkpoint"),
        ({"agent": "expert"}, UsageError, "Use at most 10"),
        ({"agent": "expert", "temperature": 1}, UsageError, "Leave out `temperature`"),
        ({"agent": lambda _: 6}, UsageError, "from 0 to 5"),
    ):
        with pytest.raises(error, match=message):
            pong_mcts.view(game, **options)
    assert [*tmp_path.iterdir()] == []


@given(st.sets(st.integers(0, 39)), st.sets(st.integers(0, 39)), st.integers(0, 50))
def test_trees_go_to_the_wanted_steps_first(first, second, count):
    groups = [np.array(sorted(group), int) for group in (first, second)]
    chosen = {*choose_steps(groups, 40, count).tolist()}
    assert len(chosen) == min(count, 40)
    assert all(chosen <= group or group <= chosen for group in (first, first | second))
