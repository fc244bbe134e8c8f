"""A real cluster of two nodes on loopback, and `--ray local`."""

import json
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from oracles import run_python
from running import (
    PONG_MCTS,
    addresses,
    alive,
    can_unshare,
    family,
    free_port,
    kill_all,
    own_disk,
    started,
    wait_for,
)

import pong_mcts

pytestmark = pytest.mark.slow

LOOPBACK = {"127.0.0.1", "::1"}
GAMES = "--episodes", 10, "--epsilon", 0.2, "--simulations", 6, "--max-steps", 130

# `ray`, except that a second node may join on loopback, and the head starts neither its client
# server nor its API server, which would ask the clouds' metadata addresses where it runs.
RAY = """
from ray._private import node, ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
node.Node.start_api_server = node.Node.start_ray_client_server = lambda *_, **__: None
main()
"""
JOBS = """
import ray, sys
ray.init(sys.argv[1])
print([job["Entrypoint"] for job in ray._private.state.jobs() if job["IsDead"]])
"""


class Cluster:
    """Nodes of one CPU each. Where Linux allows it, they cannot see the folder `private`."""

    def __init__(self, stack, home, private):
        self.env = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "disabled",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback, on every system.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        self.stack, self.home, self.private, port = stack, home, private, free_port()
        self.address, self.nodes = f"127.0.0.1:{port}", []
        quiet = "--include-dashboard=false", "--disable-usage-stats", "--no-monitor"
        self.start("--head", "--port", port, *quiet)

    def start(self, *options):
        log = self.home / f"node-{len(self.nodes)}.log"
        command = (
            *(own_disk(self.private) if can_unshare("mount") else ()),
            *(sys.executable, "-c", RAY, "start", "--block"),
            *("--num-cpus", 1, "--num-gpus", 0, "--object-store-memory", 10**8),
            *("--min-worker-port", 0, "--max-worker-port", 0, "--dashboard-agent-listen-port", 0),
            *(options or ("--address", self.address)),
        )
        env = self.env | {"PYTHONUNBUFFERED": "1"}
        with open(log, "a") as output:
            node = self.stack.enter_context(started(*command, log=log, env=env, stdout=output))
        self.nodes.append(node)
        wait_for(lambda: "--block" in log.read_text() or not alive(node))
        assert alive(node), log.read_text()
        assert addresses(family(node)) <= LOOPBACK
        return node

    def run(self, *words):
        command = *PONG_MCTS, *words, "--ray", self.address, "--json"
        return started(*command, log=self.private / "log", env=self.env)

    def result(self, process):
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, (self.private / "log").read_text()[-3000:]
        return json.loads(output)


@pytest.fixture(scope="module")
def home():
    path = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # A socket's path must be short.
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(scope="module")
def cluster(home, tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, home, tmp_path_factory.mktemp("private"))


def titled(root, title):
    """Ray names a worker's process after what it is running."""
    for process in family(root):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(f"ray::{title}"):
                return process


def test_a_collection_that_loses_a_node_equals_a_local_one(cluster, short_games):
    doomed = cluster.start()
    with cluster.run("collect", cluster.private / "data", *GAMES) as process:
        wait_for(lambda: titled(doomed, "_run_job"))
        kill_all(family(doomed))
        found = cluster.result(process)
    wanted = json.loads((short_games / "manifest.json").read_text())
    assert found["configs"] == wanted["configs"]
    for name, facts in wanted["files"].items():
        assert name.startswith("default/") or found["files"][name] == facts
    assert pong_mcts.verify(cluster.private / "data", workers=1).ok


def test_a_killed_actor_is_replaced_and_training_goes_on(cluster):
    run = cluster.private / "run"
    command = "train", "impala", "--online", "--num-envs", 2, "--steps", 1600, "--out", run
    with cluster.run(*command, "--workers", 1) as process:
        wait_for((run / "curve.json").exists)
        process.suspend()
        wait_for(lambda: titled(cluster.nodes[0], "_Worker")).kill()
        process.resume()
        results = cluster.result(process)
    assert (results["steps"], results["actors_replaced"]) == (1600, 1)
    jobs = run_python(JOBS, cluster.address, **cluster.env)
    assert "pong-mcts" in jobs and "--online" not in jobs  # A command line may hold a password.
    # A round has two updates, and only one round of an actor's can wait.
    lags = [point["policy_lag"] for point in json.loads((run / "curve.json").read_text())]
    assert set(lags) == {0.5, 2.5} and 2 < results["policy_lag"] < 2.5
    wait_for(lambda: not titled(cluster.nodes[0], "_Worker"), 30)


