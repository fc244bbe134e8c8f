import json
import math
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from oracles import ROOT, raw_game, run_python

import pong_mcts
from pong_mcts.dataset import bundled
from pong_mcts.dataset.builder import PongMCTS
from pong_mcts.dataset.write import build as build_module
from pong_mcts.dataset.write import collect as collect_module
from pong_mcts.dataset.write import release
from pong_mcts.dataset.write.shards import plan_shards
from pong_mcts.errors import CheckpointError, DataError, UsageError
from pong_mcts.game.log import read_logs, write_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import RELEASE_LOGS

COLUMNS = [
    "observation",
    "action",
    "hidden_state",
    "reward",
    "terminated",
    "truncated",
    "episode_id",
    "step",
    "behaviour_logprob",
    "visit_counts",
    "root_value",
    "search_path",
]


@pytest.mark.slow
def test_every_row_replays_in_the_raw_emulator(whole_games):
    rows = datasets.load_dataset(str(whole_games), "light", split="train").with_format("numpy")[:]
    games = datasets.load_dataset(str(whole_games), "episodes", split="train")
    assert sum(games["length"]) == len(rows["step"])
    for game in games:
        mine = {k: v[rows["episode_id"] == game["episode_id"]] for k, v in rows.items()}
        frames, rewards, over = raw_game(
            game["seed"], game["noops"], game["protocol"], mine["action"]
        )
        assert mine["observation"].dtype == np.uint8
        stored = np.concatenate([mine["observation"], np.asarray(game["final_frame"])[None]])
        assert np.abs(stored.astype(np.int16) - frames).max() <= 1
        assert mine["reward"].tolist() == rewards and sum(rewards) == game["return"]
        assert mine["terminated"].tolist() == over and over[-1]
        assert not mine["truncated"].any()
        assert mine["step"].tolist() == list(range(game["length"]))


@pytest.mark.slow
def test_plain_datasets_reads_it_without_the_package(short_games, tmp_path):
    code = """
import json, sys
sys.modules["pong_mcts"] = None
from datasets import load_dataset
splits = load_dataset(sys.argv[1])
stream = load_dataset(sys.argv[1], "light", split="test", streaming=True)
row = splits["train"].with_format("numpy")[0]
print(json.dumps([
    splits.num_rows, list(row), row["observation"].shape, str(row["observation"].dtype),
    row["hidden_state"].shape, str(row["hidden_state"].dtype),
    splits["train"].features["action"].names, [r["step"] for r in stream],
]))
"""
    assert json.loads(run_python(code, short_games, cwd=tmp_path)) == [
        {"train": 1040, "validation": 130, "test": 130},
        COLUMNS,
        [96, 96, 3],
        "uint8",
        [64, 6, 6],
        "float32",
        ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"],
        list(range(130)),
    ]


def test_splits_share_no_game_and_light_has_the_same_rows(short_games):
    games = pong_mcts.load(short_games, "episodes")
    for split, ids in {"train": set(range(8)), "validation": {8}, "test": {9}}.items():
        full, light = (pong_mcts.load(short_games, c, split) for c in ("default", "light"))
        assert set(light["episode_id"]) == ids
        assert {game["episode_id"] for game in games if game["split"] == split} == ids
        assert full.data.table.drop_columns("hidden_state").equals(light.data.table)


def test_the_search_columns_and_probabilities_agree(short_games):
    noise = 0
    for row in pong_mcts.load(short_games, "light").remove_columns("observation"):
        chosen = row["search_path"][0]
        assert sum(row["visit_counts"]) == 6
        assert row["visit_counts"][chosen] == max(row["visit_counts"])
        chance = 0.2 / 6 + (0.8 if row["action"] == chosen else 0)
        assert row["behaviour_logprob"] == pytest.approx(math.log(chance))
        assert (row["terminated"], row["truncated"]) == (False, row["step"] == 129)
        noise += row["action"] != chosen
    assert noise / 1040 == pytest.approx(0.2 * 5 / 6, abs=0.04)


