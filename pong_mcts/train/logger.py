"""What a training loop leaves behind as it goes: progress, its curve and its checkpoints."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from pong_mcts.nets.checkpoint import MODEL_FILE, Model, save_model
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.train.curve import Curve
from pong_mcts.train.state import restore_state, save_state

STATE_FILE = "state.safetensors"
_SAVE_EVERY = 500


class RunLogger:
    """A run's progress bar, curve and checkpoints. It restores the run in `folder`, if any.

    Args:
        model: The network that plays.
        trained: All that the optimiser trains.
        total, unit: The run's length, and what it is counted in.
        ranks: Only the first reads and writes `folder`.
        round_size: Updates that share their targets. A checkpoint waits for the last of them.

    Attributes:
        done: The steps taken so far.
    """

    def __init__(
        self,
        folder: Path,
        title: str,
        model: Model,
        trained: nn.Module,
        optimiser: Optimizer,
        total: int,
        ranks: Ranks = ALONE,
        unit: str = "update",
        round_size: int = 1,
    ) -> None:
        self._folder, self._model, self._optimiser, self._total = folder, model, optimiser, total
        self._trained, self._every = trained, math.ceil(_SAVE_EVERY / round_size) * round_size
        self.done = restore_state(folder / STATE_FILE, self._trained, optimiser, ranks)
        self._ranks, self._unsaved, self._stack = ranks, 0, ExitStack()
        if ranks.first:
            self._curve = self._stack.enter_context(Curve(folder, self.done, total, f"{unit}s"))
            bar = progress_bar(title, total, unit, initial=self.done)
            self._bar = self._stack.enter_context(bar)

    def record(self, numbers: Mapping[str, float], steps: int = 1) -> None:
        """Note that `steps` more were taken. The first of `numbers` shows on the bar."""
        self.done += steps
        every = self._ranks.gather(numbers)
        numbers = {name: sum(each[name] for each in every) / len(every) for name in numbers}
        if not self._ranks.first:
            return
        self._curve.add(self.done, numbers)
        self._bar.set_postfix(dict([*numbers.items()][:1]), refresh=False)
        self._bar.update(steps)
        self._unsaved += 1
        if self._unsaved == self._every or self.done >= self._total:
            # The model goes first: a state that says "finished" must never stand without it.
            save_model(self._folder / MODEL_FILE, self._model)
            save_state(self._folder / STATE_FILE, self._trained, self._optimiser, self.done)
            self._unsaved = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
