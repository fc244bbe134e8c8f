"""The one loop that trains every method."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from pong_mcts.agents.policy import as_agent
from pong_mcts.errors import TrainingError, UsageError, check_count
from pong_mcts.game.log import Plan
from pong_mcts.game.play import BlockPlayer, blocks_for, draw_starts
from pong_mcts.runtime.torch_state import seeded, threads_for
from pong_mcts.spec import MAX_GAMES, MAX_STEPS
from pong_mcts.train.attributes import (
    attributes_of,
    restore_attributes,
    saved_attributes,
    scratch,
    unmade_error,
)
from pong_mcts.train.data import TrainingData, reading_only
from pong_mcts.train.method import Method, Training, check_logged_names, hook_of, returned
from pong_mcts.train.model import non_finite, policy_of

_END = object()


@dataclass(frozen=True)
class Monitoring:
    """What `fit` measures, keeps and reports along the way. See `fit` for the fields."""

    eval_every: int | None = None
    eval_episodes: int = 10
    eval_max_steps: int = MAX_STEPS
    checkpoint_every: int | None = None
    callback: Callable[[int, dict[str, float]], object] | None = None

    def __post_init__(self) -> None:
        for name in ("eval_every", "checkpoint_every"):
            if (every := getattr(self, name)) is not None:
                check_count(name, every)
        check_count("eval_episodes", self.eval_episodes, 1, MAX_GAMES)
        check_count("eval_max_steps", self.eval_max_steps, 1, MAX_STEPS)
        if self.callback is not None and not callable(self.callback):
            raise UsageError("callback must be a function of the step and a dict of metrics.")

    def mean_return(self, method: Method, network: nn.Module) -> float:
        """On sticky games that are the same each time, and that the benchmark never plays."""
        starts = draw_starts(self.eval_episodes, "sticky", 0, "validate")
        plans = [Plan(i, start) for i, start in enumerate(starts)]
        with scratch(method, network) as copies:
            agent = as_agent(policy_of(*copies))
            blocks = blocks_for(agent, plans, 32 if agent.batched else 1)
            play = BlockPlayer(agent, self.eval_max_steps)
            return fmean(log.score for block in blocks for log in play(block))


MONITORING_OPTIONS = [field.name for field in fields(Monitoring)]
_UNWATCHED = Monitoring()


def train(
    method: Method,
    training: Training,
    title: str,
    save: Callable[[Path], None],
    monitoring: Monitoring = _UNWATCHED,
    data: TrainingData | None = None,
    check_loading: Callable[[], None] = lambda: None,
) -> None:
    """Make an update on each of the method's batches, from where the run stands to its end.

    Args:
        title: The progress bar's.
        save: Writes the model into a folder, at each checkpoint.
        data: What the method trains on, unless it plays.
        check_loading: Called after the first update, if that has made objects on the method.
    """
    run, ranks, backlog = training.run, training.ranks, training.backlog
    network, optimiser = training.network, training.optimiser
    check_count("What `steps_per_batch` returns", size := hook_of(method, "steps_per_batch")())
    check_count("What `save_interval` returns", interval := hook_of(method, "save_interval")())
    if not 0 <= returned(method, "rate", Real, 0) < math.inf:
        raise UsageError(f"`rate` must return a finite rate of 0 or more, got {method.rate(0)}.")
    total = -(-method.steps // size) * size
    _restore(method, training, size)
    step = training.step = run.step
    kinds = _kinds_of_attributes(method)
    masked = non_finite(method, network)  # A user may have a use for some, as in a mask.
    has_callback = any(ranks.gather(monitoring.callback is not None))

    @contextmanager
    def in_hooks() -> Iterator[None]:
        """The step's seed makes dropout, too, draw in a resumed run as in an unbroken one."""
        with seeded(hash((method.seed, step, ranks.rank)), training.device), reading_only(data):
            yield

    def has_reached(every: int | None) -> bool:
        return every is not None and (step - size) // every < step // every

    with run.logging(title, total, method.UNIT), ExitStack() as stack:
        stack.enter_context(threads_for([network], method.batch))
        with in_hooks():
            update = returned(method, "updater", Callable, training)
            batches = iter(returned(method, "batches", Iterable, training))
        # A generator that plays stops its actors at the end, and not when it is collected.
        stack.callback(getattr(batches, "close", lambda: None))
        while True:
            with in_hooks():
                if (batch := next(batches, _END)) is _END or step >= total:
                    break
                backlog.add(step + size, _checked_numbers(update(batch, step)))
            if not step and kinds != _kinds_of_attributes(method):
                check_loading()
            step += size
            is_evaluated = has_reached(monitoring.eval_every)
            folders = [run.folder] * (has_reached(interval * size) or step >= total)
            if has_reached(monitoring.checkpoint_every):
                folders.insert(0, run.folder / "checkpoints" / str(step))
            # Weights are saved, played or shown only after every update so far was checked.
            if backlog.can_wait and not (is_evaluated or has_callback or folders):
                continue
            *earlier, (_, numbers) = backlog.read()
            for logged in earlier:
                run.log(*logged)
            for name, kind in (
                non_finite(method, network) - masked if is_evaluated or folders else ()
            ):
                raise TrainingError(
                    f"Training stopped at step {step}: some of {name} is {kind}. "
                    "The last good checkpoint is kept."
                )
            measured = {}
            if ranks.first and is_evaluated:
                measured["mean_return"] = monitoring.mean_return(method, network)
                for name, loss in data.validation_losses(network, step).items() if data else ():
                    measured[f"validation_{name}"] = loss
            numbers = run.log(step, numbers, measured)
            for folder in folders if ranks.first else ():
                save(folder)  # First: a state that says "finished" must never stand without it.
                run.save(folder, network, optimiser, saved_attributes(method))
            if ranks.first and monitoring.callback is not None:
                monitoring.callback(step, numbers | measured)

    if step < total:
        raise UsageError(
            f"`batches` ended after {step} of the {total} {method.UNIT}s. It must yield until "
            "`steps` is reached."
        )
    training.results["steps"] = total


def _kinds_of_attributes(method: Method) -> dict[str, type]:
    return {name: type(value) for name, value in attributes_of(method).items()}


def _restore(method: Method, training: Training, size: int) -> None:
    """Go back to the run's last checkpoint, if it has one."""
    run, network, optimiser = training.run, training.network, training.optimiser
    saved = run.restore(network, optimiser)
    with scratch(method, nn.Module()) as (spare, _):
        is_unmade = bool(restore_attributes(spare, saved))
    if is_unmade:
        # A hook makes an object when it is first needed, so repeat the first and the last update.
        with seeded(method.seed, training.device), ExitStack() as stack:
            rehearsal = replace(training, results={})
            update = returned(method, "updater", Callable, rehearsal)
            batches = iter(returned(method, "batches", Iterable, rehearsal))
            stack.callback(getattr(batches, "close", lambda: None))
            for step, batch in zip(sorted({0, max(0, run.step - size)}), batches, strict=False):
                update(batch, step)
        saved = run.restore(network, optimiser)
    for name in restore_attributes(method, saved):
        raise unmade_error(name)


def _checked_numbers(numbers: Any) -> Mapping[str, Tensor | float]:
    is_dict = isinstance(numbers, Mapping)
    if not is_dict or not all(
        isinstance(x, Real) or getattr(x, "shape", None) == () for x in numbers.values()
    ):
        raise UsageError(
            f"The function from `updater` must return a dict of numbers, got {numbers!r:.80}."
        )
    check_logged_names(numbers)
    return dict(numbers)
