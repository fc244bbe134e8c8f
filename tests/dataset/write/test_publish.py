"""Publishing and reading with the real Hub clients, against the stand-in. Xet is on by default."""

import json
import shutil
import socket
import uuid

import huggingface_hub.constants
import pytest
from hub import READ_TOKEN, WRITE_TOKEN
from hub_client import fresh_client, shared_client  # noqa: F401

import pong_mcts
from pong_mcts.errors import DataError, HubError, PongError
from pong_mcts.spec import EXPERT_WEIGHTS

pytestmark = pytest.mark.slow

PUBLISH = "result = pong_mcts.publish(data, repo, workers=1, **options)"


@pytest.fixture
def repo():
    """A new name for each test, because the clients remember a repo's Xet tokens."""
    return f"org/pong-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiny")
    pong_mcts.collect(out, 1, simulations=1, max_steps=8, workers=1)
    return out


@pytest.fixture
def publish(client, repo, tiny):
    def run(data=tiny, token=WRITE_TOKEN, use_xet=True, **options):
        return client(PUBLISH, token=token, use_xet=use_xet, data=data, repo=repo, options=options)

    return run


def test_a_published_dataset_loads_by_its_id(client, publish, repo, copy_of_short_games):
    data, hub = copy_of_short_games, client.hub
    (data / "private notes.txt").write_text("not for the Hub")
    publish(data, private=True)
    stored = hub.repos[repo]
    listed = json.loads(stored["manifest.json"])["files"]
    extras = {".gitattributes", "README.md", "manifest.json", "loading_script.py"}
    assert set(stored) == set(listed) | extras and "expert.safetensors" in listed
    assert all(stored[name] == (data / name).read_bytes() for name in listed)
    assert stored["README.md"].decode() == (data / "README.md").read_text(encoding="utf-8")
    assert hub.private[repo] and hub.xorbs and not hub.uploads

    code = """
assert pong_mcts.load(repo, "episodes")["episode_id"][:] == list(range(10))
assert datasets.load_dataset(repo).num_rows == {"train": 1040, "validation": 130, "test": 130}
stream = datasets.load_dataset(repo, "light", split="test", streaming=True)
assert [row["action"] for row in stream] == pong_mcts.load(folder, "light", "test")["action"][:]
first = [next(iter(pong_mcts.make_loader(s, batch_size=4, window=8))) for s in (repo, folder)]
assert first[0] == first[1]
streamed = pong_mcts.load(repo, "light", "test", streaming=True, revision="main")
assert [row["step"] for row in streamed] == list(range(130))
result = pong_mcts.verify(repo, workers=1).ok
"""
    assert client(code, repo=repo, folder=data) is True
    assert any("/reconstructions/" in request for request in hub.requests)
    with pytest.raises(DataError, match="at revision v9"):
        client("pong_mcts.make_loader(repo, batch_size=1, window=1, revision='v9')", repo=repo)


def test_a_broken_lfs_upload_is_finished_without_sending_a_file_twice(client, publish, repo):
    hub = client.hub
    hub.uploads_allowed = 3
    with pytest.raises(HubError, match="run it again"):
        publish(use_xet=False)
    assert hub.commits == 0
    hub.uploads_allowed = 99
    publish(use_xet=False)
    large = [name for name in hub.repos[repo] if name.endswith((".parquet", ".safetensors"))]
    assert len(hub.uploads) == len(set(hub.uploads)) == len(large) == 5


def test_another_dataset_is_replaced_only_when_asked(client, publish, repo):
    hub = client.hub
    old = {"README.md": b"old", "light/train-00007.parquet": b"old", "notes.txt": b"mine"}
    old[f"{repo.partition('/')[2]}.py"] = b"A script makes `datasets` refuse the repo."
    hub.repos[repo], hub.private[repo] = dict(old), False
    with pytest.raises(HubError, match="--overwrite"):
        publish()
    with pytest.raises(HubError, match="is public"):
        publish(overwrite=True, private=True)
    assert hub.repos[repo] == old

    publish(overwrite=True)
    assert old.items() & hub.repos[repo].items() == {("notes.txt", b"mine")}
    assert (publish()["commit"], hub.commits) == (hub.sha(repo), 1)


def test_a_part_of_many_commits_never_passes_for_the_whole(client, repo, tiny):
    hub = client.hub
    code = """
from unittest.mock import patch
with patch("pong_mcts.dataset.write.publish._PER_COMMIT", 3):
    result = pong_mcts.publish(data, repo, workers=1)["commit"]
"""
    hub.commits_allowed = 1
    with pytest.raises(HubError, match="run it again"):
        client(code, data=tiny, repo=repo)
    assert "manifest.json" not in hub.repos[repo]
    assert b"being uploaded" in hub.repos[repo]["README.md"]
    hub.commits_allowed = 99
    assert client(code, data=tiny, repo=repo) == hub.sha(repo)
    assert (hub.commits, max(hub.commit_sizes)) == (4, 4)
    assert hub.repos[repo]["README.md"].decode() == (tiny / "README.md").read_text("utf-8")
    for name in ("manifest.json", "light/train-00000.parquet"):
        assert hub.repos[repo][name] == (tiny / name).read_bytes()


