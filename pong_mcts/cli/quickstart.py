"""The whole way through: build, load, clone, play."""

from pathlib import Path
from typing import Any

import datasets

from pong_mcts.dataset.write.build import build
from pong_mcts.errors import check_count
from pong_mcts.game.replay import write_gif
from pong_mcts.run.fit import fit
from pong_mcts.run.load import evaluate
from pong_mcts.runtime.cache import writable
from pong_mcts.runtime.files import StrPath, check_free, first_free
from pong_mcts.runtime.processes import default_workers
from pong_mcts.runtime.progress import say
from pong_mcts.spec import MAX_GAMES, MAX_NOOPS
from pong_mcts.train.methods.bc import Cloning

GAMES = 29
STEPS = 2_000


def quickstart(
    out: StrPath | None = None,
    *,
    seed: int = 0,
    games: int = GAMES,
    steps: int = STEPS,
    episodes: int = MAX_NOOPS,
) -> dict[str, Any]:
    """Write `data/`, `run/` and `game.gif` into `out`, and return the clone's scores.

    Args:
        out: A new or empty folder; the first free one of `quickstart`, `quickstart-2`, ... if
            left out.
        games: How many of the release's games to build.
        steps: Updates of cloning.
        episodes: Games to score the clone on.
    """
    Cloning(steps=steps, seed=seed)  # Refuses them before anything is built.
    check_count("games", games)
    check_count("episodes", episodes, 1, MAX_GAMES)
    out = (first_free("quickstart") if out is None else Path(out)).expanduser().resolve()
    check_free(out)

    say(f"[1/4] Replaying {games} of the expert's games into {out / 'data'}")
    build(out / "data", episodes=games, configs=["light", "episodes"])
    say("[2/4] Loading them with datasets.load_dataset")
    cache = writable(Path(datasets.config.HF_DATASETS_CACHE), "HF_HOME")
    splits = datasets.load_dataset(str(out / "data"), "light", cache_dir=str(cache))
    say(f"[3/4] Cloning {len(splits['train']):,} steps, from random weights")
    trained = fit("bc", splits, out=out / "run", steps=steps, seed=seed)
    say(f"[4/4] Playing {episodes} games of Pong")
    played = evaluate(out / "run", episodes, seed=seed, workers=default_workers())
    write_gif(out / "game.gif", played.logs[0])
    paths = {"data": out / "data", "run": out / "run", "video": out / "game.gif"}
    return (
        played.to_dict() | {"accuracy": trained["accuracy"]} | {k: str(v) for k, v in paths.items()}
    )
