"""The one loop that trains every offline method."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pong_mcts.agents.load import weights_path
from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.transitions import make_transitions
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import PongError, UsageError, summary
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.modules import can_pin, unwrapped
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import join_ranks
from pong_mcts.runtime.seeding import seed_everything
from pong_mcts.runtime.threads import threads_for
from pong_mcts.train.backlog import Backlog
from pong_mcts.train.data import Data, TrainingData
from pong_mcts.train.logger import RunLogger
from pong_mcts.train.method import Method, overrides
from pong_mcts.train.methods import builtin_name
from pong_mcts.train.migration import as_started, is_same_data
from pong_mcts.train.model import check_before_training, new_network, new_optimiser, saved_part
from pong_mcts.train.monitor import Monitoring, accuracy, mean_losses
from pong_mcts.train.optimiser import descend, weighted_sum
from pong_mcts.train.restore import warm_start
from pong_mcts.train.run import check_run_folder, open_run, pick_device, recorded_run


def train_offline(
    name: str,
    method: Method,
    source: Data,
    out: Path,
    *,
    label: str,
    own: nn.Module | None = None,
    config: str | None = None,
    task: str | None = None,
    init: StrPath | None = None,
    monitoring: Monitoring,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """`fit`, for an offline method. Under `torchrun` the ranks share each batch."""
    where = pick_device(device)
    ranks = join_ranks(where)
    check_run_folder(out, resume, ranks)
    if own is not None and not method.TAKES_NETWORK:
        raise UsageError(f"The method {name} has a network of its own kind. Leave out `network`.")
    start = None if init is None else Checkpoint.read(weights_path(init))
    facts = {"label": label} if task else {}
    given, is_ours = set(method.model_fields_set), builtin_name(type(method)) and own is None

    data = TrainingData(source, config, method.CONFIG, task)
    data.require(method, name)
    method = method.adapted(data.columns)
    method.loader()  # Refuses sizes that do not fit, before anything is built.
    crop = {"cropped": True} if vars(type(method)).get("CROPPED") and own is None else {}
    method, train, held_out = data.loaders(method, ranks, **crop, **_read_ahead(method, where))
    method = as_started(method, ranks.first_does(partial(recorded_run, out)), given)

    network = new_network(method, own)
    if own is not None and not own.training:  # Otherwise its parts keep the modes they were given.
        own.train()
    model, header = saved_part(method, network, own)
    if not is_ours:
        check_before_training(method, network)
    method.calibrate(network, ranks.gather(next(_batches(train, 0))))
    if start is not None and warm_start(method, network, start) == "policy":
        say(f"Only the policy is taken from {init}. Any other part starts from random weights.")
    optimiser = new_optimiser(method, network.to(where))
    _note_temperature(method, model)

    of_task = {} if task is None else {"task": task, "task_hash": find_task(task).hash}
    settings = {"method": name, **method.record(), "data": train.state_dict()["data"], **of_task}
    settings["network"] = None if own is None else type(unwrapped(own)).__qualname__
    if overrides(method, "optimiser"):
        settings["optimiser_class"] = type(optimiser).__qualname__
    settings.setdefault("init", None if start is None else sha256_file(start.path))
    same_data = partial(is_same_data, loader=train, manifest=data.manifest)
    validate = _validation(method, network, data, crop)

    with (
        open_run(
            out,
            settings,
            resume,
            where,
            ranks,
            kind=type(method),
            is_same_data=same_data,
            config=data.config,
            **facts,
        ) as results,
        threads_for([network], method.batch),
    ):
        losses = ranks.joint(method.losses, network, unused=not is_ours)
        with RunLogger(
            out,
            name,
            model,
            network,
            optimiser,
            method.steps,
            ranks,
            round_size=method.ROUND,
            header=header,
            keep_every=monitoring.checkpoint_every,
        ) as log:
            batches, backlog = _batches(train, log.done // method.ROUND), Backlog(where)
            has_callback = any(ranks.gather(monitoring.callback is not None))
            for step in range(first := log.done, method.steps):
                # So that dropout, too, draws in a resumed run what it would in an unbroken one.
                seed_everything(hash((method.seed, step, ranks.rank)), where)
                if step == first or step % method.ROUND == 0:
                    batch = method.prepare(network, method.to_device(next(batches), where))
                loss, terms = weighted_sum(losses(batch, step), ranks)
                descend(optimiser, loss, method.rate(step), method.max_grad_norm, backlog.check)
                method.after_update(network)

                # Weights are saved, played or shown only after every update so far was checked.
                backlog.add(terms)
                is_watched = has_callback or monitoring.is_due(step + 1)
                if not (backlog.is_full or is_watched or log.checkpoints_after(len(backlog))):
                    continue
                *earlier, numbers = backlog.read()
                for update in earlier:
                    log.record(update)
                measured = {}
                if ranks.first and monitoring.is_due(step + 1):
                    measured = {"mean_return": monitoring.mean_return(method, network)}
                    measured |= {f"validation_{k}": v for k, v in validate(step).items()}
                numbers = log.record(numbers, measured=measured)
                if ranks.first and monitoring.callback is not None:
                    monitoring.callback(step + 1, numbers | measured)

        has_logits = not overrides(method, "agent") or overrides(method, "logits")
        player = method.player(network) if overrides(method, "agent") else model
        results |= {
            **of_task,
            "steps": method.steps,
            "accuracy": accuracy(method, player, held_out) if held_out and has_logits else None,
            "train_games": train.episode_ids,
            "held_out_games": held_out.episode_ids if held_out else [],
            "evaluations": ranks.first_does(lambda: _evaluations(log)),
        }
        if task is not None:
            results["validation_games"] = find_task(task).validation_games
            results["validation_losses"] = ranks.first_does(partial(validate, method.steps - 1))
    return results


def _batches(loader: Loader[Any], done: int) -> Iterator[Any]:
    """A run's batches from number `done` on, epoch after epoch."""
    loader.seek(done)
    return chain.from_iterable(repeat(loader))


