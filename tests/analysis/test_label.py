import datasets
import numpy as np
import pytest
from safetensors.numpy import save_file

import pong_mcts
from pong_mcts import label
from pong_mcts.errors import PongError
from pong_mcts.game.agent import Decision
from pong_mcts.search.mcts import SearchResult


@pytest.fixture(scope="module")
def own_games(tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    pong_mcts.collect(out, 2, agent=lambda frame: int(frame.sum()) % 6, max_steps=40, workers=1)
    return out


def test_the_player_that_made_the_rows_gives_their_own_labels(short_games):
    stored = pong_mcts.load(short_games, split="test")
    labelled = label(short_games, simulations=6, split="test")
    assert list(labelled.features.items())[:-2] == list(stored.features.items())
    assert labelled.column_names[-2:] == ["prior", "action_values"]
    found, wanted = (rows.with_format("numpy")[:] for rows in (labelled, stored))
    for name in ("observation", "action", "reward", "episode_id", "step", "behaviour_logprob"):
        assert np.array_equal(found[name], wanted[name])
    # Floating-point error in a batch of another size can send a search down another branch.
    assert np.mean([*map(np.array_equal, found["search_path"], wanted["search_path"])]) > 0.95
    assert (found["visit_counts"] == wanted["visit_counts"]).all(axis=1).mean() > 0.95
    assert (found["root_value"] == wanted["root_value"]).mean() > 0.9
    np.testing.assert_allclose(found["hidden_state"], wanted["hidden_state"], atol=1e-4)


def test_any_rows_of_a_users_games_get_the_trees_of_that_agent(own_games):
    indices = [79, 40, 30, 41, 30]
    rows = label(own_games, "medium", rows=indices).with_format("numpy")[:]
    assert (40 * rows["episode_id"] + rows["step"]).tolist() == indices
    trees = pong_mcts.search_tree(own_games, rows["episode_id"], rows["step"], agent="medium")
    assert rows["visit_counts"].tolist() == [tree.visit_counts.tolist() for tree in trees]
    np.testing.assert_allclose(rows["root_value"], [tree.values[0] for tree in trees], atol=1e-3)
    np.testing.assert_allclose(rows["hidden_state"], [t.hidden_states[0] for t in trees], atol=1e-4)
    np.testing.assert_allclose(rows["prior"], [tree.priors[0] for tree in trees], atol=1e-5)
    np.testing.assert_allclose(rows["action_values"], [t.action_values for t in trees], atol=1e-5)


def test_the_experts_priors_and_q_values_are_those_of_the_details(all_players):
    found = label(all_players, config="light", rows=[60, 200])[:]
    details = pong_mcts.load(all_players, "details")[[60, 200]]
    for name in "prior", "action_values":
        np.testing.assert_allclose(found[name], details[name], atol=1e-4)


def test_an_agent_built_on_mcts_gives_its_prior_and_q_values(own_games):
    class Bandit:
        def act(self, stacks, memories):
            prior, zeros = (
                np.tile([0.1, 0.1, 0.2, 0.2, 0.2, 0.2], (len(stacks), 1)),
                np.zeros(len(stacks)),
            )
            found = pong_mcts.mcts(
                prior, zeros, zeros, lambda s, a: (a / 10, 0, prior, zeros, s), rule="gumbel"
            )
            return Decision(np.eye(6)[found.actions], search=found)

    row = label(own_games, Bandit(), rows=[7])[0]
    assert row["prior"] == pytest.approx([0.1, 0.1, 0.2, 0.2, 0.2, 0.2])
    assert row["action_values"] == pytest.approx(np.arange(6) / 10)


def test_labelled_rows_join_the_experts_and_reach_a_loader(own_games, short_games):
    labelled = label(own_games, config="light", simulations=4)
    assert "hidden_state" not in labelled.column_names and len(labelled) == 80
    (batch,) = pong_mcts.make_loader(
        labelled, batch_size=2, window=40, shuffle=False, columns=["visit_counts"]
    )
    assert batch.columns["visit_counts"].flatten(0, 1).tolist() == labelled["visit_counts"][:]
    expert = pong_mcts.load(short_games, "light").remove_columns("behaviour_logprob")
    assert len(datasets.concatenate_datasets([expert, labelled])) == len(expert) + 80
    # Two games with one id, as rounds of collecting give them, and a format.
    twice = datasets.concatenate_datasets([labelled.take(40)] * 2).with_format("torch")
    assert label(twice, simulations=4)["visit_counts"][:] == labelled["visit_counts"][:40] * 2


class Counter:
    """Its root value is the number of steps that it has seen of the game."""

    def __init__(self):
        self.actions = []

    def act(self, stacks, memories):
        seen = np.array([memory or 0 for memory in memories])
        search = SearchResult(0 * seen, np.eye(6, dtype=int)[0 * seen], seen, [[0]] * len(seen))
        return Decision(np.eye(6)[0 * seen], seen + 1, search)

    def observe(self, actions, rewards):
        self.actions += actions.tolist()


def test_an_agent_with_a_memory_sees_each_game_from_its_start(own_games):
    rows = label(own_games, agent := Counter(), rows=[45, 3, 7, 40])
    assert rows["root_value"][:] == rows["step"][:] == [5, 3, 7, 0]
    played = pong_mcts.load(own_games)["action"][:]
    assert agent.actions == played[:8] + played[40:46]
    assert {"hidden_state", "prior"}.isdisjoint(rows.column_names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "random"}, "'random' does not search"),
        ({"simulations": 0}, "at least one simulation"),
        ({"agent": "exprt"}, "no run or checkpoint at exprt"),
        ({"split": "valid"}, "Unknown split 'valid'"),
        ({"config": "episodes"}, "Unknown config 'episodes'"),
        ({"rows": [0, 10**7]}, "got 10000000"),
        ({"rows": range(10**11)}, "got 99999999999"),
        ({"rows": [0.5]}, "row indices"),
    ],
)
def test_mistakes_are_named_before_the_release_is_built(own_cache, options, message):
    with pytest.raises(PongError, match=message):
        label(None, **{"simulations": None if "agent" in options else 1} | options)
    assert not (own_cache / "release").exists()


def test_rows_without_their_earlier_frames_are_refused(own_games):
    with pytest.raises(PongError, match="Row 0 is step 5 of game 0"):
        label(pong_mcts.load(own_games).select([5, 6]), simulations=1)


@pytest.mark.parametrize("has_scoreboard", [True, False])
def test_imported_data_is_searched_but_not_replayed(own_games, tmp_path, has_scoreboard):
    played, data = pong_mcts.load(own_games, "light").with_format("numpy")[:40], tmp_path / "data"
    frames = played["observation"].astype(np.uint8)
    frames[:, :11] *= has_scoreboard
    save_file({"obs": frames, "actions": played["action"]}, tmp_path / "file")
    pong_mcts.import_file(tmp_path / "file", data)
    wanted = label(own_games, "medium", rows=range(40))["visit_counts"][:]
    assert label(data, "medium")["visit_counts"][:] == wanted
    assert pong_mcts.search_trees(data, "medium")["visit_counts"][:] == wanted
    for call in (
        lambda: pong_mcts.search_tree(data, 0, 0, agent="expert"),
        lambda: pong_mcts.true_action_values(data, 0, 0, "random"),
    ):
        with pytest.raises(PongError, match=r"imported data.*cannot be replayed"):
            call()
