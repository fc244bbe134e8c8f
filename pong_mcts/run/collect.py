"""`collect`: playing new games and writing them as a dataset."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from pong_mcts.agents.policy import AnyPolicy, RandomAgent
from pong_mcts.dataset.configs import EPISODES, bundled_players, split_of
from pong_mcts.dataset.game import ReplayedGame
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.source import Manifest
from pong_mcts.dataset.write.build import fill, open_draft
from pong_mcts.errors import check_count, check_fraction
from pong_mcts.game.agent import Agent
from pong_mcts.game.log import GameLog, Plan
from pong_mcts.game.play import blocks_for, draw_starts, play
from pong_mcts.nets.checkpoint import load_model, save_model
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import weights_path
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.search.mcts import GumbelSettings
from pong_mcts.spec import MAX_STEPS, MODEL_FILE

EPSILON = 0.01
_CONFIGS = "default", "light", EPISODES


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
    player = open_agent(agent, simulations=simulations, frame_stack=frame_stack)
    blocks_for(player, plans, block_size)  # Refuses a wrong size now.
    name = agent if isinstance(agent, str | os.PathLike) else None
    search = player.search_settings
    settings = {
        "command": "collect",
        "episodes": int(episodes),
        "protocol": protocol,
        "epsilon": float(epsilon),
        "agent": "own" if name is None else player.sha256 or "random",
        "simulations": None if search is None else int(search.simulations),
        "seed": int(seed),
        "max_steps": int(max_steps),
        "block_size": None if block_size is None else int(block_size),
    }
    with (
        open_draft(out, settings, resumable=name is not None) as draft,
        open_workers(workers, ray) as pool,
    ):
        if manifest := draft.sealed():
            return draft.deliver(manifest)
        weights = None
        if player.storable and name is not None:
            weights = weights_path(name)
        elif player.storable:
            weights = _saved_weights(player, draft.folder / MODEL_FILE)
        logs = play(
            player,
            plans,
            workers=pool,
            max_steps=max_steps,
            block_size=block_size,
            kept=draft.games,
        )
        games = _as_games(logs, weights)
        return draft.deliver(fill(draft, games, _CONFIGS, pool, **_facts_of(player)))


def _saved_weights(player: Agent, path: Path) -> Path:
    """A file of its network as it is now: the bundled one that it came from, or else `path`."""
    assert player.network is not None
    unchanged = None
    if bundled := bundled_players().get(player.sha256):
        save_model(path, load_model(bundled))  # Saving need not give the bundled file's bytes.
        unchanged = sha256_file(path)
    save_model(path, player.network)
    return bundled if bundled and sha256_file(path) == unchanged else path


def _as_games(logs: list[GameLog], weights: Path | None) -> Games:
    """With the hash of the weights that are kept, and with all behaviour probabilities or none."""
    if any(np.isnan(log.behaviour_logprobs).any() for log in logs):
        say("The agent gave actions and not probabilities, so there is no `behaviour_logprob`.")
        logs = [replace(g, behaviour_logprobs=np.full(len(g), np.nan, np.float32)) for g in logs]
    digest = sha256_file(weights) if weights else ""
    return Games(ReplayedGame.of(replace(log, agent=digest), weights_file=weights) for log in logs)


def _facts_of(player: Agent) -> dict[str, str]:
    """What the manifest says of a player, beyond what its logs show."""
    if isinstance(player.search_settings, GumbelSettings):
        return {"search": "gumbel"}
    return {} if player.storable or isinstance(player, RandomAgent) else {"player": "own"}
