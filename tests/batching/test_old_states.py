"""States whose `data` is a hash of the tables that were read, written out here as it was made."""

import hashlib

import pytest

import pong_mcts
from pong_mcts.dataset import configs
from pong_mcts.dataset.games import logged_games
from pong_mcts.dataset.write import build
from pong_mcts.errors import DataError, UsageError
from pong_mcts.runtime.files import sha256_file

SIZES = {"batch_size": 2, "window": 50, "build_workers": 1}


def sha(value):
    return hashlib.sha256((value if isinstance(value, str) else repr(value)).encode()).hexdigest()


def files(folder, config):
    return sha(sha256_file(folder / config / "train-00000.parquet"))


def assert_resumes(data, *source, **options):
    unbroken, resumed = (pong_mcts.make_loader(*source, **SIZES, **options) for _ in range(2))
    state = {"batches": 1, "batch_size": 2, "window": 50, "stride": 50, "shuffle": True}
    state |= {"seed": 0, "world_size": 1}
    resumed.load_state_dict(state | {"data": data})
    assert list(resumed) == list(unbroken)[1:]
    with pytest.raises(UsageError, match="another data"):
        resumed.load_state_dict(state | {"data": data[:-8] + "0" * 8})


def test_of_a_folder_a_list_and_a_dataset(all_players):
    light, mixed = files(all_players, "light"), files(all_players, "mixed")
    assert_resumes(sha((light, [1])), all_players, config="light", episodes=[1])
    assert_resumes(sha((sha([light, [0, 1]]), [0, 1])), (all_players, "light"), columns=["ram"])
    joined = [(all_players, "light"), (all_players, "mixed")]
    assert_resumes(sha((sha([light, mixed]), [0, 1, 1_000_090])), joined)

    names = ["observation", "action", "episode_id"]
    rows = pong_mcts.load(all_players, "light").select_columns(names)
    total = hashlib.sha256(repr(names).encode())
    for table in rows.with_format("arrow").iter(256):
        total.update(b"".join(batch.serialize() for batch in table.to_batches()))
    assert_resumes(sha((total.hexdigest(), [0, 1])), rows)


def test_of_the_bundled_release_and_its_tasks(small_tasks, own_cache, tmp_path, monkeypatch):
    old = tmp_path / "format 1"  # Those releases wrote it.
    build.write_games(old, logged_games(small_tasks), ["light", "replay"], 1, format_version=1)
    for module in (configs, build):
        monkeypatch.setattr(module, "logs_files", lambda _: [small_tasks / "logs/games.parquet"])
    monkeypatch.setattr("pong_mcts.runtime.ray_cluster.default_workers", lambda: 1)
    assert_resumes(sha((files(old, "light"), [0, 1])))

    task = pong_mcts.TASKS["replay"]
    from_files = sha((sha([task.hash, sha([files(old, "replay"), task.games])]), task.games))
    assert_resumes(from_files, old, task="replay")
    assert_resumes(from_files, task="replay")
    games = [(log.plan.episode_id, log.checksum) for log in task.logs["replay"]]
    assert_resumes("replayed-" + sha((sha([[*task.columns], *games]), task.games)), task="replay")


def test_a_state_of_a_newer_format_is_refused(all_players):
    loader = pong_mcts.make_loader(all_players, **SIZES)
    with pytest.raises(DataError, match="Upgrade pong-mcts"):
        loader.load_state_dict(loader.state_dict() | {"format_version": 99})
