import json
from functools import partial

import datasets
import minari
import numpy as np
import pytest
from safetensors.numpy import load_file
from small_release import cut

import pong_mcts
from pong_mcts.dataset import tasks
from pong_mcts.dataset.configs import bundled_games, held_games
from pong_mcts.dataset.write import build as release
from pong_mcts.errors import DataError, UsageError
from pong_mcts.ops.png import decode_png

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
    listed = json.loads(cli("tasks", "--json")[1])
    assert {name: task["hash"] for name, task in listed.items()} == HASHES
    assert [name for name, task in listed.items() if {*SEARCH} & {*task["columns"]}] == [
        "expert",
        "expert-small",
    ]
    assert listed["replay"]["best_return"] < 0 and 80_000 < listed["replay"]["steps"] < 120_000
    assert 18_000 < listed["expert-small"]["steps"] < 22_000
    assert f"{listed['noisy']['steps']:,}" in cli("tasks")[1]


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


def test_validation_games_are_fixed_and_no_task_trains_on_them():
    expert, medium = list(range(8, 90, 10)), list(range(1008, 1050, 10))
    found = {name: task.validation_games for name, task in pong_mcts.TASKS.items()}
    assert found == {
        "expert": expert,
        "expert-small": [8],
        "noisy": list(range(98, 180, 10)),
        "medium": medium,
        "replay": [2037, 2043, 2058, 2079],
        "medium-expert": [8, *medium],
    }
    trained = {game for task in pong_mcts.TASKS.values() for game in task.games}
    assert not trained & {game for games in found.values() for game in games}


@pytest.fixture(scope="class")
def short_release(tmp_path_factory):
    """The starts of a few games in place of the bundled release, with a cache of their own."""
    ids = {0, 1, 8, 1000, 1008, 2000}
    logs = [
        cut(g) for g in bundled_games(["default", "medium", "replay"]) if g.plan.episode_id in ids
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PONG_MCTS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(tasks, "_bundled", lambda _: logs)
        patch.setattr(release, "bundled_games", lambda configs: held_games(logs, configs))
        patch.setattr("pong_mcts.runtime.ray_cluster.default_workers", lambda: 1)
        for name, task in list(tasks.TASKS.items()):
            takes = {"default": 1, "medium": 1} if name == "medium-expert" else task.takes
            patch.setitem(tasks.TASKS, f"short-{name}", tasks.Task(task.asks, takes, task.columns))
        yield


@pytest.mark.usefixtures("short_release")
class TestTheBundledRelease:
    @pytest.mark.parametrize(
        ("task", "split", "games", "workers"),
        [
            ("short-expert", "train", [0, 1], 2),
            ("short-medium-expert", "validation", [8, 1008], 1),
            ("short-replay", "train", [2000], 1),
        ],
    )
    def test_replayed_games_give_the_batches_of_their_rows(self, task, split, games, workers):
        named = {"task": task, "split": split, "build_workers": workers}
        sizes = {"batch_size": 3, "window": 40, "frame_stack": 2, "stop_at_points": True}
        loader = pong_mcts.make_loader(**named, **sizes)
        rows = pong_mcts.load(task=task, split=split)
        assert loader.episode_ids == games and len(rows) == 150 * len(games)
        assert rows.column_names == list(tasks.TASKS[task].columns)
        assert list(loader) == list(pong_mcts.make_loader(rows, **sizes))
        (steps,) = pong_mcts.make_transitions(**named, batch_size=999, shuffle=False)
        last = list(tasks.TASKS[task].logs_of(split).values())[-1][-1]
        assert np.array_equal(steps.next_observations[-1, -1], decode_png(last.final_frame))

    def test_exports_hold_the_tasks_games_and_columns_only(self, cli, tmp_path):
        task = "short-medium-expert"
        rows = pong_mcts.load(task=task).with_format("numpy")[:]
        assert np.unique(rows["episode_id"]).tolist() == [0, 1000]
        stream = pong_mcts.load(task=task, streaming=True).select_columns("episode_id")
        assert [row["episode_id"] for row in stream] == rows["episode_id"].tolist()
        assert cli("export", tmp_path / "file", "--task", task)[0] == 0
        renamed = {"observation": "obs", "action": "actions"}
        expected = {renamed.get(name, name): values for name, values in rows.items()}
        np.testing.assert_equal(load_file(tmp_path / "file"), expected)

        pong_mcts.export(None, tmp_path / "minari", "minari", task=task, split="validation")
        exported = minari.MinariDataset(tmp_path / "minari/data")
        games = exported.storage.get_episode_metadata([0, 1])
        assert [game["episode_id"] for game in games] == [8, 1008] and len(exported) == 2
        assert list(exported[1].infos) == ["behaviour_logprob"]

        pong_mcts.export(None, tmp_path / "expert", task="short-expert")
        options = {"batch_size": 2, "window": 150, "shuffle": False, "hidden_states": True}
        (batch,) = pong_mcts.make_loader(task="short-expert", **options)
        arrays = load_file(tmp_path / "expert")
        np.testing.assert_equal(arrays["hidden_state"], batch.hidden_states.flatten(0, 1).numpy())
        paths = pong_mcts.load(task="short-expert").with_format("numpy")["search_path"][:]
        assert (paths[:, 8] >= 0).any()  # Longer than in a batch.
        np.testing.assert_equal(arrays["search_path"], paths)


def test_a_folder_gives_only_the_tasks_games(small_tasks):
    rows = pong_mcts.load(small_tasks, task="expert-small")
    assert set(rows["episode_id"]) == {0} and len(rows) == 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "hard"}, "Unknown task 'hard'"),
        ({"task": "noisy", "split": "test"}, "no split 'test'. Choose from: train, validation"),
        ({"task": "noisy", "config": "mixed"}, "its own games"),
        ({"split": "dev"}, "Unknown split 'dev'"),
    ],
)
def test_wrong_names_are_refused_before_anything_is_built(own_cache, tmp_path, options, message):
    for call in (
        pong_mcts.load,
        partial(pong_mcts.make_loader, batch_size=1, window=1),
        partial(pong_mcts.export, None, tmp_path / "out"),
    ):
        with pytest.raises(UsageError, match=message):
            call(**options)
    with pytest.raises(UsageError, match="Unknown episode ids"):
        pong_mcts.make_transitions(task="noisy", batch_size=1, episodes=[98])
    with pytest.raises(UsageError, match="build_workers"):
        pong_mcts.make_transitions(task="noisy", batch_size=1, build_workers=0)
    with pytest.raises(UsageError, match="A Minari id"):
        pong_mcts.export(None, tmp_path / "out", "minari", task="noisy", dataset_id="no version")
    assert not list(tmp_path.iterdir())
