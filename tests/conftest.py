import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

# Before any Hugging Face import: caches of our own, and no traffic that leaves this machine.
_HOME = tempfile.mkdtemp(prefix="pong-mcts-tests-")
for _name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[_name]
os.environ.update(
    PONG_MCTS_CACHE=f"{_HOME}/pong",
    HF_HOME=f"{_HOME}/hf",
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)

if "PYTEST_XDIST_WORKER" in os.environ:  # Each has one core.
    os.environ["OMP_NUM_THREADS"] = "1"

import hypothesis  # noqa: E402
import pytest  # noqa: E402
from hub import WRITE_TOKEN, Hub  # noqa: E402

import pong_mcts  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The files that start processes take longest, so none of them should start last."""
    slow = "test_crashes", "test_ray", "test_queue", "test_publish", "test_ranks", "test_release"
    items.sort(key=lambda item: not item.path.stem.startswith(slow))


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_curve_picture(request, monkeypatch):
    """Drawing a run's curve takes longer than most tests' training."""
    if "draws_curve" not in request.keywords:
        monkeypatch.setattr("pong_mcts.train.stage.Curve._plot", lambda *_: None)


@pytest.fixture(scope="session")
def short_games(tmp_path_factory) -> Path:
    """Ten noisy games of the real expert, truncated at 130 steps: all three splits."""
    out = tmp_path_factory.mktemp("data") / "short games é"
    pong_mcts.collect(out, 10, epsilon=0.2, simulations=6, max_steps=130, workers=1)
    return out


@pytest.fixture(scope="session")
def whole_games(tmp_path_factory) -> Path:
    """The release's first two games."""
    out = tmp_path_factory.mktemp("data") / "whole"
    pong_mcts.build(out, episodes=2, configs=["default", "light", "episodes"])
    return out


@pytest.fixture(scope="session")
def all_players(tmp_path_factory) -> Path:
    """The first 150 steps of a few of each bundled player's games, in nearly every config."""
    from small_release import small_release

    from pong_mcts.dataset.game import ReplayedGame
    from pong_mcts.dataset.games import Games
    from pong_mcts.dataset.write.build import write_games

    out = tmp_path_factory.mktemp("data") / "all"
    configs = "default", "light", "mixed", "episodes", "medium", "replay", "details"
    write_games(out, Games(map(ReplayedGame.of, small_release())), configs, 1)
    return out


@pytest.fixture
def small_tasks(all_players, monkeypatch) -> Path:
    """`all_players`, with tasks that are made of its games."""
    from pong_mcts.dataset import tasks
    from pong_mcts.game.log import read_logs

    monkeypatch.setattr(tasks, "_bundled", lambda _: read_logs(all_players / "logs/games.parquet"))
    for name, task in tasks.TASKS.items():
        takes = {"default": 1} if name == "expert-small" else task.takes
        monkeypatch.setitem(tasks.TASKS, name, tasks.Task(task.asks, takes, task.columns))
    return all_players


@pytest.fixture
def copy_of_short_games(short_games, tmp_path) -> Path:
    return Path(shutil.copytree(short_games, tmp_path / "copy"))


@pytest.fixture
def own_cache(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("PONG_MCTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `pong-mcts ...` in this process. Returns the exit status, stdout and the error."""
    from pong_mcts.cli.main import main

    def run(*args):
        monkeypatch.setattr("sys.argv", ["pong-mcts", *map(str, args)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr("threading.excepthook", threading.excepthook)
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        code = exit_.value.code
        return (1, out, code) if isinstance(code, str) else (code, out, err)

    return run


@pytest.fixture
def hub():
    server = Hub()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub_env(hub, tmp_path):
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": WRITE_TOKEN,
        "NO_PROXY": "127.0.0.1",
    }
