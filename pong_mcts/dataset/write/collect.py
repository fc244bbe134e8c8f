"""Playing new games and writing them as a dataset."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.load import AnyPolicy, load_agent, weights_path
from pong_mcts.agents.own import FunctionAgent
from pong_mcts.agents.policy import RandomAgent
from pong_mcts.dataset.configs import EPISODES, split_of
from pong_mcts.dataset.manifest import Manifest
from pong_mcts.dataset.write.build import fill
from pong_mcts.dataset.write.draft import Draft, open_draft
from pong_mcts.errors import check_count, check_fraction
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.play import Agent, draw_starts, in_blocks, play
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.processes import Cluster
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.spec import MAX_STEPS

EPSILON = 0.01


def collect(
    out: StrPath,
    episodes: int,
    *,
    protocol: str = "sticky",
    epsilon: float = EPSILON,
    simulations: int | None = None,
    agent: AnyPolicy = "expert",
    frame_stack: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    max_steps: int = MAX_STEPS,
    ray: str | None = None,
    block_size: int | None = None,
) -> Manifest:
    """Play `episodes` games and write `default`, `light` and `episodes` into `out`.

    After an interruption, the same call resumes from the games and shards that were finished.
    Your own function, module or `Agent` plays all games again, because its code may have changed.

    Args:
        out: A new or empty folder.
        epsilon: The probability, at each step, of a uniformly random action.
        agent, simulations, frame_stack: As for `load_agent`. `behaviour_logprob` is written only
            if the agent states its probabilities.
        block_size: As for `evaluate`.
        max_steps: Truncate each game after this many steps.
        workers, ray: As for `build`. The games do not depend on them.
    """
    out = Path(out).expanduser()
    check_fraction("epsilon", epsilon)
    starts = draw_starts(episodes, protocol, seed, "collect")
    plans = [Plan(i, start, float(epsilon), split=split_of(i)) for i, start in enumerate(starts)]
    check_count("max_steps", max_steps, 1, MAX_STEPS)
    player = load_agent(agent, simulations=simulations, frame_stack=frame_stack)
    if isinstance(player, FunctionAgent):
        block_size = player.block_size(block_size)
    in_blocks(plans, block_size)  # Refuses a wrong size now.
    model = _model_of(player)
    named = isinstance(agent, str | os.PathLike)
    own = model is None and not isinstance(player, RandomAgent)
    settings = {
        "command": "collect",
        "episodes": int(episodes),
        "protocol": protocol,
        "epsilon": float(epsilon),
        "agent": "own" if not named else getattr(player, "sha256", "random"),
        "simulations": int(player.settings.simulations) if isinstance(player, Expert) else None,
        "seed": int(seed),
        "max_steps": int(max_steps),
    }

    settings |= {} if block_size is None else {"block_size": int(block_size)}

    with open_draft(out, settings, resumable=named) as draft, open_workers(workers, ray) as pool:
        if manifest := draft.sealed():
            return draft.deliver(manifest)
        _adopt_older_games(draft)
        weights = None
        if model is not None and isinstance(agent, str | os.PathLike):
            weights = weights_path(agent)
        elif model is not None:  # It may have changed since it was loaded.
            save_model(weights := draft.folder / MODEL_FILE, model)
        players = 1 if isinstance(player, FunctionAgent) else pool
        logs = play_and_keep(player, plans, draft.games, players, max_steps, block_size)
        kept = {sha256_file(weights): weights} if weights else {}
        logs = _as_stated(logs, next(iter(kept), ""))
        facts = {"player": "own"} if own else {}
        if isinstance(player, Expert) and isinstance(player.settings, GumbelSettings):
            facts["search"] = "gumbel"
        return draft.deliver(fill(draft, logs, ("default", "light", EPISODES), kept, pool, facts))


def _model_of(player: Agent) -> nn.Module | None:
    """The network that a dataset can keep beside its games."""
    if isinstance(player, Expert):
        return player.model
    policy = getattr(player, "policy", None)
    return policy if isinstance(policy, PolicyNetwork) and hasattr(player, "sha256") else None


def _as_stated(logs: list[GameLog], weights: str) -> list[GameLog]:
    """With the hash of the weights that are kept, and with all behaviour probabilities or none."""
    if not any(np.isnan(log.behaviour_logprobs).any() for log in logs):
        return [replace(log, agent=weights) for log in logs]
    say("The agent gave actions and not probabilities, so there is no `behaviour_logprob`.")
    return [
        replace(log, agent=weights, behaviour_logprobs=np.full(len(log), np.nan, np.float32))
        for log in logs
    ]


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
    block_size: int | None = None,
) -> list[GameLog]:
    """Play `plans`. Finished blocks go to the folder `kept`, where a second try finds them."""
    identity = getattr(agent, "sha256", ""), getattr(agent, "settings", None), max_steps
    blocks = {block[0].episode_id: block for block in in_blocks(plans, block_size)}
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
