"""The one loop that trains every method."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

from pong_mcts.errors import UsageError, check_count
from pong_mcts.runtime.torch_state import seed_everything, threads_for
from pong_mcts.spec import MAX_GAMES, MAX_STEPS
from pong_mcts.train.method import Method, Training

# Given the steps done, it measures the network that is being trained.
Evaluator: TypeAlias = Callable[[int], dict[str, float]]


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

    def is_due(self, before: int, step: int) -> bool:
        """Whether a multiple of `eval_every` was reached on the way from `before` to `step`."""
        return self.eval_every is not None and before // self.eval_every < step // self.eval_every


MONITORING_OPTIONS = [field.name for field in fields(Monitoring)]
_UNWATCHED = Monitoring()


def train(
    method: Method,
    training: Training,
    title: str,
    save: Callable[[Path], None],
    monitoring: Monitoring = _UNWATCHED,
    evaluators: Sequence[Evaluator] = (),
) -> None:
    """Make an update on each of the method's batches, from where the run stands to its end.

    Args:
        title: The progress bar's.
        save: Writes the model into a folder, at each checkpoint.
        evaluators: What is measured every `monitoring.eval_every` steps.
    """
    run, ranks, backlog = training.run, training.ranks, training.backlog
    # Hooks are looked up on the class, since a user's method may have a setting by the same name.
    kind = type(method)
    size = kind.steps_per_batch(method)
    total = -(-method.steps // size) * size
    step = training.step = run.begin(
        title,
        total,
        training.network,
        training.optimiser,
        save,
        save_every=kind.save_interval(method) * size,
        keep_every=monitoring.checkpoint_every,
        unit=method.UNIT,
    )
    update = kind.updater(method, training)
    has_callback = any(ranks.gather(monitoring.callback is not None))
    batches = _seeded(kind.batches(method, training), method.seed, size, training)

    with closing(batches), threads_for([training.network], method.batch):
        for batch in batches:
            if step >= total:
                break
            backlog.add(step + size, update(batch, step))
            is_due = monitoring.is_due(step, step + size)
            step += size
            # Weights are saved, played or shown only after every update so far was checked.
            if backlog.can_wait and not (is_due or has_callback or run.saves_at(step)):
                continue
            *earlier, (_, numbers) = backlog.read()
            for logged in earlier:
                run.log(*logged)
            measured: dict[str, float] = {}
            for evaluate in evaluators if ranks.first and is_due else ():
                measured |= evaluate(step)
            numbers = run.log(step, numbers, measured)
            if ranks.first and monitoring.callback is not None:
                monitoring.callback(step, numbers | measured)

    if step < total:
        raise UsageError(
            f"`batches` ended after {step} of the {total} {method.UNIT}s. It must yield until "
            "`steps` is reached."
        )
    training.results["steps"] = total


def _seeded(
    batches: Iterable[Any], seed: int, size: int, training: Training
) -> Generator[Any, None, None]:
    """Seed the generators before each batch is made.

    Then dropout, too, draws in a resumed run what it would in an unbroken one.
    """
    step, iterator = training.step, iter(batches)
    try:
        while True:
            seed_everything(hash((seed, step, training.ranks.rank)), training.device)
            yield next(iterator)
            step += size
    except StopIteration:
        return
    finally:  # A generator that plays stops its actors now, and not when it is collected.
        getattr(iterator, "close", lambda: None)()
