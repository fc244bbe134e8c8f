import datasets
import numpy as np
import pytest
import torch

import pong_mcts
from pong_mcts.dataset import configs as configs_module
from pong_mcts.dataset.write import build
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.objects import object_positions
from pong_mcts.nets.world_model import to_hidden_states


def rows_of(data, config):
    return datasets.load_dataset(str(data), config, split="train").with_format("numpy")[:]


def test_details_agree_with_the_pixels_and_the_rewards(all_players):
    details, light = rows_of(all_players, "details"), rows_of(all_players, "light")
    assert "observation" not in details and details["ram"].shape == (300, 128)
    for name in ("episode_id", "step"):
        assert np.array_equal(details[name], light[name])
    seen = object_positions(light["observation"].astype(np.uint8))
    assert np.isnan(seen[details["ball_off_court"], 0]).mean() > 0.95
    on = ~details["ball_off_court"] & ~np.isnan(seen).any(axis=1)
    # The formulas of the card. A frame shows where things were a moment before.
    pixels = [
        0.6 * details["ball_x"] - 29.5,
        *(details[n] * 96 / 210 - o for n, o in OFFSETS.items()),
    ]
    errors = abs(np.stack(pixels, axis=1) - seen)[on]
    assert on.sum() > 150 and (np.median(errors, axis=0) < 1.5).all()
    first = light["episode_id"] == 0
    scored = (details["player_score"] - details["enemy_score"])[first]
    assert np.array_equal(np.diff(scored), light["reward"][first][:-1]) and scored[-1] != 0


OFFSETS = {"ball_y": 5.7, "player_y": 3.0, "enemy_y": 3.0}


def test_a_tree_gives_the_rows_search_and_imagines_its_states(all_players):
    for config, game in (("default", 0), ("medium", 1000)):
        rows, steps = rows_of(all_players, config), [0, 60, 61, 149]
        trees = pong_mcts.search_tree(all_players, game, steps)
        for step, tree in zip(steps, trees, strict=True):
            assert tree.visit_counts.tolist() == rows["visit_counts"][step].tolist()
            assert tree.values[0] == pytest.approx(rows["root_value"][step], abs=2e-3)
            np.testing.assert_allclose(tree.hidden_states[0], rows["hidden_state"][step], atol=1e-4)
            below = np.bincount(tree.parents[1:], tree.visits[1:], len(tree.visits))
            assert np.array_equal(tree.visits, below + 1)
        model = pong_mcts.load_agent("expert" if game == 0 else "medium").model
        with torch.no_grad():
            parents = model.from_hidden_states(torch.tensor(tree.hidden_states[tree.parents[1:]]))
            latent = model.dynamics(parents, torch.tensor(tree.actions[1:]))
            np.testing.assert_allclose(
                to_hidden_states(latent.cells), tree.hidden_states[1:], atol=1e-3
            )
            np.testing.assert_allclose(
                model.predict(latent)[0].softmax(1), tree.priors[1:], atol=1e-3
            )


def test_details_hold_the_roots_of_the_trees(all_players):
    details, tree = rows_of(all_players, "details"), pong_mcts.search_tree(None, 0, 60)
    first = tree.parents == 0
    worth = (tree.rewards + tree.discounts * tree.values)[first]
    np.testing.assert_allclose(details["action_values"][60, tree.actions[first]], worth, atol=1e-4)
    np.testing.assert_allclose(details["prior"][60], tree.priors[0], atol=1e-5)
    trees = pong_mcts.search_tree(all_players, [1000, 0], [3, 60], simulations=7)
    assert [len(each.visits) for each in trees] == [8, 8]
    np.testing.assert_allclose(trees[1].priors[0], tree.priors[0], atol=1e-5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((2000, 0), "changed as it learned"),
        ((77, 0), "no logged game 77"),
        ((0, 150), "from 0 to 149"),
        (([0, 1], [1, 2, 3]), "of one length"),
        ((0, 1.5), "whole numbers"),
        ((0, list(range(100)), 9_000), "Ask for fewer"),
    ],
)
def test_a_row_without_a_tree_is_refused(all_players, row, message):
    with pytest.raises((DataError, UsageError), match=message):
        pong_mcts.search_tree(all_players, *row)


def test_a_game_without_search_has_a_tree_only_with_an_agent(tmp_path):
    pong_mcts.collect(tmp_path, 1, agent="random", max_steps=40, workers=1)
    with pytest.raises(DataError, match=r"no search.*`agent`"):
        pong_mcts.search_tree(tmp_path, 0, 0)
    with pytest.raises(UsageError, match="'random' has no world model"):
        pong_mcts.search_tree(tmp_path, 0, 0, agent="random")
    stack = rows_of(tmp_path, "light")["observation"][None, 36:]
    for name, simulations in (("expert", 9), ("medium", None)):
        tree = pong_mcts.search_tree(tmp_path, 0, 39, simulations, agent=name)
        search = pong_mcts.load_agent(name, simulations=simulations).act(stack, [None]).search
        assert tree.visit_counts.tolist() == search.visit_counts[0].tolist()
        assert tree.values[0] == pytest.approx(search.root_values[0], abs=1e-5)


def test_the_loader_reaches_details(all_players, short_games, own_cache, monkeypatch):
    for module in (configs_module, build):
        monkeypatch.setattr(module, "logs_files", lambda _: [all_players / "logs/games.parquet"])
    details, names = rows_of(all_players, "details"), ["ball_x", "ram", "prior", "step"]
    pong_mcts.load(config="light")  # So the cache has more games of it than of the details.
    for source in (all_players, None):
        (batch,) = pong_mcts.make_loader(
            source, episodes=[1], columns=names, batch_size=1, window=150
        )
        for name in names:
            np.testing.assert_allclose(batch.columns[name][0], details[name][150:], atol=1e-6)
    with pytest.raises(DataError, match="`details`"):
        pong_mcts.make_loader(short_games, columns=["ram"], batch_size=1, window=1)
