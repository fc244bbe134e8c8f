"""The bundled release as a source: described from its logs, and built into the cache on demand."""

from pathlib import Path

from filelock import FileLock

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import MANIFEST_FILE, Manifest
from pong_mcts.dataset.write.build import build
from pong_mcts.dataset.write.describe import describe
from pong_mcts.game.log import read_logs
from pong_mcts.runtime.cache import cache_dir, writable
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS, RELEASE_LOGS


def describe_release() -> Manifest:
    return describe(read_logs(RELEASE_LOGS), list(CONFIGS))


def cached_release(config: str) -> Path:
    key = f"{FORMAT_VERSIONS['dataset']}-{sha256_file(RELEASE_LOGS)[:16]}"
    if (built := cache_dir() / "release" / key / config).joinpath(MANIFEST_FILE).exists():
        return built
    folder = writable(cache_dir() / "release") / key / config
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / MANIFEST_FILE).exists():
            say(f"Building the release's {config!r} config into {folder}, once.")
            build(folder, configs=[config])
    return folder
