"""Each example, run small. d3rlpy's needs an environment of its own: `scripts/test_peers`."""

import json
import re
import runpy

import matplotlib
import numpy as np
import pytest
import torch
import typer
from oracles import ROOT

import pong_mcts
from pong_mcts.runtime.files import sha256_file

SMALL = {
    "q_learning": {"config": "light", "updates": 3},
    "with_lightning": {"updates": 3},
    "with_trainer": {"config": "light", "updates": 3},
    "own_games": {"out": "mine"},
    "recurrent": {"out": "run", "updates": 3},
}
EXPERIMENTS = "dagger", "offline_to_online", "q_values", "world_model"


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def run_json(run):
    return json.loads((run / "run.json").read_bytes())


def test_none_is_left_out():
    found = {path.stem for path in ROOT.glob("examples/*.py")}
    others = "overruled_priors", "probes", "with_d3rlpy", "with_stable_baselines3"
    assert found == {*SMALL, *EXPERIMENTS, *others}


@pytest.mark.slow
def test_the_notebook_goes_from_rows_to_a_score(small_tasks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    cells = json.loads((ROOT / "examples/tour.ipynb").read_bytes())["cells"]
    names = {"__name__": "__main__"}
    with matplotlib.rc_context({"backend": "agg"}):
        for cell in (cell for cell in cells if cell["cell_type"] == "code"):
            assert cell["outputs"] == [], "Commit the notebook without its outputs."
            exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
            if "parameters" in cell["metadata"].get("tags", ()):
                names |= {"SOURCE": small_tasks, "UPDATES": 4, "GAMES": 1}
        names["plt"].close("all")

    run = tmp_path / "runs/notebook/expert-small-0"
    first, *_, last = json.loads((run / "curve.json").read_bytes())
    assert last["hidden"] < first["hidden"]
    agent = pong_mcts.load_agent(run, method=names["HiddenStateCloning"])
    score = pong_mcts.evaluate(agent, 1, "sticky").mean_return
    assert f"Mean return: {score:.1f} " in capsys.readouterr().out


@pytest.mark.slow
def test_probes_read_the_paddle_from_hidden_states(all_players, tmp_path, capsys):
    main = example("probes")["main"]
    main(all_players, tmp_path / "probes.png", stride=1)
    errors = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert len(errors) == 8 and float(errors["hidden state"][2]) < 15
    assert (tmp_path / "probes.png").is_file()


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.slow
def test_it_ends_with_the_score_of_a_whole_game(name, short_games, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main = example(name)["main"]
    main(str(short_games), episodes=1, **SMALL[name])
    score = float(re.search(r"Mean return: (.*)", capsys.readouterr().out)[1])
    if name == "own_games":
        assert score == sum(pong_mcts.load("mine", "light")["reward"][:]) > -21
    else:
        assert -21 <= score < -15  # Three updates teach nothing.


def test_the_recurrent_method_skips_padding_and_plays_as_it_trains(short_games):
    method, rows = example("recurrent")["RecurrentCloning"](), pong_mcts.load(short_games, "light")
    torch.manual_seed(0)
    network = method.network(None)
    batch = pong_mcts.collate_sequences([rows[40:46], rows[60:62]])
    agent, memories, nlls = method.agent(network), [None, None], []
    for t in range(6):
        decision = agent.act(batch.observations[:, t].repeat(1, 4, 1, 1, 1).numpy(), memories)
        logprobs = (0.25 * torch.tensor(decision.probabilities).log()).log_softmax(1)
        nlls += [-logprobs[b, batch.actions[b, t]] for b in range(2 if t < 2 else 1)]
        memories = decision.memories
    term = method.losses(network, batch, 0)["cloning"]
    assert term.size == 8 and term.mean.item() == pytest.approx(np.mean(nlls), rel=1e-4)


@pytest.mark.slow
def test_stable_baselines3_is_scored_on_the_stacks_that_it_trained_on(monkeypatch, capsys):
    names, shown = example("with_stable_baselines3"), []
    predict = names["PPO"].predict

    def watched(model, stacks, **options):
        shown.append(stacks[0].copy())
        return predict(model, stacks, **options)

    evaluate, played = pong_mcts.evaluate, []
    monkeypatch.setattr(names["PPO"], "predict", watched)
    monkeypatch.setattr(
        pong_mcts, "evaluate", lambda *a: played.append(evaluate(*a, max_steps=70)) or played[0]
    )
    names["main"](steps=128, num_envs=1, episodes=1)
    assert f"Mean return: {played[0].mean_return}" in capsys.readouterr().out

    (log,), env = played[0].logs, names["make_env"]()
    first, _ = env.reset(seed=log.plan.start.seed, options={"noops": log.plan.start.noops})
    np.testing.assert_equal(shown[-70:], [first, *(env.step(a)[0] for a in log.actions[:-1])])


def test_dagger_trains_on_the_experts_labels_of_its_own_games(short_games, tmp_path, monkeypatch):
    fit, trained_on = pong_mcts.fit, {}

    def watched_fit(method, splits, out, **options):
        trained_on[out.name] = splits["train"]
        return fit(method, splits, out=out, **options)

    monkeypatch.setattr(pong_mcts, "fit", watched_fit)
    main = example("dagger")["main"]
    with pytest.raises(typer.BadParameter, match="has 1,040 training rows, and this needs 11,040"):
        main(str(short_games), tmp_path)
    small = {"first_games": 1, "rounds": 1, "labels_per_round": 8, "updates": 1}
    main(str(short_games), tmp_path, episodes=1, max_steps=2, **small)

    results = json.loads((tmp_path / "results.json").read_bytes())
    assert [f"{found['arm']}-{found['labels']}" for found in results] == [*trained_on]
    sizes = {name: len(rows) for name, rows in trained_on.items()}
    assert sizes == {"start-0": 130, "dagger-8": 138, "demonstrations-8": 138}
    new, played = trained_on["dagger-8"][130:], pong_mcts.load(tmp_path / "games-1", "light")
    assert new["action"] == played["action"][:]
    tree = pong_mcts.search_tree(tmp_path / "games-1", 3, 1, agent="expert")
    assert new["visit_counts"][-1] == tree.visit_counts.tolist()
    assert trained_on["demonstrations-8"]["episode_id"][130:] == [1] * 8


@pytest.mark.slow
@pytest.mark.parametrize("task", ["medium", None])
def test_each_online_round_goes_on_from_the_last_with_more_games(
    task, small_tasks, tmp_path, monkeypatch
):
    monkeypatch.setattr("pong_mcts.nets.mlp._MOST_EPOCHS", 1)
    small = {"steps": 1_600, "rounds": 2, "updates": 1, "episodes": 1, "max_steps": 2}
    example("offline_to_online")["main"](out := tmp_path / "out", task, **small)

    results = json.loads((out / "results.json").read_bytes())
    assert [found["steps"] for found in results] == [0] * bool(task) + [800, 1_600]
    last = run_json(out / "round-2")
    assert last["settings"]["init"] == sha256_file(out / "round-1/model.safetensors")
    offline = pong_mcts.TASKS[task].games if task else []
    games = last["results"]["train_games"]
    assert games[: len(offline)] == offline and len(games) == len(offline) + 16


@pytest.mark.parametrize("method", ["cql", "iql"])
def test_q_values_are_set_beside_those_of_rollouts(method, small_tasks, tmp_path, capsys):
    run, out = tmp_path / method, tmp_path / "values.json"
    pong_mcts.fit(method, small_tasks, task="medium", out=run, steps=1, batch=8)
    main = example("q_values")["main"]
    main([run], out, str(small_tasks), games=1, rows=2, max_steps=40)

    found = {k: np.array(v) for k, v in json.loads(out.read_bytes())[str(run)].items()}
    assert set(found["true"].ravel().round(3)) <= {
        0,
        *(s * round(0.98**t, 3) for t in range(40) for s in (1, -1)),
    }
    assert found["true"].any()
    errors, is_taken = found["learned"] - found["true"], np.eye(6, dtype=bool)[found["actions"]]
    printed = [float(x) for x in re.findall(r"true Q = (\S+)", capsys.readouterr().out)]
    assert printed == pytest.approx([errors[is_taken].mean(), errors[~is_taken].mean()], abs=1e-3)
    with pytest.raises(typer.BadParameter, match="exists"):
        main([run], out)


def test_the_world_model_reads_positions_that_follow_the_ram():
    names, env = example("world_model"), pong_mcts.make_env(details=True)
    env.reset(seed=0)
    steps = [env.step(2 + turn // 4 % 2) for turn in range(45)][20:]
    seen = names["positions"](torch.from_numpy(np.stack([step[0] for step in steps])))
    for name, column in zip(names["POSITIONS"], seen.T, strict=True):
        assert np.corrcoef(column, [step[4][name] for step in steps])[0, 1] > 0.9, name


def test_the_world_model_is_scored_on_what_the_emulator_does(short_games, tmp_path, monkeypatch):
    names = example("world_model")
    make_loader = pong_mcts.make_loader

    def without_task(source, task, **options):  # The small release has no validation games.
        return make_loader(short_games, config="light", **options)

    monkeypatch.setattr(pong_mcts, "make_loader", without_task)
    tests = names["held_out"](str(short_games), 12, 0)
    played, others = tests["played"], tests["never played"]
    assert (played.actions != others.actions).all() and torch.equal(played.past, others.past)
    # Within five steps our actions move our paddle, but seldom the ball.
    same = (played.future == others.future).all(1).float().mean(0)
    assert same[0] < 0.5 < same[3]

    names["main"](tmp_path / "errors.json", str(short_games), steps=250, updates=2, rows=12)
    results = json.loads((tmp_path / "errors.json").read_bytes())
    still = (others.past[:, -1, 0] - others.future[:, -1, 0]).abs().mean()
    assert len(results) == 6 and results[1]["errors"][-1][0] == pytest.approx(float(still))
