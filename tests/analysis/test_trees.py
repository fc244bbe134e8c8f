import json
import runpy
from dataclasses import fields

import numpy as np
import pytest
import torch
from oracles import ROOT

import pong_mcts
from pong_mcts import PongError, SearchTree, search_tree, search_trees
from pong_mcts.analysis import searches
from pong_mcts.runtime.cache import NAME_FILE


def test_a_configs_trees_give_its_rows_and_read_as_traces(all_players):
    stored = pong_mcts.load(all_players, "medium").with_format("numpy")[:]
    trees = search_trees(all_players, config="medium")
    found = trees.with_format("numpy")[:]
    assert trees.cache_files and "hidden_states" not in found
    for name in "episode_id", "step", "visit_counts":
        np.testing.assert_equal(found[name], stored[name])
    assert found["chosen_action"].tolist() == [path[0] for path in stored["search_path"]]
    assert (found["parents"] < np.arange(17)).all()
    row, node = np.nonzero(found["parents"] == 0)
    q = found["rewards"] + found["discounts"] * found["values"]
    at_root = found["action_values"][row, found["actions"][row, node]]
    np.testing.assert_allclose(at_root, q[row, node], atol=1e-6)
    batch = next(iter(torch.utils.data.DataLoader(trees.with_format("torch"), batch_size=4)))
    assert batch["priors"].shape == (4, 17, 6)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_chosen_rows_hold_the_trees_of_search_tree(short_games, workers, monkeypatch):
    monkeypatch.setattr(searches, "_NODES_PER_JOB", 6)  # Less than a tree.
    rows = [300, 60, 130, 61, 60]
    trees = search_trees(short_games, rows=rows, hidden_states=True, workers=workers)
    assert {*trees.column_names} == {field.name for field in fields(SearchTree)}
    wanted = search_tree(short_games, *np.divmod(rows, 130))
    for row, tree in zip(trees.with_format("numpy"), wanted, strict=True):
        for name, values in row.items():
            np.testing.assert_allclose(values, getattr(tree, name), atol=1e-4, err_msg=name)


def test_a_repeated_call_takes_no_room_and_changed_weights_give_new_trees(own_cache):
    agent = pong_mcts.load_agent("medium", simulations=2)
    first, again = (search_trees(None, agent, rows=[40]) for _ in range(2))
    assert first.cache_files == again.cache_files
    (named,) = {file.read_text() for file in own_cache.glob(f"trees/*/{NAME_FILE}")}
    assert named.startswith(f"{len(first)} tree(s): config ")
    agent.world_model.value_head.bias.data += 1
    assert search_trees(None, agent, rows=[40])[0]["values"][0] > first[0]["values"][0] + 0.5
    assert not (own_cache / "release").exists() and len([*own_cache.glob("trees/*/")]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "replay"}, "changed as it learned"),
        ({"agent": "random"}, "has no world model"),
        ({"rows": []}, "row indices"),
        ({"workers": 0}, "workers must be"),
        ({"hidden_states": True, "simulations": 10_000}, "GB free"),
    ],
)
def test_mistakes_are_named_before_any_search(own_cache, options, message):
    with pytest.raises(PongError, match=message):
        search_trees(None, **options)
    assert not [*own_cache.glob("trees/*")]


def test_a_large_tree_is_grown_only_from_the_row_that_was_asked_for(monkeypatch):
    agent, batches = pong_mcts.load_agent("medium", simulations=4), []
    monkeypatch.setattr("pong_mcts.game.agent._NODES_AT_ONCE", 3)  # Less than a tree.
    agent.world_model.value_head.register_forward_hook(lambda *call: batches.append(len(call[2])))
    assert [tree.step for tree in search_tree(None, 0, [30, 20], agent=agent)] == [30, 20]
    assert batches == [1] * 2 * 5


def test_too_many_rows_are_refused_before_they_are_made():
    with pytest.raises(PongError, match="Ask for fewer"):
        search_tree(None, np.zeros((10**5, 1), int), np.zeros(10**5, int))


def test_the_example_rolls_out_the_two_actions_of_overruled_priors(all_players, tmp_path):
    example, data = runpy.run_path(str(ROOT / "examples/overruled_priors.py")), str(all_players)
    labels = pong_mcts.label(data, "medium", config="medium", rows=range(60))[:]
    pairs = np.c_[[path[0] for path in labels["search_path"]], np.argmax(labels["prior"], 1)]
    rows = example["overruled_rows"](data, "medium", 60)
    assert rows["actions"].tolist() == [[a, b] for a, b in pairs.tolist() if a != b]
    example["main"]("medium", rows=60, pairs=2, out=tmp_path / "out.json", data=data)
    found = json.loads((tmp_path / "out.json").read_bytes())
    assert found["overruled"] == len(rows["step"])
    assert min(found["samples"]["top tenth"]["expected"]) > np.median(rows["expected"])
    # Wilson's interval for 8 of 10 is 0.490 to 0.943.
    returns = np.array([[1, -1]] * 8 + [[-1, 1]] * 2 + [[0.5, 1]] * 2)
    assert example["summary"](np.zeros(12), returns)["Search was right"] == "80% (49% to 94%)"


@pytest.mark.parametrize("agent", ["medium", "expert"])
def test_the_page_gives_the_figures_of_the_result_files(agent):
    summary = runpy.run_path(str(ROOT / "examples/overruled_priors.py"))["summary"]
    found = json.loads((ROOT / f"results/search/overruled.{agent}.json").read_bytes())
    page = (ROOT / "results/README.md").read_text()
    assert f"{found['overruled']:,} of {found['rows']:,} rows" in page
    for name, sample in found["samples"].items():
        figures = summary(np.array(sample["expected"]), np.array(sample["returns"]))
        assert " | ".join([f"`{agent}`", name, *figures.values()]) in page