def test_files_match_the_manifest_and_suit_the_viewer(whole_games):
    manifest = json.loads((whole_games / "manifest.json").read_text())
    assert manifest["rom_md5"] == "60e0ea3cbe0913d39803477945e9e5ec"
    assert list(manifest["configs"]["default"]["splits"]) == ["train"]
    for name, facts in manifest["files"].items():
        assert sha256_file(whole_games / name) == facts["sha256"]
    metadata = pq.read_metadata(whole_games / "default/train-00000.parquet")
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    assert max(group.num_rows for group in groups) == 100
    assert groups[0].column(0).has_offset_index


def test_a_shard_does_not_grow_with_the_number_of_games():
    logs = read_logs(RELEASE_LOGS)
    shards = list(plan_shards(logs, ["default", "light", "mixed"]))
    assert all(shard.rows <= 8000 or len(shard.logs) == 1 for shard in shards)
    held = sorted(log.plan.episode_id for shard in shards for log in shard.logs)
    assert held == list(range(len(logs)))


@pytest.mark.parametrize("config", ["default", "episodes"])
def test_the_builder_gives_the_same_rows(short_games, tmp_path, config):
    logs = str(short_games / "logs/games.parquet")
    builder = PongMCTS(config_name=config, logs=logs, episodes=2, cache_dir=str(tmp_path))
    builder.download_and_prepare()
    built = builder.as_dataset("train")
    stored = pong_mcts.load(short_games, config).select(range(len(built)))
    assert len(built) == (260 if config == "default" else 2)
    assert built.features == stored.features
    for row in (-2, -1):  # One at a time: lines differ in length.
        np.testing.assert_equal(built.with_format("numpy")[row], stored.with_format("numpy")[row])
    streams = (
        builder.as_streaming_dataset("train"),
        pong_mcts.load(short_games, config, streaming=True),
    )
    np.testing.assert_equal(*(next(iter(stream.with_format("numpy"))) for stream in streams))


def test_the_builders_cache_follows_the_content_of_its_logs(short_games, tmp_path):
    logs, path = read_logs(short_games / "logs/games.parquet"), tmp_path / "logs.parquet"
    for count in (1, 2):
        write_logs(path, logs[:count])
        builder = PongMCTS(config_name="episodes", logs=str(path), cache_dir=str(tmp_path))
        builder.download_and_prepare()
        assert len(builder.as_dataset("train")) == count


def test_the_loading_script_exposes_the_builder():
    code = "import loading_script as s; print(s.PongMCTS(config_name='light').info.features.keys())"
    assert "search_path" in run_python(code, cwd=ROOT)


def test_upstreams_layout_holds_the_same_frames(short_games, tmp_path):
    logs = read_logs(short_games / "logs/games.parquet")
    name = "Pong-v4-expert-MCTS"
    build_module.write_dataset(tmp_path, logs, [name], bundled.bundled_players(), 1)
    rows = datasets.load_dataset(str(tmp_path), name)
    assert rows.num_rows == {"train": 8 * 130}
    assert rows["train"].features["observation"] == datasets.Array3D((96, 96, 3), "uint8")
    ours = pong_mcts.load(short_games).select_columns(COLUMNS[:3])
    np.testing.assert_equal(rows["train"].with_format("numpy")[777], ours.with_format("numpy")[777])


def test_the_release_is_built_into_the_cache_once(short_games, own_cache, monkeypatch):
    for module in (bundled, release):
        monkeypatch.setattr(module, "logs_files", lambda _: [short_games / "logs/games.parquet"])
    monkeypatch.setattr("pong_mcts.runtime.ray_cluster.default_workers", lambda: 1)
    assert len(pong_mcts.load(config="light", split="test")) == 130
    assert [path.name for path in own_cache.glob("release/*/*/*/*-00000.parquet")] == [
        "test-00000.parquet"
    ]
    pong_mcts.load(config="light")
    (batch,) = pong_mcts.make_loader(episodes=[3], batch_size=1, window=130, hidden_states=True)
    assert batch.actions[0].tolist() == pong_mcts.load(short_games)["action"][390:520]
    assert len(pong_mcts.load(next(own_cache.glob("release/*/default-*/")))) == 130
    monkeypatch.setattr(release, "write_dataset", None)
    assert next(iter(pong_mcts.load(config="light", streaming=True)))["step"] == 0


