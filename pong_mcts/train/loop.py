"""The one loop that trains every offline method."""

from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import Model
from pong_mcts.nets.custom import CustomPolicy, device_of, evaluating
from pong_mcts.nets.frames import skip_background, wants_plain
from pong_mcts.runtime.ranks import join_ranks
from pong_mcts.train.data import Data, TaskData, TrainingData
from pong_mcts.train.logger import RunLogger
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS
from pong_mcts.train.optimiser import Muon, descend, joined_loss
from pong_mcts.train.run import check_run_folder, open_run, pick_device


def train_offline(
    name: str,
    method: Method,
    source: Data,
    out: Path,
    *,
    own: nn.Module | None = None,
    config: str | None = None,
    task: str | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """`fit`, for an offline method. Under `torchrun` the ranks share each batch."""
    where = pick_device(device)
    ranks = join_ranks(where)
    check_run_folder(out, resume, ranks)
    if own is not None and not method.TAKES_NETWORK:
        raise UsageError(f"The method {name} has a network of its own kind. Leave out `network`.")
    label = method.label(name) + ("" if own is None else f" network={type(own).__qualname__}")
    data = (
        TrainingData(source, config, method.CONFIG)
        if task is None
        else TaskData(source, config, task)
    )
    data.require(method, name)
    method = (method.for_gumbel() if data.by_gumbel else method).adapted(data.columns)
    method.loader()  # Refuses sizes that do not fit, before anything is built.
    method, train, held_out = data.loaders(method, ranks)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(method.seed)
        network = method.network(own)
    if own is None:  # A user's network is left as it was handed over.
        skip_background(network)
        train.store.only_courts = method.ONLY_COURTS and name in METHODS and not wants_plain()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UsageError("The network has no weights to train: none requires a gradient.")
    if own is not None and not own.training:  # Otherwise its parts keep the modes they were given.
        own.train()
    player = method.player(network)
    if not isinstance(player, Model):
        player = CustomPolicy(player)
    if method.temperature is not None:
        player.temperature = method.temperature  # type: ignore[assignment]
    if task is not None and own is None:
        player.plays_sparsely = True  # type: ignore[assignment]
    settings = {"method": name, **method.record(), "data": train.state_dict()["data"]}
    settings["network"] = None if own is None else type(own).__qualname__
    of_task = {} if task is None else {"task": task, "task_hash": find_task(task).hash}
    settings |= of_task

    with open_run(
        out,
        settings,
        resume,
        where,
        ranks,
        defaults=method.defaults(),
        data_is_new=data.is_new,
        config=data.config,
        **({"label": label} if of_task else {}),
    ) as results:
        method.calibrate(network, ranks.gather(next(_batches(train, 0))))
        # Rough steps may cost cloning 0.2 points, so runs without a task keep the exact ones.
        optimiser = Muon(network.to(where), method.weight_decay, rough=task is not None)
        losses = ranks.joint(method.losses, network, unused=own is not None)
        with RunLogger(
            out, name, player, network, optimiser, method.steps, ranks, round_size=method.ROUND
        ) as log:
            batches = _batches(train, log.done // method.ROUND)
            for step in range(first := log.done, method.steps):
                # So that dropout, too, draws in a resumed run what it would in an unbroken one.
                torch.default_generator.manual_seed(hash((method.seed, step, ranks.rank)))
                if step == first or step % method.ROUND == 0:
                    batch = method.prepare(network, next(batches).to(where))
                loss, numbers = joined_loss(losses(batch, step), ranks)
                descend(optimiser, loss, method.rate(step))
                method.after_update(network)
                log.record(numbers)
        results |= {
            **of_task,
            "steps": method.steps,
            "accuracy": _accuracy(player, method, held_out) if held_out else None,
            "train_games": train.episode_ids,
            "held_out_games": held_out.episode_ids if held_out else [],
        }
    return results


def _batches(loader: Loader[Any], done: int) -> Iterator[Any]:
    """A run's batches from number `done` on, pass after pass."""
    loader.seek(done)
    return chain.from_iterable(repeat(loader))


def _accuracy(player: nn.Module, method: Method, loader: Loader[Batch]) -> float:
    """The share of steps at which the player's favourite action is the target's."""
    right = steps = 0
    with evaluating(player):
        for batch in loader:
            batch = batch.to(device_of(player))
            logits = method.logits(player, batch)
            mask = batch.labels.assistant_mask.bool()
            right += int(((logits.argmax(-1) == method.targets(batch).argmax(-1)) & mask).sum())
            steps += int(mask.sum())
    return right / steps
