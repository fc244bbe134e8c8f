"""`train expert --teacher none`: play a round by search, search old play again, learn from both."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from pong_mcts.agents.expert import Planner
from pong_mcts.errors import UsageError
from pong_mcts.game.log import read_logs, write_logs
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ranks import ALONE, join_ranks
from pong_mcts.runtime.threads import at_most_threads
from pong_mcts.train.curve import Curve
from pong_mcts.train.migration import as_started
from pong_mcts.train.muzero import MuZeroLearner, reanalyse, sample_steps
from pong_mcts.train.optimiser import Muon, descend, joined_loss
from pong_mcts.train.run import open_run, pick_device, recorded_run
from pong_mcts.train.self_taught.actor import Actor
from pong_mcts.train.self_taught.buffer import ReplayBuffer
from pong_mcts.train.self_taught.settings import SelfTaughtSettings
from pong_mcts.train.state import STATE_FILE, restore_state, save_state

GAMES_FILE, POINTS = "games.parquet", "points"
_WORK = "work"  # What only a resumed run needs.
_MODEL = WorldModelConfig(width=128, search="gumbel")


def train_self_taught(
    out: Path, settings: SelfTaughtSettings, *, device: str = "cpu", resume: bool = False
) -> dict[str, Any]:
    """Train into `out`. Only the updates run on `device`: games and searches stay on the CPU."""
    where = pick_device(device)
    if join_ranks(where).size > 1:
        raise UsageError("The expert trains in one process. Start it without `torchrun`.")
    settings = as_started(settings, recorded_run(out), settings.model_fields_set)
    recorded = {"method": "self-taught", **settings.record()}
    with open_run(out, recorded, resume, where, kind=type(settings)) as results, at_most_threads(1):
        torch.manual_seed(settings.seed)
        model = WorldModel(replace(_MODEL, sparse_encoder=settings.sparse_encoder))
        learner = MuZeroLearner(model, settings).to(where)
        learner.ema.cpu()
        optimiser = Muon(learner, settings.weight_decay, settings.newton_schulz_steps)
        done = restore_state(out / STATE_FILE, learner, optimiser)
        steps = settings.rounds * settings.round_steps
        with Curve(out, done * settings.round_steps, steps, "steps") as curve:
            if done < settings.rounds:
                _learn(out, settings, learner, optimiser, done, curve)
        shutil.rmtree(out / _WORK, ignore_errors=True)
        results |= {"steps": steps, "games": len(read_logs(out / GAMES_FILE))}
    return results


def _learn(
    out: Path,
    s: SelfTaughtSettings,
    learner: MuZeroLearner,
    optimiser: Muon,
    done: int,
    curve: Curve,
) -> None:
    """A resumed run goes on with the same games and the same buffer, so it ends as any other."""
    work, player = out / _WORK, learner.ema
    buffer = ReplayBuffer(work / "buffer", -(-s.buffer // s.round_steps), done)
    # One file holds the finished games, and then those under way.
    games = read_logs(work / f"games-{done}.parquet") if done else []
    actor = Actor(s.num_envs, s.seed, games[-s.num_envs :], len(games))
    actor.finished = games[: -s.num_envs]
    steps = s.rounds * s.round_steps
    with progress_bar("Self-taught", steps, "step", initial=done * s.round_steps) as bar:
        while done < s.rounds:
            rng, search = np.random.default_rng([s.seed, done]), s.search(done)
            player.config = replace(player.config, discount=s.discount(done))
            planner = Planner(player)
            played = actor.play(planner, search, s.segment, done * s.updates)
            buffer.add(done, played)
            segments = buffer.sample(s.reanalysed, rng)
            targets, updates = reanalyse(planner, segments, search), []
            for _ in range(s.updates):
                terms = learner.losses(segments, targets, *sample_steps(targets, s.batch, rng))
                loss, numbers = joined_loss(terms, ALONE)
                descend(optimiser, loss, s.rate(done), s.max_grad_norm)
                learner.update_ema()
                updates.append(numbers)
            done += 1

            numbers = {"won": (played.rewards > 0).sum(), "lost": (played.rewards < 0).sum()}
            if latest := actor.finished[-s.num_envs :]:
                numbers = {"return": fmean(log.score for log in latest)} | numbers
            numbers |= {name: fmean(update[name] for update in updates) for name in updates[0]}
            curve.add(done * s.round_steps, numbers)
            bar.set_postfix(dict([*numbers.items()][:1]), refresh=False)
            bar.update(s.round_steps)
            if done % s.save_every == 0 or done == s.rounds:
                _save(out, s, learner, optimiser, actor, done)
                buffer.forget(done)


def _save(
    out: Path,
    s: SelfTaughtSettings,
    learner: MuZeroLearner,
    optimiser: Muon,
    actor: Actor,
    done: int,
) -> None:
    """The state goes last: it must never stand without what it needs."""
    # A saved agent plays with the dense encoder, as the bundled ones do.
    for path in (out / POINTS / f"{done * s.round_steps}.safetensors", out / MODEL_FILE):
        save_model(path, learner.ema, sparse_encoder=False)
    games, kept = [*actor.finished, *actor.under_way()], out / _WORK / f"games-{done}.parquet"
    if done == s.rounds:  # Those under way count as cut off.
        write_logs(out / GAMES_FILE, sorted(games, key=lambda log: log.plan.episode_id))
    else:
        write_logs(kept, games, level=1)
    save_state(out / STATE_FILE, learner, optimiser, done)
    for path in set(kept.parent.glob("games-*.parquet")) - {kept}:
        path.unlink()
