"""What a training loop leaves behind as it goes: progress, its curve and its checkpoints."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.train.curve import Curve
from pong_mcts.train.state import STATE_FILE, restore_state, save_state

CHECKPOINTS = "checkpoints"
_SAVE_EVERY = 500


class RunLogger:
    """A run's progress bar, curve and checkpoints. It restores the run in `folder`, if any.

    Args:
        model, header: The network that is saved to play, and its file's header.
        trained: All that the optimiser trains.
        total, unit: The run's length, and what it is counted in.
        ranks: Only the first reads and writes `folder`.
        round_size: Updates that share their targets. A checkpoint waits for the last of them.
        keep_every: Steps between checkpoints that are kept, each in a folder of its own.

    Attributes:
        done: The steps taken so far.
    """

    def __init__(
        self,
        folder: Path,
        title: str,
        model: nn.Module,
        trained: nn.Module,
        optimiser: Optimizer,
        total: int,
        ranks: Ranks = ALONE,
        unit: str = "update",
        round_size: int = 1,
        header: dict[str, Any] | None = None,
        keep_every: int | None = None,
    ) -> None:
        self._keep_every = keep_every
        self._folder, self._model, self._optimiser, self._total = folder, model, optimiser, total
        self._trained, self._every = trained, math.ceil(_SAVE_EVERY / round_size) * round_size
        self.done = restore_state(folder / STATE_FILE, self._trained, optimiser, ranks)
        self._ranks, self._unsaved, self._stack = ranks, 0, ExitStack()
        if ranks.first:
            self.curve = self._stack.enter_context(Curve(folder, self.done, total, f"{unit}s"))
            bar = progress_bar(title, total, unit, initial=self.done)
            self._bar = self._stack.enter_context(bar)

    def record(
        self,
        numbers: Mapping[str, float],
        steps: int = 1,
        measured: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """Log `steps` more steps. Returns `numbers` averaged over ranks; the bar shows one."""
        self.done += steps
        self._unsaved += 1
        folders = self.checkpoints_after(0)
        if self._folder in folders:
            self._unsaved = 0
        every = self._ranks.gather(numbers)
        numbers = {name: sum(each[name] for each in every) / len(every) for name in numbers}
        if not self._ranks.first:
            return numbers
        self.curve.add(self.done, numbers, measured)
        self._bar.set_postfix(dict([*numbers.items()][:1]), refresh=False)
        self._bar.update(steps)
        for folder in folders:
            self._save(folder)
        return numbers

    def checkpoints_after(self, updates: int) -> list[Path]:
        """The folders that `record` will save to, after this many more calls of one step."""
        done, folders = self.done + updates, []
        if self._keep_every and done % self._keep_every == 0:
            folders.append(self._folder / CHECKPOINTS / str(done))
        if self._unsaved + updates == self._every or done >= self._total:
            folders.append(self._folder)
        return folders

    def _save(self, folder: Path) -> None:
        # The model goes first: a state that says "finished" must never stand without it.
        save_model(folder / MODEL_FILE, self._model)
        save_state(folder / STATE_FILE, self._trained, self._optimiser, self.done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