def test_a_card_that_the_hub_refuses_leaves_the_old_dataset_up(client, repo, tiny):
    hub = client.hub
    old = {"README.md": b"old", "manifest.json": b"{}", "light/train-00007.parquet": b"old"}
    hub.repos[repo], hub.private[repo], hub.bad_card = dict(old), False, "license: apache-2.0"
    code = """
from unittest.mock import patch
with patch("pong_mcts.dataset.write.publish._PER_COMMIT", 3):
    pong_mcts.publish(data, repo, workers=1, overwrite=True)
"""
    with pytest.raises(HubError, match="Unknown license"):
        client(code, data=tiny, repo=repo)
    assert hub.repos[repo] == old


def test_an_edit_to_the_card_alone_is_uploaded(client, publish, repo, tiny, tmp_path):
    client.hub.add(repo, data := shutil.copytree(tiny, tmp_path / "data"))
    client.hub.repos[repo]["loading_script.py"] = b""
    edited = (data / "README.md").read_bytes() + b"Thanks to our lab.\n"
    (data / "README.md").write_bytes(edited)
    assert publish(data)["commit"] == client.hub.sha(repo)
    assert client.hub.repos[repo]["README.md"] == edited and client.hub.commit_sizes == [2]


def test_a_dry_run_and_a_damaged_dataset_send_nothing(cli, client, publish, tiny, tmp_path):
    code, text, _ = cli("publish", tiny, "org/name", "--dry-run", "--workers", 1)
    assert code == 0 and "loading_script.py" in text and "Would upload 9 files" in text
    assert publish(token="", dry_run=True)["dry_run"]
    shutil.copytree(tiny, tmp_path / "copy")
    (tmp_path / "copy/light/train-00000.parquet").unlink()
    with pytest.raises(DataError, match=r"light/train-00000\.parquet"):
        publish(tmp_path / "copy")
    assert client.hub.requests == []


@pytest.mark.parametrize("repo", ["no-org", "a/b/c", "org/../x", "org/loading_script"])
def test_a_bad_repo_id_is_refused(cli, tiny, repo):
    code, _, error = cli("publish", tiny, repo, "--dry-run")
    assert code == 1 and "repo" in error


def test_upstreams_file_is_imported_by_its_hub_id(client, repo, tiny, tmp_path):
    pong_mcts.export(tiny, tmp_path / "repo/pong-v4-expert.safetensors")
    client.hub.add(repo, tmp_path / "repo")
    client("pong_mcts.import_file(repo, out)", repo=repo, out=tmp_path / "out")
    assert pong_mcts.load(tmp_path / "out")["action"][:] == pong_mcts.load(tiny)["action"][:]


ADVICE = "network", "not accept", "permission", "quota", "is gated", "download limit", "too many"


def advice_in(error):
    """Which kinds of advice the message gives, apart from its quotation of the server."""
    assert "Secret" not in str(error.value)
    return {words for words in ADVICE if words in str(error.value).partition("It said")[0]}


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "no Hugging Face token"), (READ_TOKEN, "no permission"), ("hf_Secret", "not accept")],
)
def test_a_bad_token_is_named_and_never_shown(client, publish, token, message):
    with pytest.raises(HubError, match=message) as error:
        publish(token=token)
    assert client.hub.repos == {} and "Secret" not in str(error.value)


def test_no_network_is_named(client, repo, tiny):
    code = """
from unittest.mock import patch
with patch("huggingface_hub.constants.ENDPOINT", url):
    pong_mcts.publish(data, repo, workers=1)
"""
    with socket.socket() as closed, pytest.raises(HubError, match="could not be reached"):
        closed.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        client(code, url=f"http://127.0.0.1:{closed.getsockname()[1]}", data=tiny, repo=repo)


FULL = "Private repository storage limit reached"
STORAGE = r"POST /v\d/(xorb|shards)"


@pytest.mark.parametrize(
    ("requests", "status", "message", "advice"),
    [
        *(
            (requests, *answer)
            for requests in ("xet-write-token", "/lfs/objects/batch", "/commit/")
            for answer in [
                (401, "no", {"not accept"}),
                (403, "no", {"permission"}),
                (403, FULL, {"quota"}),
            ]
        ),
        (STORAGE, 401, "no", {"not accept"}),
        (STORAGE, 403, FULL, {"permission", "quota"}),  # The Xet client drops this message.
        (STORAGE, 402, "no", {"quota"}),
        (STORAGE, 429, "no", {"too many"}),
    ],
)
def test_a_refused_upload_gets_the_right_advice(client, publish, requests, status, message, advice):
    client.hub.refuse(requests, status, message)
    with pytest.raises(HubError) as error:
        publish(use_xet="lfs" not in requests)
    assert advice_in(error) == advice and client.hub.commits == 0