def _read_ahead(method: Method, device: torch.device) -> dict[str, Any]:
    """Loader options that keep an accelerator fed. The method's own choices come first."""
    loader = method.loader()
    if device.type == "cpu" or loader.func not in (make_loader, make_transitions):
        return {}
    options = {
        "num_workers": 1,
        "pin_memory": can_pin(device) and not overrides(method, "to_device"),
    }
    return {name: value for name, value in options.items() if name not in loader.keywords}


def _note_temperature(method: Method, model: nn.Module) -> None:
    """Sampling a Q-network's values as if they were logits would give a near-random player."""
    samples = isinstance(unwrapped(model), PolicyNetwork) and not overrides(method, "agent")
    losses_are_ours = str(type(method).losses.__module__).startswith("pong_mcts.")
    if samples and method.temperature is None and not losses_are_ours:
        say(
            f"{type(method).__name__} will play by sampling its outputs at temperature "
            f"{TEMPERATURE}. If they are action values, set `temperature` to 0."
        )


def _validation(
    method: Method, network: nn.Module, data: TrainingData, options: dict[str, Any]
) -> Callable[[int], dict[str, float]]:
    """A function of the step that gives the losses on a task's validation games, if it has any."""
    loader = cache(partial(data.validation_loader, method, **options))

    def validate(step: int) -> dict[str, float]:
        if data.task is None or not find_task(data.task).validation_games:
            return {}
        try:
            return mean_losses(method, network, loader(), step)
        # A loss that needs gradients, or data without those games, must not cost the run.
        except (LookupError, PongError, RuntimeError, TypeError) as error:
            say(f"The validation losses could not be computed ({summary(error)}).")
            return {}

    return validate


def _evaluations(log: RunLogger) -> list[dict[str, float]]:
    """From the curve, which also holds those from before a resume."""
    points = [point for point in log.curve.points if "mean_return" in point]
    return [{"step": point["step"], "mean_return": point["mean_return"]} for point in points]
