"""`build`, `collect`, the `datasets` builder and the card."""

import json
import pickle
import re
import shutil
from dataclasses import replace

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from oracles import ROOT, run_python

import pong_mcts
from pong_mcts.dataset import configs as configs_module
from pong_mcts.dataset.builder import PongMCTS
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.games import replayed_games
from pong_mcts.dataset.write import build as build_module
from pong_mcts.dataset.write.shards import plan_shards, write_shard
from pong_mcts.errors import CheckpointError
from pong_mcts.game.log import read_logs, write_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import RELEASE_LOGS


def test_build_makes_the_other_players_configs_only_on_request(monkeypatch):
    monkeypatch.setattr(build_module, "write_games", lambda out, *given: given)
    games, configs, *_ = pong_mcts.build("unused")
    assert configs == ("default", "light", "mixed", "episodes", "Pong-v4-expert-MCTS")
    assert len(games) == 180
    games, configs, *_ = pong_mcts.build("unused", configs=["all"], episodes=2)
    assert configs == tuple(CONFIGS)
    assert games.ids == [0, 1, 1000, 1001, 2000, 2001]


def test_build_says_what_its_first_games_leave_out(monkeypatch, capsys):
    monkeypatch.setattr(build_module, "write_games", lambda *_: None)

    def said(**options):
        pong_mcts.build("unused", **options)
        return capsys.readouterr().err

    few = said(episodes=3)
    assert "`mixed` is left out" in few and "no validation or test split" in few
    assert "`Pong-v4-expert-MCTS` has only the first 3 of its 8 games" in few
    one = said(episodes=1, configs=["mixed"])
    assert "no noise" in one and "(epsilon) is 0, and the whole config's is 0 to 0.95" in one
    assert "mean return is -21.0" in said(episodes=2, configs=["replay"])
    assert said() == said(episodes=90, configs=["light", "episodes"]) == ""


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
    shards = list(plan_shards(replayed_games(logs), ["default", "light", "mixed"]))
    assert all(shard.rows <= 8000 or len(shard.games) == 1 for shard in shards)
    held = sorted(game.id for shard in shards for game in shard.games)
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
    np.testing.assert_equal(built.with_format("numpy")[-2:], stored.with_format("numpy")[-2:])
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
    build_module.write_games(tmp_path, replayed_games(logs), [name], 1)
    rows = datasets.load_dataset(str(tmp_path), name)
    assert rows.num_rows == {"train": 8 * 130}
    assert rows["train"].features["observation"] == datasets.Array3D((96, 96, 3), "uint8")
    ours = pong_mcts.load(short_games).select_columns(["observation", "action", "hidden_state"])
    np.testing.assert_equal(rows["train"].with_format("numpy")[777], ours.with_format("numpy")[777])


def test_the_release_is_built_into_the_cache_once(short_games, own_cache, monkeypatch):
    for module in (configs_module, build_module):
        monkeypatch.setattr(module, "logs_files", lambda _: [short_games / "logs/games.parquet"])
    monkeypatch.setattr("pong_mcts.runtime.ray_cluster.default_workers", lambda: 1)
    assert len(pong_mcts.load(config="light", split="test")) == 130
    assert [path.name for path in own_cache.glob("release/*/*/*/*-00000.parquet")] == [
        "test-00000.parquet"
    ]
    pong_mcts.load(config="light")
    monkeypatch.setattr(build_module, "write_games", None)
    assert next(iter(pong_mcts.load(config="light", streaming=True)))["step"] == 0


def test_a_player_without_search_gets_no_search_columns(tmp_path):
    pong_mcts.collect(tmp_path, 1, agent="random", max_steps=20)
    rows = pong_mcts.load(tmp_path)
    assert rows.column_names == [
        *("observation", "action", "reward", "terminated", "truncated"),
        *("episode_id", "step", "behaviour_logprob"),
    ]
    assert "random play, not the expert" in (tmp_path / "README.md").read_text()


def test_hidden_states_come_only_from_the_expert_that_played(short_games, tmp_path):
    log = replace(read_logs(short_games / "logs/games.parquet")[0], agent="0" * 64)
    games = replayed_games([log], weights_file=short_games / "expert.safetensors")
    with pytest.raises(CheckpointError, match="not the expert that played"):
        build_module.write_games(tmp_path / "out", games, ["default"], 1)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_collection_leaves_no_dataset_and_keeps_its_games(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out, options = tmp_path / "out", {"agent": "random", "max_steps": 20, "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build_module, "write_episodes", interrupt)
        pong_mcts.collect(out, 2, **options)
    assert not out.exists()

    # No game is played again, and no shard is written again.
    monkeypatch.setattr("pong_mcts.game.play.BlockPlayer.__call__", None)
    monkeypatch.setattr(build_module, "write_shard", lambda *_: pytest.fail("Written again."))
    pong_mcts.collect(out, 2, **options)
    assert len(pong_mcts.load(out)) == 40
    assert list(tmp_path.iterdir()) == [out]


def test_a_shard_for_another_machine_needs_none_of_this_ones_files(short_games, tmp_path):
    weights = shutil.copy(short_games / "expert.safetensors", tmp_path / "weights")
    games = replayed_games(read_logs(short_games / "logs/games.parquet"), weights_file=weights)
    *_, shard = plan_shards(games, ["default", "light"])
    sent = pickle.dumps(shard.with_networks())
    weights.unlink()
    *_, files = write_shard(None, pickle.loads(sent))
    names = "default/test-00000.parquet", "light/test-00000.parquet"
    assert files == {name: (short_games / name).read_bytes() for name in names}


def test_the_card_states_what_the_files_hold(short_games):
    lines = (short_games / "README.md").read_text(encoding="utf-8").splitlines()
    games = pq.read_table(short_games / "episodes/train-00000.parquet").slice(0, 8)
    mean = np.mean(games["return"].to_pylist())
    size = (short_games / "default/train-00000.parquet").stat().st_size / 1e6
    (row,) = [line for line in lines if line.startswith("| `default` | train |")]
    assert row.startswith(f"| `default` | train | 8 | 1,040 | {mean:.1f} |")
    assert row.endswith(f"| sticky | 0.2 | {size:.1f} |")
    assert lines[lines.index(row) - 1].startswith("| --- |")

    shards = sorted(short_games.glob("light/*.parquet"))
    pngs = [image["bytes"] for path in shards for image in pq.read_table(path)[0].to_pylist()]
    share = f"- `light`: {len(set(pngs)) / len(pngs):.1%} of frames are distinct; "
    assert any(line.startswith(share) for line in lines)
    assert [line for line in lines if "{{" in line or "{%" in line] == []

    card = "\n".join(lines)
    assert f"pong_mcts-{pong_mcts.__version__}-py3" in card and "@misc{pong_mcts," in card
    assert re.findall(r"docs/|https?:|\]\((?!#|sample.png)", card) == []