def test_a_refused_look_at_the_repo_is_not_taken_for_another_dataset(client, publish, repo, tiny):
    client.hub.add(repo, tiny)
    client.hub.refuse("/resolve/", 402, "Used up", "EgressLimitReached")
    with pytest.raises(HubError) as error:
        publish()
    assert advice_in(error) == {"download limit"} and "--overwrite" not in str(error.value)


READERS = {
    "load": "pong_mcts.load(repo, 'light')",
    "stream": "list(pong_mcts.load(repo, 'light', streaming=True))",
    "make_loader": "pong_mcts.make_loader(repo, batch_size=1, window=1)",
    "make_transitions": "pong_mcts.make_transitions(repo, batch_size=1)",
    "load_agent": "pong_mcts.load_agent(repo)",
    "import": "pong_mcts.import_file(repo, 'out')",
    "verify": "pong_mcts.verify(repo, workers=1)",
}
REFUSALS = [
    (401, "Please log in", "GatedRepo", "is gated"),
    (403, "You are not in the authorized list", "GatedRepo", "is gated"),
    (402, "Egress limit reached", "EgressLimitReached", "download limit"),
    (401, "Invalid credentials in Authorization header", None, "not accept"),
    (403, "no", None, "permission"),
    (429, "Rate limit reached", None, "too many"),
]


@pytest.fixture
def full_repo(client, repo, tiny):
    """It holds what each of the readers asks for."""
    client.hub.add(repo, tiny)
    for name in ("model.safetensors", "pong-v4-expert.safetensors"):
        client.hub.repos[repo][name] = EXPERT_WEIGHTS.read_bytes()[:1000]
    return repo


@pytest.mark.parametrize("reader", READERS)
def test_a_refused_download_gets_the_right_advice(client, full_repo, reader):
    for requests in ("/resolve/", r"/resolve/.*\.(parquet|safetensors)", "xet-read-token"):
        if reader == "stream" and "xet" in requests:
            continue  # Streaming reads over plain HTTP.
        for *answer, advice in REFUSALS:
            client.hub.refuse(requests, *answer)
            with pytest.raises(PongError) as error:
                client(READERS[reader], repo=full_repo)
            assert advice_in(error) == {advice}, (requests, answer)


@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, {"not accept"}), (402, {"download limit"}), (403, {"permission", "download limit"})],
)
@pytest.mark.parametrize("requests", ["/reconstructions/", "/packed/"])
def test_a_refusal_by_the_xet_storage_is_named(client, full_repo, requests, status, advice):
    client.hub.refuse(requests, status)
    with pytest.raises(DataError) as error:
        client(READERS["load"], repo=full_repo)
    assert advice_in(error) == advice


def test_a_refusal_in_the_middle_of_a_stream_or_of_a_listing_is_named(client, full_repo):
    client("datasets.opened = pong_mcts.load(repo, 'light', streaming=True)", repo=full_repo)
    client.hub.refuse("/resolve/", 402, "Used up", "EgressLimitReached")
    with pytest.raises(DataError, match="download limit"):
        client("list(datasets.opened)")
    client.hub.refuse(r"/api/|\.parquet", 429)
    with pytest.raises(DataError, match="too many"):
        client(READERS["verify"], repo=full_repo)


@pytest.mark.parametrize("reader", READERS)
def test_offline_mode_is_named(repo, reader, tmp_path, monkeypatch):
    assert huggingface_hub.constants.HF_HUB_OFFLINE  # The tests set HF_HUB_OFFLINE=1.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PongError, match="HF_HUB_OFFLINE") as error:
        exec(READERS[reader], {"pong_mcts": pong_mcts, "repo": repo})
    assert advice_in(error) == set()


def test_offline_mode_reads_the_cache_and_refuses_to_publish(
    client, full_repo, tiny, tmp_path, monkeypatch
):
    client(READERS["load"], repo=full_repo, cache=tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert len(pong_mcts.load(full_repo, "light")) == 8
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        pong_mcts.load(full_repo, "default")
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        pong_mcts.load(full_repo, "light", streaming=True)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        pong_mcts.verify(full_repo, workers=1)
    monkeypatch.setattr("pong_mcts.dataset.write.publish.verify", None)  # It must not get that far.
    with pytest.raises(HubError, match=r"HF_HUB_OFFLINE.*--dry-run"):
        pong_mcts.publish(tiny, full_repo)