def test_a_benchmark_on_a_cluster_gives_the_local_scores(cluster):
    code = """
import pong_mcts, sys
def mine(task, seed):
    return lambda frame: 2 + seed
options = {"episodes": 1, "max_steps": 90, "ray": sys.argv[2]}
print(pong_mcts.run_benchmark(mine, "noisy", 2, out=sys.argv[1], **options).to_dict())
"""
    there = run_python(code, cluster.private / "grid", cluster.address, **cluster.env)
    assert there.splitlines()[-1] == str(pong_mcts.compare(cluster.private / "grid").to_dict())
    returns = [pong_mcts.evaluate(lambda _, a=a: a, 1, "sticky", max_steps=90) for a in (2, 3)]
    cell = pong_mcts.compare(cluster.private / "grid").methods["mine"].cells["noisy"]
    assert cell.mean_return.value == sum(played.mean_return for played in returns) / 2


def test_jobs_on_an_accelerator_ask_for_a_gpu(cluster):
    """The GPU is only a number that the node tells Ray. The stand-in device takes its place."""
    code = """
import os, sys, pong_mcts, ray
import stand_in
from placed import Placed
def mine(task, seed, device=stand_in):
    assert ray.get_gpu_ids() == [0] and os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    return Placed("standin:0")
options = {"episodes": 1, "max_steps": 2, "ray": sys.argv[2], "device": "standin"}
print(*pong_mcts.run_benchmark(mine, "noisy", 1, out=sys.argv[1], **options).methods)
"""
    node = cluster.start("--address", cluster.address, "--num-gpus", 1)
    try:
        out, support = cluster.private / "on-gpu", Path(__file__).parents[1] / "support"
        assert run_python(code, out, cluster.address, cwd=support, **cluster.env).strip() == "mine"
    finally:
        kill_all(family(node))


def test_a_method_from_a_file_that_the_nodes_lack_is_tuned(cluster, all_players):
    file = shutil.copy(Path(__file__).parents[1] / "support/tracker.py", cluster.private / "own.py")
    command = "tune", f"{file}:Elsewhere", "--task", "replay", "--out", cluster.private / "tuning"
    command += "--over", "target=-1,1", "--episodes", 1, "--max-steps", 70
    with cluster.run(*command, "--source", all_players, "--folder", all_players) as process:
        found = cluster.result(process)
    assert [trial["returns"] for trial in found["trials"]] == [[-1], [0]]


def test_a_local_cluster_is_private_and_ends_with_a_killed_command(home, tmp_path):
    out, env = tmp_path / "data", {"HOME": str(home / "local"), "RAY_TMPDIR": str(home)}
    (home / "local").mkdir()
    command = *PONG_MCTS, "build", out, "--episodes", 1, "--config", "light", "--ray", "local"
    with started(*command, "--workers", 1, log=tmp_path / "log", env=env) as process:
        wait_for(lambda: titled(process, "_run_job"))
        processes = family(process)
        assert {"127.0.0.1"} <= addresses(processes) <= LOOPBACK
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in processes)
        process.kill()
        wait_for(lambda: not any(map(alive, processes)), 20)
    shutil.rmtree(home / "local")
    (home / "local").mkdir()
    with started(*command, "--workers", 1, "--json", log=tmp_path / "log", env=env) as process:
        manifest = json.loads(process.communicate(timeout=300)[0])
    assert manifest["configs"]["light"]["splits"]["train"]["rows"] == len(
        pong_mcts.load(out, "light")
    )


def test_a_local_cluster_without_a_gpu_refuses_jobs_that_need_one(home):
    code = """
from pong_mcts.errors import ClusterError
from pong_mcts.runtime.ray_cluster import RayCluster
try:
    RayCluster("local", 1, gpu=True)
except ClusterError as error:
    print(error)
"""
    env = {"HOME": str(home), "RAY_TMPDIR": str(home), "CUDA_VISIBLE_DEVICES": ""}
    assert "finds no GPU" in run_python(code, **env)


@pytest.mark.parametrize("command", [["build"], ["train", "impala", "--online", "--out"]])
def test_a_wrong_address_is_refused_and_leaves_nothing(cli, tmp_path, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "No Ray cluster answers" in cli(*command, tmp_path / "out", "--ray", address)[2]
    assert "HOST:PORT" in cli(*command, tmp_path / "out", "--ray", "somewhere")[2]
    assert not list(tmp_path.iterdir())


def test_missing_extras_name_their_install_commands(tmp_path):
    code = """
import sys
sys.modules.update(ray=None, beanie=None, pymongo=None)
from pong_mcts import *
import pong_mcts
for work in (lambda: build("out", ray="local"), lambda: pong_mcts.DBRecordData):
    try:
        work()
    except PongError as error:
        print(error)
"""
    first, second = run_python(code, cwd=tmp_path).splitlines()
    assert "install 'pong-mcts[ray]'" in first and "install 'pong-mcts[mongodb]'" in second
