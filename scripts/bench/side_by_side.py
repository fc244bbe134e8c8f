"""What the benchmarks compare against: an earlier release's code, and the bare emulator."""

import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import ale_py
from ale_py import roms

from pong_mcts.game.log import GameLog

ROOT = Path(__file__).parents[2]
_FILES = "pong_mcts", "dataset_card.md", "loading_script.py"


def copy_code(folder: Path, commit: str | None) -> None:
    """Copy the package into `folder`, from `commit`, or from the working tree if that is `None`."""
    folder.mkdir(exist_ok=True)
    if commit is not None:
        archive = folder / "code.tar"
        subprocess.run(["git", "archive", "-o", archive, commit, *_FILES], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
        return
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / _FILES[0], folder / _FILES[0], ignore=no_caches)
    for name in _FILES[1:]:
        shutil.copy(ROOT / name, folder)


def replay_on_bare_emulator(games: Iterable[GameLog]) -> None:
    """Send the games' actions to ALE, without reading a screen."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    for log in games:
        ale = ale_py.ALEInterface()
        ale.setInt("random_seed", log.plan.start.seed)
        ale.loadROM(str(roms.get_rom_path("pong")))
        ale.reset_game()
        actions = ale.getMinimalActionSet()
        for action in [0] * log.plan.start.noops + log.actions.repeat(4).tolist():
            ale.act(actions[action])
