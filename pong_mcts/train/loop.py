"""The one loop that trains every method."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pong_mcts.errors import UsageError
from pong_mcts.runtime.seeding import seed_everything
from pong_mcts.runtime.threads import threads_for
from pong_mcts.train.method import Method, Training
from pong_mcts.train.monitor import Evaluator, Monitoring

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
