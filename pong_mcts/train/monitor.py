"""Measuring a network during training. Each measurement uses a copy, so no weight changes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import islice
from statistics import fmean
from typing import Any, TypeAlias

from torch import nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader
from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.log import Plan
from pong_mcts.game.play import Player, blocks_for, draw_starts
from pong_mcts.nets.modules import device_of, scratch_copy
from pong_mcts.runtime.seeding import seed_everything
from pong_mcts.spec import MAX_GAMES, MAX_STEPS
from pong_mcts.train.method import Method
from pong_mcts.train.model import agent_of, played_part

_VALIDATION_BATCHES = 20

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

    def mean_return(self, method: Method, network: nn.Module) -> float:
        """On sticky games that are the same each time, and that the benchmark never plays."""
        starts = draw_starts(self.eval_episodes, "sticky", 0, "validate")
        plans = [Plan(i, start) for i, start in enumerate(starts)]
        with scratch_copy(network) as copy:
            agent = agent_of(method, copy)
            blocks = blocks_for(agent, plans, 32 if agent.batched else 1)
            play = Player(agent, self.eval_max_steps)
            return fmean(log.score for block in blocks for log in play(block))


MONITORING_OPTIONS = [field.name for field in fields(Monitoring)]


def mean_losses(
    method: Method, network: nn.Module, loader: Loader[Any], step: int
) -> dict[str, float]:
    """Each of the method's loss terms, averaged over the loader's first batches."""
    sums: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    loader.seek(0)
    with scratch_copy(network) as copy:
        seed_everything(0, device := device_of(copy))
        for batch in islice(loader, max(1, _VALIDATION_BATCHES // method.ROUND)):
            batch = method.prepare(copy, method.to_device(batch, device))
            for name, term in method.losses(copy, batch, step).items():
                sums[name] += float(term.mean) * float(term.size)
                sizes[name] += float(term.size)
    return {name: total / sizes[name] for name, total in sums.items() if sizes[name]}


def accuracy(method: Method, network: nn.Module, loader: Loader[Batch]) -> float | None:
    """The share of steps at which the player's most likely action is the target's."""
    right = steps = 0
    with scratch_copy(network) as copy:
        if (player := played_part(method, copy)) is None:
            player = method.player(copy)
        for batch in loader:
            batch = batch.to(device_of(copy))
            if (logits := method.logits(player, batch)) is None:
                return None
            mask = batch.labels.assistant_mask.bool()
            right += int(((logits.argmax(-1) == method.targets(batch).argmax(-1)) & mask).sum())
            steps += int(mask.sum())
    return right / steps
