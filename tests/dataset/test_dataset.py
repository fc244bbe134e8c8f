import json
import math
import shutil

import datasets
import numpy as np
import pytest
from oracles import raw_game, run_python

import pong_mcts
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import read_logs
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
        (lambda m: m | {"format_version": 3}, "format 3.*Upgrade"),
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