def test_a_player_without_search_gets_no_search_columns(tmp_path):
    pong_mcts.collect(tmp_path, 1, agent="random", max_steps=20)
    rows = pong_mcts.load(tmp_path)
    assert set(COLUMNS) - set(rows.column_names) == {"hidden_state", *COLUMNS[-3:]}
    assert "random play, not the expert" in (tmp_path / "README.md").read_text()


def test_hidden_states_come_only_from_the_expert_that_played(short_games, tmp_path):
    logs = pong_mcts.evaluate(pong_mcts.load_agent(simulations=1), 1, max_steps=5).logs
    object.__setattr__(logs[0], "agent", "0" * 64)
    with pytest.raises(CheckpointError, match="not the expert that played"):
        build_module.write_dataset(
            tmp_path / "out", logs, ["default"], {"0" * 64: short_games / "expert.safetensors"}, 1
        )
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_collection_leaves_no_dataset_and_keeps_its_games(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out, options = tmp_path / "out", {"agent": "random", "max_steps": 20, "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build_module, "write_episodes", interrupt)
        pong_mcts.collect(out, 2, **options)
    assert not out.exists()

    play, replayed = collect_module.play, []
    monkeypatch.setattr(
        collect_module, "play", lambda a, blocks, *r: replayed.extend(blocks) or play(a, blocks, *r)
    )
    pong_mcts.collect(out, 2, **options)
    assert (replayed, len(pong_mcts.load(out))) == ([], 40)
    assert list(tmp_path.iterdir()) == [out]


def test_a_rebuilt_folder_is_not_served_from_a_stale_cache(tmp_path):
    for steps in (5, 7):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        pong_mcts.collect(tmp_path / "data", 1, agent="random", max_steps=steps)
        assert len(pong_mcts.load(tmp_path / "data")) == steps


def test_wrong_names_list_the_right_ones(whole_games):
    with pytest.raises(UsageError, match=r"config 'lite'.*default, light, episodes"):
        pong_mcts.load(whole_games, "lite")
    with pytest.raises(UsageError, match=r"split 'test'.*train"):
        pong_mcts.load(whole_games, split="test")
    with pytest.raises(UsageError, match="split 'dev'"):
        pong_mcts.load(split="dev")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m | {"format_version": 2}, "format 2.*Upgrade"),
        (lambda m: m | {"configs": {"default": 3}}, "damaged"),
        (lambda m: [], "damaged"),
        (lambda m: m | {"files": {"../other": {}}}, "outside"),
    ],
)
def test_a_bad_manifest_is_refused(copy_of_short_games, change, message):
    path = copy_of_short_games / "manifest.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(DataError, match=message):
        pong_mcts.load(copy_of_short_games)


def test_a_missing_or_cut_shard_is_named(copy_of_short_games):
    (copy_of_short_games / "light/test-00000.parquet").unlink()
    with pytest.raises(DataError, match=r"test-00000\.parquet is missing"):
        pong_mcts.load(copy_of_short_games, "light", "test")
    shard = copy_of_short_games / "light/train-00000.parquet"
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(DataError, match="light/train could not be read"):
        pong_mcts.load(copy_of_short_games, "light")
    with pytest.raises(DataError, match=r"train-00000\.parquet is damaged"):
        pong_mcts.make_loader(copy_of_short_games, config="light", batch_size=1, window=1)


def test_the_release_is_large_and_varied():
    logs = read_logs(RELEASE_LOGS)
    assert len({log.checksum for log in logs}) == len(logs)
    for config in ("default", "mixed"):
        games = [log for log in logs if log.plan.config == config]
        assert sum(len(log) for log in games if log.plan.split == "train") >= 200_000
        assert {log.plan.start.protocol for log in games} == {"sticky"}
    assert (min(log.score for log in games), max(log.score for log in games)) == (-21, 21)
    for log in games:
        epsilon, lengths = log.plan.epsilon, log.search.path_lengths
        chosen = log.search.path_actions[lengths.cumsum() - lengths]
        chances = epsilon / 6 + (1 - epsilon) * (log.actions == chosen)
        np.testing.assert_allclose(np.exp(log.behaviour_logprobs), chances, rtol=1e-5)
