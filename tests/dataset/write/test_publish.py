"""The real Hub clients against the stand-in. They read their endpoint on import, so they run in
new interpreters."""

import json
import os
import socket
import subprocess
import sys

import pytest
from hub import READ_TOKEN, WRITE_TOKEN, Hub
from oracles import run_python

import pong_mcts

REPO = "org/Pong-v4-expert-MCTS"


@pytest.fixture
def hub():
    server = Hub()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def env(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": WRITE_TOKEN,
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny")
    pong_mcts.collect(out, 1, simulations=1, max_steps=8)
    return out


def publish(env, data, *options):
    command = [sys.executable, "-m", "pong_mcts", "publish", data, REPO, "--workers=1", *options]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | env, timeout=200
    )
    assert "Secret" not in done.stdout + done.stderr and "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def test_a_broken_upload_is_finished_and_then_loads_by_id(hub, env, copy_of_short_games, tmp_path):
    data = copy_of_short_games
    (data / "private notes.txt").write_text("not for the Hub")
    hub.uploads_allowed = 3
    code, text = publish(env, data, "--private")
    assert (code, hub.commits) == (1, 0) and "run it again" in text

    hub.uploads_allowed = 99
    assert publish(env, data, "--private")[0] == 0
    assert len(hub.uploads) == len(set(hub.uploads)) == 9 and hub.private[REPO]
    stored = hub.repos[REPO]
    listed = json.loads(stored["manifest.json"])["files"]
    extras = {".gitattributes", "README.md", "manifest.json", "loading_script.py"}
    assert set(stored) == set(listed) | extras and "expert.safetensors" in listed
    assert all(stored[name] == (data / name).read_bytes() for name in (*listed, "README.md"))

    code = """
import sys, datasets, pong_mcts
datasets.config.USE_PARQUET_EXPORT = False  # It would ask the real Hub's viewer.
repo, folder = sys.argv[1:]
assert datasets.load_dataset(repo).num_rows == {"train": 1040, "validation": 130, "test": 130}
stream = datasets.load_dataset(repo, "light", split="test", streaming=True)
assert [row["action"] for row in stream] == pong_mcts.load(folder, "light", "test")["action"][:]
assert pong_mcts.load(repo, "episodes")["episode_id"][:] == list(range(10))
first = [next(iter(pong_mcts.make_loader(s, batch_size=4, window=8))) for s in (repo, folder)]
assert first[0] == first[1]
print(pong_mcts.verify(repo, workers=1).ok)
"""
    assert run_python(code, REPO, data, cwd=tmp_path, **env).strip() == "True"


def test_another_dataset_is_replaced_only_when_asked(hub, env, tiny):
    old = {"README.md": b"old", "light/train-00007.parquet": b"old", "notes.txt": b"mine"}
    hub.repos[REPO], hub.private[REPO] = dict(old), False
    code, text = publish(env, tiny)
    assert (code, hub.repos[REPO]) == (1, old) and "--overwrite" in text
    assert "is public" in publish(env, tiny, "--overwrite", "--private")[1]

    assert publish(env, tiny, "--overwrite")[0] == 0
    assert old.items() & hub.repos[REPO].items() == {("notes.txt", b"mine")}
    assert (publish(env, tiny)[0], hub.commits) == (0, 1)


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "no Hugging Face token"), (READ_TOKEN, "no permission"), ("hf_Secret", "not accept")],
)
def test_token_trouble_is_named(hub, env, tiny, token, message):
    code, text = publish(env | {"HF_TOKEN": token}, tiny)
    assert (code, hub.repos) == (1, {}) and message in text


def test_no_network_is_named(env, tiny):
    with socket.socket() as deaf:  # Bound but not listening, so connections are refused.
        deaf.bind(("127.0.0.1", 0))
        code, text = publish(
            env | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}, tiny
        )
    assert code == 1 and "could not be reached" in text


def test_a_dry_run_and_a_damaged_dataset_send_nothing(hub, env, tiny, copy_of_short_games):
    code, text = publish(env | {"HF_TOKEN": ""}, tiny, "--dry-run")
    assert code == 0 and "loading_script.py" in text and "Would upload 9 files" in text
    (copy_of_short_games / "light/test-00000.parquet").unlink()
    code, text = publish(env, copy_of_short_games)
    assert (code, hub.requests) == (1, 0) and "light/test-00000.parquet" in text


@pytest.mark.parametrize("repo", ["no-org", "a/b/c", "org/../x", "org/loading_script"])
def test_a_bad_repo_id_is_refused(cli, tiny, repo):
    code, _, error = cli("publish", tiny, repo, "--dry-run")
    assert code == 1 and "repo" in error


def test_upstreams_file_is_imported_by_its_hub_id(hub, env, tiny, tmp_path):
    pong_mcts.export(tiny, tmp_path / "file")
    hub.repos[REPO] = {"pong-v4-expert.safetensors": (tmp_path / "file").read_bytes()}
    hub.private[REPO] = False
    run_python(f"import pong_mcts; pong_mcts.import_file({REPO!r}, 'out')", cwd=tmp_path, **env)
    assert pong_mcts.load(tmp_path / "out")["action"][:] == pong_mcts.load(tiny)["action"][:]
