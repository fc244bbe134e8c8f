"""The one loop that trains every method."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean

from torch import nn

from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.log import Plan
from pong_mcts.game.play import BlockPlayer, blocks_for, draw_starts
from pong_mcts.nets.modules import scratch_copy
from pong_mcts.runtime.torch_state import seeded, threads_for
from pong_mcts.spec import MAX_GAMES, MAX_STEPS
from pong_mcts.train.method import Method, Training
from pong_mcts.train.model import agent_of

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
        with scratch_copy(network) as copy:
            agent = agent_of(method, copy)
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
    validate: Callable[[int], dict[str, float]] | None = None,
) -> None:
    """Make an update on each of the method's batches, from where the run stands to its end.

    Args:
        title: The progress bar's.
        save: Writes the model into a folder, at each checkpoint.
        validate: Given the steps done, the validation losses of an evaluation.
    """
    run, ranks, backlog = training.run, training.ranks, training.backlog
    network, optimiser = training.network, training.optimiser
    # Hooks are looked up on the class, since a user's method may have a setting by the same name.
    kind = type(method)
    size = kind.steps_per_batch(method)
    total, save_every = -(-method.steps // size) * size, kind.save_interval(method) * size
    step = training.step = run.restore(network, optimiser)
    update, batches = kind.updater(method, training), iter(kind.batches(method, training))
    has_callback = any(ranks.gather(monitoring.callback is not None))

    def has_reached(every: int | None) -> bool:
        return every is not None and (step - size) // every < step // every

    with run.logging(title, step, total, method.UNIT), ExitStack() as stack:
        stack.enter_context(threads_for([network], method.batch))
        # A generator that plays stops its actors at the end, and not when it is collected.
        stack.callback(getattr(batches, "close", lambda: None))
        while True:
            # So that dropout, too, draws in a resumed run what it would in an unbroken one.
            with seeded(hash((method.seed, step, ranks.rank)), training.device):
                if (batch := next(batches, _END)) is _END or step >= total:
                    break
                backlog.add(step + size, update(batch, step))
            step += size
            is_evaluated = has_reached(monitoring.eval_every)
            folders = [run.folder] * (has_reached(save_every) or step >= total)
            if has_reached(monitoring.checkpoint_every):
                folders.insert(0, run.folder / "checkpoints" / str(step))
            # Weights are saved, played or shown only after every update so far was checked.
            if backlog.can_wait and not (is_evaluated or has_callback or folders):
                continue
            *earlier, (_, numbers) = backlog.read()
            for logged in earlier:
                run.log(*logged)
            measured = {}
            if ranks.first and is_evaluated:
                measured["mean_return"] = monitoring.mean_return(method, network)
                for name, loss in validate(step).items() if validate else ():
                    measured[f"validation_{name}"] = loss
            numbers = run.log(step, numbers, measured)
            for folder in folders if ranks.first else ():
                save(folder)  # First: a state that says "finished" must never stand without it.
                run.save(folder, network, optimiser, step)
            if ranks.first and monitoring.callback is not None:
                monitoring.callback(step, numbers | measured)

    if step < total:
        raise UsageError(
            f"`batches` ended after {step} of the {total} {method.UNIT}s. It must yield until "
            "`steps` is reached."
        )
    training.results["steps"] = total
