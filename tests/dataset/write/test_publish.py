"""The real Hub clients against the stand-in. They read their endpoint on import, so they run in
new interpreters."""

import json
import os
import socket
import subprocess
import sys

import pytest
from hub import READ_TOKEN
from oracles import run_python

import pong_mcts

REPO = "org/Pong-v4-expert-MCTS"


@pytest.fixture
def env(hub_env):
    return hub_env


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
streamed = pong_mcts.load(repo, "light", "test", streaming=True, revision="main")
assert [row["step"] for row in streamed] == list(range(130))
try:
    pong_mcts.make_loader(repo, batch_size=1, window=1, revision="v9")
except pong_mcts.PongError as error:
    assert "at revision v9" in str(error)
else:
    raise AssertionError
print(pong_mcts.verify(repo, workers=1).ok)
"""
    assert run_python(code, REPO, data, cwd=tmp_path, **env).strip() == "True"


def test_another_dataset_is_replaced_only_when_asked(hub, env, tiny):
    old = {"README.md": b"old", "light/train-00007.parquet": b"old", "notes.txt": b"mine"}
    old["Pong-v4-expert-MCTS.py"] = b"A script makes `datasets` refuse the repo."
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


IN_PROCESS = """
import sys, pong_mcts
from pong_mcts.dataset.write import publish
publish._PER_COMMIT = 3
for _ in range(int(sys.argv[3])):
    try:
        print(pong_mcts.publish(*sys.argv[1:3], workers=1)["commit"])
    except pong_mcts.PongError as error:
        print(error)
"""


def test_a_refusal_in_the_middle_of_an_upload_is_not_blamed_on_the_network(hub, env, tiny):
    hub.refusals = [(401, "no"), (403, "no"), (403, "Private repository storage limit reached")]
    lines = run_python(IN_PROCESS, tiny, REPO, 3, **env).splitlines()
    for line, message in zip(lines, ("not accept", "no permission", "quota"), strict=True):
        assert message in line and "network" not in line


def test_many_files_go_in_several_commits_and_a_part_never_passes_for_the_whole(hub, env, tiny):
    hub.commits_allowed = 1
    assert "run it again" in run_python(IN_PROCESS, tiny, REPO, 1, **env)
    assert (
        "manifest.json" not in hub.repos[REPO] and b"being uploaded" in hub.repos[REPO]["README.md"]
    )
    hub.commits_allowed = 99
    assert run_python(IN_PROCESS, tiny, REPO, 1, **env).strip() == hub.sha(REPO)
    assert (hub.commits, max(hub.commit_sizes)) == (4, 4)
    for name in ("README.md", "manifest.json", "light/train-00000.parquet"):
        assert hub.repos[REPO][name] == (tiny / name).read_bytes()
