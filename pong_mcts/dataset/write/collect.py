"""Playing new games and writing them as a dataset."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.load import load_agent, weights_path
from pong_mcts.dataset.configs import EPISODES, split_of
from pong_mcts.dataset.manifest import Manifest
from pong_mcts.dataset.write.build import fill
from pong_mcts.dataset.write.draft import Draft, open_draft
from pong_mcts.errors import check_count, check_fraction
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.play import Agent, draw_starts, in_blocks, play
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import Cluster
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import MAX_STEPS

EPSILON = 0.01


def collect(
    out: StrPath,
    episodes: int,
    *,
    protocol: str = "sticky",
    epsilon: float = EPSILON,
    simulations: int | None = None,
    agent: StrPath = "expert",
    seed: int = 0,
    workers: int | None = None,
    max_steps: int = MAX_STEPS,
    ray: str | None = None,
) -> Manifest:
    """Play `episodes` games and write `default`, `light` and `episodes` into `out`.

    After an interruption, the same call goes on from the games and shards that were finished.

    Args:
        out: A new or empty folder.
        epsilon: The chance, at each step, of a uniformly random action.
        simulations, agent: As for `load_agent`.
        max_steps: Truncate games here.
        workers, ray: As for `build`. The games do not depend on them.
    """
    out = Path(out).expanduser()
    check_fraction("epsilon", epsilon)
    starts = draw_starts(episodes, protocol, seed, "collect")
    plans = [Plan(i, start, float(epsilon), split=split_of(i)) for i, start in enumerate(starts)]
    check_count("max_steps", max_steps, 1, MAX_STEPS)
    player = load_agent(agent, simulations=simulations)
    weights = None if agent == "random" else weights_path(agent)
    settings = {
        "command": "collect",
        "episodes": int(episodes),
        "protocol": protocol,
        "epsilon": float(epsilon),
        "agent": getattr(player, "sha256", "random"),
        "simulations": int(player.settings.simulations) if isinstance(player, Expert) else None,
        "seed": int(seed),
        "max_steps": int(max_steps),
    }

    with open_draft(out, settings) as draft, open_workers(workers, ray) as pool:
        if (manifest := draft.sealed()) is None:
            _adopt_older_games(draft)
            logs = play_and_keep(player, plans, draft.games, pool, max_steps)
            manifest = fill(draft, logs, ("default", "light", EPISODES), weights, pool)
        return draft.deliver(manifest)


def _adopt_older_games(draft: Draft) -> None:
    """An interrupted `collect` of version 0.1 left its games in `.NAME.games`."""
    older = draft.out.resolve().parent / f".{draft.out.resolve().name}.games"
    if older.is_dir() and not draft.games.exists():
        shutil.move(older, draft.games)


def play_and_keep(
    agent: Agent,
    plans: Sequence[Plan],
    kept: Path,
    workers: int | Cluster,
    max_steps: int = MAX_STEPS,
) -> list[GameLog]:
    """Play `plans`. Finished blocks go to the folder `kept`, where a second try finds them."""
    identity = getattr(agent, "sha256", ""), getattr(agent, "settings", None), max_steps
    blocks = {block[0].episode_id: block for block in in_blocks(plans)}
    paths = {
        first: kept / f"{hashlib.sha256(repr((identity, block)).encode()).hexdigest()}.parquet"
        for first, block in blocks.items()
    }
    missing = [block for first, block in blocks.items() if not paths[first].exists()]
    with closing(play(agent, missing, workers, max_steps)) as played:
        for logs in played:
            write_logs(paths[logs[0].plan.episode_id], logs)
    logs = [log for path in paths.values() for log in read_logs(path)]
    return sorted(logs, key=lambda log: log.plan.episode_id)
