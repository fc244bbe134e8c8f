import json
import shutil
from functools import partial

import pytest
from hub_client import fresh_client, shared_client  # noqa: F401
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import pong_mcts
from pong_mcts.errors import CheckpointError, HubError, UsageError
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.run.push import model_card
from pong_mcts.run.scores import Player, Score, Trial, score_file

HASH = pong_mcts.TASKS["expert"].hash
PUSH = "pong_mcts.push_policy(run, repo)"
PLAY = """
played = [pong_mcts.evaluate(s, 1, max_steps=9).logs[0] for s in (repo, run)]
assert played[0].checksum == played[1].checksum and played[0].agent == played[1].agent
pong_mcts.collect("games", 1, agent=repo, max_steps=3, workers=1)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("push")
    pong_mcts.collect(folder / "data", 1, agent="random", max_steps=40, workers=1)
    pong_mcts.fit("bc", folder / "data", out=folder / "run", steps=2)
    return folder / "run"


def score(returns, protocol="sticky", task="expert", seed=0, weights=None):
    entry = {"method": "bc", "task": task, "task_hash": HASH, "seed": seed}
    entry["player"] = Player(weights=weights)
    return Score(**entry, trial=Trial(protocol, len(returns)), returns=returns)


def card_of(header, record, scores):
    return model_card("a/b", "mit", Checkpoint(path="model", state={}, **header), record, scores)


def test_a_pushed_policy_has_a_card_and_a_config_and_plays_by_its_id(client, run):
    hub = client.hub
    client(PUSH, run=run, repo="org/clone")
    client(PLAY, run=run, repo="org/clone")
    with pytest.raises(HubError, match="--overwrite"):
        client(PUSH, run=run, repo="org/clone")
    files = hub.repos["org/clone"]
    assert (
        hub.commits == 1 and files["model.safetensors"] == (run / "model.safetensors").read_bytes()
    )
    assert json.loads(files["run.json"])["results"]["steps"] == 2
    assert json.loads(files["config.json"])["library_name"] == "pong-mcts"
    assert "HEAD /org/clone/resolve/main/config.json" in hub.requests  # It counts as a download.
    card = ModelCard(files["README.md"].decode())
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "pong-mcts")
    assert card.data.pipeline_tag == "reinforcement-learning" and not card.data.eval_results
    assert '    "method": "bc"' in card.text and 'load_agent("org/clone")' in card.text

    del files["config.json"]  # A repo without one still loads.
    client("pong_mcts.load_agent('org/clone')")


def test_the_card_has_the_runs_own_scores(client, run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["settings"] |= {"task": "expert", "task_hash": HASH}
    (run / "run.json").write_text(json.dumps(record))
    own = partial(score, weights=pong_mcts.load_agent(run).sha256)
    others = own([21, 21], seed=5), score([21] * 4), score([21] * 5, weights="0" * 64)
    for each in (own([10, 14, 21]), own([-3], "v4"), *others):
        each.write(score_file(run, each.trial))
    client("pong_mcts.push_policy(run, 'org/scored', license='mit')", run=run)
    card = ModelCard(client.hub.repos["org/scored"]["README.md"].decode())
    results = [(result.dataset_config, result.metric_value) for result in card.data.eval_results]
    assert results == [("sticky", 15), ("v4", -3)] and card.data.license == "mit"
    # The variance of 10, 14 and 21 is (25 + 1 + 36) / 2, and sqrt(31 / 3) is 3.21.
    assert "| 15.00 | 3.21 |" in card.text and "| -3.00 | unknown |" in card.text


@pytest.mark.parametrize(
    ("header", "arguments"),
    [
        ({"network": "Net"}, "network=Net(...)"),
        ({"method": "main.<locals>.Mine"}, "method=Mine"),
        ({"method": "Mine", "network": "Net"}, "method=Mine, network=Net(...)"),
    ],
)
def test_the_snippet_names_the_users_classes(header, arguments):
    assert f'load_agent("a/b", {arguments})\n' in card_of(header, "{}", [])


def test_a_users_text_stays_text():
    text = "<b>x</b> | [a](b) *c* `d`\n---\n```\n# e {f}"
    record, scores = json.dumps({"name": text}, indent=2), [score([1], task=text)]
    card = ModelCard(card_of({"method": text}, record, scores))
    assert card.data.eval_results[0].metric_value == 1
    page = MarkdownIt().enable("table").render(card.text)
    assert "<td>&lt;b&gt;x&lt;/b&gt; | [a](b) *c* `d` --- ``` # e {f}</td>" in page
    assert page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<a ", "<em>"))


def test_a_refused_push_gets_the_right_advice(client, run):
    client.hub.refuse("xet-write-token", 403, "Private repository storage limit reached")
    with pytest.raises(HubError, match="storage quota"):
        client(PUSH, run=run, repo="org/refused")
    with pytest.raises(HubError, match="HF_HUB_OFFLINE"):
        pong_mcts.push_policy(run, "org/clone")


@pytest.mark.slow
def test_bad_arguments_are_refused(run, tmp_path):
    with pytest.raises(CheckpointError, match="not a finished run"):
        pong_mcts.push_policy(tmp_path, "org/clone", dry_run=True)
    with pytest.raises(UsageError, match="such as 'mit'"):
        pong_mcts.push_policy(run, "org/clone", dry_run=True, license="Apache 2")
