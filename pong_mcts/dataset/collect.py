"""Playing new games and writing them as a dataset."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from pong_mcts.agents.load import load_agent, weights_path
from pong_mcts.dataset.build import write_dataset
from pong_mcts.dataset.manifest import Manifest
from pong_mcts.dataset.schema import EPISODES, split_of
from pong_mcts.errors import check_fraction
from pong_mcts.files import StrPath, check_free
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.play import Agent, draw_starts, in_blocks, play
from pong_mcts.processes import default_workers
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
) -> Manifest:
    """Play `episodes` games and write `default`, `light` and `episodes` into `out`.

    Args:
        out: A new or empty folder.
        epsilon: The chance, at each step, of a uniformly random action.
        simulations, agent: As for `load_agent`.
        max_steps: Truncate games here.
    """
    out = Path(out).expanduser()
    check_fraction("epsilon", epsilon)
    starts = draw_starts(episodes, protocol, seed, "collect")
    plans = [Plan(i, start, float(epsilon), split=split_of(i)) for i, start in enumerate(starts)]
    check_free(out)
    player = load_agent(agent, simulations=simulations)
    workers = default_workers() if workers is None else workers

    kept = out.resolve().with_name(f".{out.resolve().name}.games")
    logs = play_and_keep(player, plans, kept, workers, max_steps)
    weights = None if agent == "random" else weights_path(agent)
    manifest = write_dataset(out, logs, ("default", "light", EPISODES), weights, workers)
    shutil.rmtree(kept)
    return manifest


def play_and_keep(
    agent: Agent, plans: Sequence[Plan], kept: Path, workers: int, max_steps: int = MAX_STEPS
) -> list[GameLog]:
    """Play `plans`. Finished blocks go to the folder `kept`, where a second try finds them."""
    identity = getattr(agent, "sha256", ""), getattr(agent, "settings", None), max_steps
    blocks = {block[0].episode_id: block for block in in_blocks(plans)}
    paths = {
        first: kept / f"{hashlib.sha256(repr((identity, block)).encode()).hexdigest()}.parquet"
        for first, block in blocks.items()
    }
    missing = [block for first, block in blocks.items() if not paths[first].exists()]
    for logs in play(agent, missing, workers, max_steps):
        write_logs(paths[logs[0].plan.episode_id], logs)
    logs = [log for path in paths.values() for log in read_logs(path)]
    return sorted(logs, key=lambda log: log.plan.episode_id)
