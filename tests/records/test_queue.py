"""The record queue, and IMPALA through it, on a real `mongod` on loopback."""

import asyncio
import json
import shutil
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pymongo
import pytest
import torch
from beanie import init_beanie
from oracles import opinionated_policy
from running import PONG_MCTS, addresses, free_port, started, wait_for

import pong_mcts
from pong_mcts import DBRecordData, RecordData, RecordQueue
from pong_mcts.errors import ClusterError, DataError, UsageError
from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.train.impala_actors import PolicyActor, fragment_of, record_of

pytestmark = pytest.mark.slow

PASSWORD = "hunter2-sesame"
CONSUMER = """
import os, signal, sys
from pong_mcts import RecordQueue

url, log, dies_at = sys.argv[1:]
with RecordQueue(url) as queue, open(log, "w", buffering=1) as file:
    taken = 0
    while (claim := queue.claim(lease=3)) or queue.count():
        if claim:
            if (taken := taken + 1) == int(dies_at):
                print("held", claim.record_id, file=file)
                os.kill(os.getpid(), signal.SIGKILL)
            if queue.acknowledge(claim):
                print("acknowledged", claim.record_id, file=file)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("mongod"):
        pytest.skip("There is no `mongod` on the PATH; conda-forge's `mongodb` has one.")
    folder, port = tmp_path_factory.mktemp("mongo"), free_port()
    command = (
        *("mongod", "--bind_ip", "127.0.0.1", "--port", port, "--nounixsocket", "--auth"),
        *("--dbpath", folder, "--wiredTigerCacheSizeGB", 0.25),
        *("--setParameter", "diagnosticDataCollectionEnabled=false"),
    )
    with started(*command, log=folder / "log", stdout=subprocess.DEVNULL) as process:
        with pymongo.MongoClient("127.0.0.1", port, serverSelectionTimeoutMS=60_000) as client:
            client.admin.command("createUser", "me", pwd=PASSWORD, roles=["root"])
        assert addresses([process]) == {"127.0.0.1"}
        yield f"127.0.0.1:{port}"


@pytest.fixture
def url(server):
    return f"mongodb://me:{PASSWORD}@{server}/{uuid.uuid4().hex}?authSource=admin"


def record(name):
    message = {"role": "assistant", "content": "FIRE"}
    return RecordData([message], [], {0: 1.0}, {0: 0.5}, {0: 7}, 1.0, 3, {0: -0.25}, str(name))


def test_four_consumers_lose_nothing_and_acknowledge_nothing_twice_though_one_is_killed(
    url, tmp_path
):
    with RecordQueue(url) as queue, ExitStack() as stack:
        queue.put(map(record, range(4_000)))
        queue.put([record("other")], "test")
        consumers = [
            stack.enter_context(
                started(
                    sys.executable,
                    "-c",
                    CONSUMER,
                    url,
                    tmp_path / f"{n}.txt",
                    dies_at,
                    log=tmp_path / "log",
                )
            )
            for n, dies_at in enumerate((20, 0, 0, 0))
        ]
        assert [consumer.wait(400) for consumer in consumers] == [-9, 0, 0, 0]
        assert (queue.count(), queue.count("test")) == (0, 1)
    logs = [(tmp_path / f"{n}.txt").read_text().splitlines() for n in range(4)]
    assert all(logs) and logs[0].pop().startswith("held")
    lines = Counter(line for log in logs for line in log)
    assert lines == Counter(f"acknowledged {n}" for n in range(4_000))


def test_a_lease_holds_until_it_runs_out_and_then_only_the_new_holder_counts(url):
    with RecordQueue(url) as queue, RecordQueue(url.replace("?", "2?")) as other:
        queue.put([record("a"), record("b")])
        assert other.claim() is None and queue.claim("test") is None
        held, slow = queue.claim(lease=600), queue.claim(lease=0.01)
        again = wait_for(queue.claim)
        assert [claim.record_id for claim in (held, slow, again)] == ["a", "b", "b"]
        assert queue.claim() is None
        assert [queue.acknowledge(c) for c in (slow, again, again)] == [False, True, False]
        assert (queue.count(), queue.count(fetched=False)) == (1, 0)


def test_the_beanie_document_gives_back_the_same_batch(url, short_games):
    batch = next(iter(pong_mcts.make_loader(short_games, batch_size=1, window=5)))
    (sent,) = RecordData.from_batch(batch)

    async def there_and_back():
        async with pymongo.AsyncMongoClient(url) as client:
            await init_beanie(client.get_default_database(), document_models=[DBRecordData])
            document = await DBRecordData.from_record_data(sent, "test").insert()
            assert (document.split, document.fetched) == ("test", False)
            with RecordQueue(url) as queue:  # Inside a running loop, as in a notebook.
                assert queue.count("test") == 1
            claim = await DBRecordData.claim("test")
            assert claim.fetched and not await document.acknowledge()
            assert await claim.acknowledge()
            return claim.to_record_data()

    assert (back := asyncio.run(there_and_back())) == sent
    assert torch.equal(pong_mcts.collate_records([back]).observations, batch.observations)


def test_bad_records_are_refused(url):
    with RecordQueue(url) as queue, pymongo.MongoClient(url) as client:
        with pytest.raises(DataError, match="limit of 16 MiB"):
            queue.put([record("a"), replace(record("b"), messages=[{"content": "x" * 2**24}])])
        with pytest.raises(DataError, match="'reward' must hold numbers"):
            queue.put([replace(record("a"), reward="much")])
        with pytest.raises(UsageError, match="lease"):
            queue.claim(lease=0)
        assert queue.count() == 0

        queue.put([replace(record("b"), messages=[{"content": "x" * (2**24 - 2000)}])])
        assert queue.acknowledge(queue.claim())
        stray = {"split": "train", "fetched": False}
        client.get_default_database().records.insert_many([stray | {"format_version": 2}, stray])
        for message in ("Upgrade pong-mcts", "malformed"):
            with pytest.raises(DataError, match=message):
                queue.claim()


@pytest.mark.parametrize("core", ["none", "normal"])
def test_a_fragment_survives_being_a_record(core):
    policy = opinionated_policy(core)
    actor = PolicyActor(policy.config, [[0]], 6, "sticky", max_steps=8)
    for version in range(3):  # The second holds the end of a game.
        (fragment,) = actor(weights_of(policy), version)
        sent = RecordData.from_json(record_of(fragment, actor.frames[0]).to_json())
        np.testing.assert_equal(fragment_of(sent, 6), fragment)
        actions = pong_mcts.collate_records([sent]).actions[0].tolist()
        assert actions == fragment.segment.actions[fragment.segment.timesteps[:, 1:] > 0].tolist()
    with pytest.raises(DataError, match="not from this run's actors"):
        fragment_of(record("a"), 6)


def test_actors_and_a_learner_start_and_stop_apart(cli, url, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    learn = "train", "impala", "--online", "--num-envs", 2, "--steps", 320, "--out", run
    learn += "--store", url, "--workers", 0, "--resume", "--json"
    act = "act", "--store", url, "--num-envs", 2, "--workers", 1, "--json"
    with RecordQueue(url) as queue:
        with started(*PONG_MCTS, *learn, log=log) as learner:
            assert json.loads(cli(*act, "--steps", 64)[1])["steps"] == 64
            wait_for(lambda: queue.count() == 0)
            learner.kill()
        with started(*PONG_MCTS, *act, log=log) as actor:
            wait_for(lambda: queue.count() == 4)  # Two rounds, and then it rests.
            with suppress(AssertionError):
                wait_for(lambda: queue.count() > 4, 1)
            assert queue.count() == 4
            code, output, errors = cli(*learn)
            assert (code, json.loads(output)["steps"]) == (0, 320)
            acted = actor.communicate(timeout=100)[0]
    assert actor.returncode == 0 and json.loads(acted)["steps"] >= 320
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert PASSWORD not in output + errors + acted and PASSWORD.encode() not in written
    assert json.loads(output)["store"] == url.replace(f"me:{PASSWORD}@", "").partition("?")[0]
    other = "train", "impala", "--online", "--store", url, "--out", tmp_path / "other"
    assert "belongs to another run" in cli(*other)[2]


def test_a_learner_with_its_own_actors_learns_what_it_would_without_the_store(cli, url, tmp_path):
    command = "train", "impala", "--online", "--num-envs", 2, "--steps", 96, "--workers", 1
    assert cli(*command, "--core", "gru", "--out", tmp_path / "a")[0] == 0
    assert cli(*command, "--core", "gru", "--out", tmp_path / "b", "--store", url)[0] == 0
    assert len({pong_mcts.load_agent(tmp_path / run).sha256 for run in "ab"}) == 1


def test_a_refused_password_is_not_repeated(url):
    with pytest.raises(ClusterError, match="Authentication failed") as refusal:
        RecordQueue(url.replace(PASSWORD, f"{PASSWORD}x"))
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize(
    "wrong",
    [
        "mongodb://me:{}@127.0.0.1:9/?serverSelectionTimeoutMS=50",
        "mongodb://me:{}/x@127.0.0.1:9",
        "mongodb://me:1?{}=x@127.0.0.1:9",
        "mongodb://me:x@{}@127.0.0.1:9",
        "mongodb://me:{}",
        "mongodb://127.0.0.1:9/?{}=1",
        "mongodb://me:{}@127.0.0.1:9/?w=0",
        "mongo://me:{}@127.0.0.1:9",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(cli, tmp_path, recwarn, wrong):
    command = "train", "impala", "--online", "--out", tmp_path / "run"
    code, _, error = cli(*command, "--store", wrong.format(PASSWORD))
    assert code == 1 and "URL" in error and not (tmp_path / "run").exists()
    assert PASSWORD not in error + str([warning.message for warning in recwarn])
