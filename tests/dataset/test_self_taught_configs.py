import json

import datasets
import numpy as np
import pytest
import torch
from oracles import raw_game

import pong_mcts
from pong_mcts.dataset.configs import CONFIGS, bundled_games
from pong_mcts.dataset.load import info
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import to_hidden_states
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, ASSETS


def test_the_history_goes_from_losing_every_point_to_winning():
    logs = bundled_games(["replay"])
    assert 200_000 <= sum(map(len, logs)) <= 500_000
    assert [log.plan.episode_id for log in logs] == list(range(2000, 2000 + len(logs)))
    assert logs[0].score <= -19 and np.median([log.score for log in logs[-16:]]) > 0
    assert (np.diff([log.created_at_steps[0] for log in logs]) >= 0).all()
    assert all((np.diff(log.created_at_steps) >= 0).all() for log in logs)


def test_medium_was_played_by_the_bundled_agent_and_the_package_is_small():
    logs = bundled_games(["medium"])
    assert sum(len(log) for log in logs if log.plan.split == "train") >= 100_000
    assert {log.agent for log in logs} == {sha256_file(AGENTS["medium"])}
    assert sum(path.stat().st_size for path in ASSETS.iterdir()) < 18e6
    assert set(info()["configs"]) == set(CONFIGS)
    assert info()["configs"]["episodes"]["splits"]["train"]["games"] == 180


def test_a_run_with_a_bundled_agents_name_must_be_named_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "medium").mkdir()  # As in a dataset's folder.
    assert pong_mcts.load_agent("medium").sha256 == sha256_file(AGENTS["medium"])
    (tmp_path / "medium/model.safetensors").write_bytes(AGENTS["expert"].read_bytes())
    assert pong_mcts.load_agent("./medium").sha256 == sha256_file(AGENTS["expert"])
    with pytest.raises(pong_mcts.UsageError, match="names both"):
        pong_mcts.load_agent("medium")


def test_the_rows_are_the_emulators_and_the_players(all_players):
    for config in ("medium", "replay"):
        rows = datasets.load_dataset(str(all_players), config, split="train").with_format("numpy")[
            :
        ]
        log = bundled_games([config])[0]
        steps = int((rows["episode_id"] == log.plan.episode_id).sum())
        start = log.plan.start
        frames, rewards, _ = raw_game(start.seed, start.noops, "sticky", log.actions[:steps])
        assert np.array_equal(rows["observation"][:steps], frames[:-1])
        assert rows["reward"][:steps].tolist() == rewards
        assert ("hidden_state" in rows, "created_at_step" in rows) == (
            config == "medium",
            config == "replay",
        )
        if config == "medium":
            agent, stack = pong_mcts.load_agent("medium"), court(frames[47:51])[None]
            with torch.no_grad():
                hidden = to_hidden_states(agent.model.encoder(stack))
            np.testing.assert_allclose(rows["hidden_state"][50], hidden[0], atol=1e-4)
            assert agent.think(stack).visit_counts[0].tolist() == rows["visit_counts"][50].tolist()
    (batch,) = pong_mcts.make_loader(
        all_players, config="replay", episodes=[2000], batch_size=1, window=steps
    )
    assert batch.labels.create_step_mask[0].tolist() == log.created_at_steps[:steps].tolist()
    assert batch.labels.create_step_mask.max() > 0


def test_they_verify_stream_export_and_view(all_players, tmp_path, cli):
    listed = json.loads(
        cli("publish", all_players, "a/b", "--dry-run", "--workers", 1, "--json")[1]
    )
    assert {"returns.png", "expert.safetensors", "player-2.safetensors"} <= {*listed["files"]}
    assert "](returns.png)" in (all_players / "README.md").read_text()
    for config, first in (("medium", 1000), ("replay", 2000)):
        assert (
            next(iter(pong_mcts.load(all_players, config, streaming=True)))["episode_id"] == first
        )
        exported = pong_mcts.export(all_players, tmp_path / config, "minari", config=config)
        assert exported["rows"] == len(pong_mcts.load(all_players, config))
        assert (
            pong_mcts.view(all_players, tmp_path / f"{first}.html", config=config)["episode_id"]
            == first
        )


def test_the_builder_makes_them_from_the_bundled_logs():
    from pong_mcts.dataset.builder import PongMCTS

    for config, column in (("medium", "hidden_state"), ("replay", "created_at_step")):
        rows = PongMCTS(config_name=config, episodes=1).as_streaming_dataset("train")
        assert column in next(iter(rows))
