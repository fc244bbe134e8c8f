import json

import datasets
import pytest

import pong_mcts
from pong_mcts.errors import DataError, UsageError

SEARCH = ("visit_counts", "root_value", "search_path", "hidden_state")
HASHES = {
    "expert": "b4b034137a050e0e",
    "expert-small": "01efe957e0c282f2",
    "noisy": "fd41ea2f2aebea9b",
    "medium": "93772d6f76804030",
    "replay": "964abc61bc59dff2",
    "medium-expert": "47dd6df7d2e66b13",
}


def test_a_tasks_name_always_means_the_same_games(cli):
    tasks = json.loads(cli("tasks", "--json")[1])
    assert {name: task["hash"] for name, task in tasks.items()} == HASHES
    assert [name for name, task in tasks.items() if {*SEARCH} & {*task["columns"]}] == [
        "expert",
        "expert-small",
    ]
    assert tasks["replay"]["best_return"] < 0 and 80_000 < tasks["replay"]["steps"] < 120_000
    assert 18_000 < tasks["expert-small"]["steps"] < 22_000
    assert f"{tasks['noisy']['steps']:,}" in cli("tasks")[1]


@pytest.mark.parametrize("task", pong_mcts.TASKS)
def test_a_loader_gives_the_tasks_games_and_nothing_that_it_withholds(small_tasks, task):
    games, offers_search = pong_mcts.TASKS[task].games, task.startswith("expert")
    loader = pong_mcts.make_loader(small_tasks, task=task, batch_size=9, window=150, shuffle=False)
    (batch,) = loader
    for logs in pong_mcts.TASKS[task].logs.values():
        assert (logs[0].search is not None) == offers_search
    assert batch.episode_ids.tolist() == games == loader.store.episode_ids.tolist()
    for column in (batch.visit_counts, batch.root_values, batch.search_paths):
        assert (column is not None) == offers_search
    assert offers_search or not {*SEARCH} & {*loader.store.columns}
    (steps,) = pong_mcts.make_transitions(small_tasks, task=task, batch_size=600, frame_stack=1)
    assert len(steps) == 150 * len(games) and steps.next_observations.flatten(1).any(1).all()
    for column in ("ram", *SEARCH * (not offers_search)):
        with pytest.raises(UsageError, match="withholds"):
            pong_mcts.make_transitions(small_tasks, task=task, batch_size=1, columns=[column])


def test_other_games_cannot_pass_for_a_tasks(small_tasks, short_games):
    sizes = {"batch_size": 1, "window": 1, "task": "expert-small"}
    with pytest.raises(DataError, match="does not hold the games of the task"):
        pong_mcts.make_loader(short_games, **sizes)
    rows = datasets.Dataset.from_dict({"action": [0]})
    for source, options, message in [
        (rows, {}, "one dataset folder"),
        (small_tasks, {"config": "mixed"}, "its own games"),
        (small_tasks, {"split": "test"}, "its own games"),
        (small_tasks, {"episodes": [1]}, "Unknown episode"),
    ]:
        with pytest.raises(UsageError, match=message):
            pong_mcts.make_loader(source, **sizes, **options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bc --task hard", "Unknown task 'hard'"),
        ("pc --task medium", "needs hidden_state, which the task medium withholds"),
        ("bc --task noisy --labels search", "needs visit_counts"),
        ("bc --task noisy --games 3", "games are fixed"),
        ("cql --task noisy --config light", "its own games"),
        ("dt --task noisy --batch 7", "multiple of"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_built(cli, own_cache, tmp_path, words, message):
    code, _, error = cli("train", *words.split(), "--out", tmp_path / "run")
    assert code == 1 and message in error
    assert not own_cache.exists() and not (tmp_path / "run").exists()
