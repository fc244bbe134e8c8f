import json

import pytest
from huggingface_hub import ModelCard
from oracles import run_python

import pong_mcts
from pong_mcts.errors import CheckpointError

THERE_AND_BACK = """
import sys, pong_mcts
run, repo = sys.argv[1:]
pong_mcts.push_policy(run, repo)
played = [pong_mcts.evaluate(s, 1, max_steps=9).logs[0] for s in (repo, run)]
assert played[0].checksum == played[1].checksum and played[0].agent == played[1].agent
pong_mcts.collect("games", 1, agent=repo, max_steps=3, workers=1)
try:
    pong_mcts.push_policy(run, repo)
except pong_mcts.PongError as error:
    print(error)
"""


def test_a_pushed_policy_has_a_card_and_plays_by_its_id(hub, hub_env, short_games, tmp_path):
    pong_mcts.fit("bc", short_games, out=tmp_path / "run", steps=2)
    printed = run_python(THERE_AND_BACK, tmp_path / "run", "org/clone", cwd=tmp_path, **hub_env)
    assert "--overwrite" in printed and hub.commits == 1
    card = ModelCard(hub.repos["org/clone"]["README.md"].decode())
    assert card.data.pipeline_tag == "reinforcement-learning" and '    "method": "bc"' in card.text
    assert json.loads(hub.repos["org/clone"]["run.json"])["results"]["steps"] == 2


def test_a_folder_that_is_no_finished_run_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="not a finished run"):
        pong_mcts.push_policy(tmp_path, "org/clone", dry_run=True)
