"""What training leaves behind as it goes: a progress bar, a learning curve and checkpoints."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from pong_mcts.runtime.files import staged_file, write_json
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.train.state import STATE_FILE, restore_state, save_state

CHECKPOINTS = "checkpoints"
_POINTS = 100


class Stage:
    """The training of one network, in a run's folder. Most runs have only one stage, and no name.

    Attributes:
        id: A random name of the run, which stays the same when it is resumed.
        ranks: All of them call each method. Only the first reads and writes `folder`.
        step: The steps taken so far.
    """

    def __init__(
        self,
        folder: Path,
        record: dict[str, Any],
        ranks: Ranks = ALONE,
        name: str | None = None,
    ) -> None:
        self.folder, self.record, self.ranks, self._name = folder, record, ranks, name
        self.step, self.points = 0, list[dict[str, float]]()
        self._state_file = f"{name}.{STATE_FILE}" if name else STATE_FILE
        self._outputs = ExitStack()

    @property
    def id(self) -> str:
        return str(self.record["id"])

    def begin(
        self,
        title: str,
        total: int,
        network: nn.Module,
        optimiser: Optimizer,
        save: Callable[[Path], None],
        save_every: int = 500,
        keep_every: int | None = None,
        unit: str = "update",
    ) -> int:
        """Restore the last checkpoint, if there is one, and return the steps that it had taken.

        Args:
            total, unit: The stage's length, and what it is counted in.
            save: Writes the model into the folder that it is given.
            save_every: Steps between checkpoints, each of which replaces the last.
            keep_every: Steps between checkpoints that are kept, each in a folder of its own.
        """
        self._total, self._save_every, self._keep_every = total, save_every, keep_every
        self._network, self._optimiser, self._save = network, optimiser, save
        state, settings = self.folder / self._state_file, self.record["settings"]
        self.step = restore_state(state, network, optimiser, self.ranks, settings)
        if self.ranks.first:
            curve = Curve(self.folder, self.step, total, f"{unit}s", self._name or "curve")
            self._curve, self.points = self._outputs.enter_context(curve), curve.points
            bar = progress_bar(title, total, unit, initial=self.step)
            self._bar = self._outputs.enter_context(bar)
        if self.step >= total:
            self.close()
        return self.step

    def log(
        self, step: int, numbers: Mapping[str, float], measured: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Record that `step` steps are done, and save if that is due.

        Args:
            numbers: Those of the latest update. The bar shows the first.
            measured: What was measured at this very step. It is not averaged.

        Returns:
            `numbers`, averaged over the ranks.
        """
        folders, taken, self.step = self._due(step), step - self.step, step
        every = self.ranks.gather(numbers)
        numbers = {name: sum(each[name] for each in every) / len(every) for name in numbers}
        if not self.ranks.first:
            return numbers
        self._curve.add(step, numbers, measured)
        self._bar.set_postfix(dict([*numbers.items()][:1]), refresh=False)
        self._bar.update(taken)
        for folder in folders:
            # The model goes first: a state that says "finished" must never stand without it.
            self._save(folder)
            save_state(folder / self._state_file, self._network, self._optimiser, step)
        if step >= self._total:
            self.close()
        return numbers

    def saves_at(self, step: int) -> bool:
        """Whether logging the steps up to `step` will save a checkpoint."""
        return bool(self._due(step))

    def close(self) -> None:
        """End the progress bar, and draw the curve."""
        self._outputs.close()

    def _due(self, step: int) -> list[Path]:
        def crosses(every: int | None) -> bool:
            return every is not None and step // every > self.step // every

        kept = [self.folder / CHECKPOINTS / str(step)] * crosses(self._keep_every)
        return kept + [self.folder] * (crosses(self._save_every) or step >= self._total)


class Curve:
    """A learning curve of about a hundred averages, as JSON, a picture and TensorBoard's events.

    Args:
        done, total: The steps that a resumed run has already taken, and its steps in all.
        unit: What a step is.
        name: Tells a run's stages apart.
    """

    def __init__(
        self, folder: Path, done: int, total: int, unit: str = "updates", name: str = "curve"
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow, and actors have no use for it.

        self._path, self._total, self._unit = folder / f"{name}.json", total, unit
        self.points: list[dict[str, float]] = []
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            self.points = [p for p in json.loads(self._path.read_bytes()) if p["step"] <= done]
        self._last = done
        self._pending: dict[str, list[float]] = defaultdict(list)
        self._events = SummaryWriter(str(folder / "tensorboard" / name), purge_step=done + 1)

    def add(
        self, step: int, numbers: Mapping[str, float], measured: Mapping[str, float] | None = None
    ) -> None:
        """`numbers` are averaged. What was `measured` at this very step gets a point at once."""
        for name, value in {**numbers, **(measured or {})}.items():
            self._pending[name].append(value)
        if measured or step * _POINTS // self._total > self._last * _POINTS // self._total:
            means = {name: fmean(values) for name, values in self._pending.items()}
            for name, mean in means.items():
                self._events.add_scalar(name, mean, step)
            self.points.append({"step": step, **means})
            self._pending.clear()
            write_json(self._path, self.points)
        self._last = step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()
        names = list(dict.fromkeys(name for p in self.points for name in p if name != "step"))
        if names:
            self._plot(names)

    def _plot(self, names: list[str]) -> None:
        from matplotlib.figure import Figure

        figure = Figure((6, 0.6 + 1.4 * len(names)), layout="constrained")
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for panel, name in zip(panels, names, strict=True):
            points = [(point["step"], point[name]) for point in self.points if name in point]
            panel.plot(*zip(*points, strict=True), marker=".")
            panel.set_ylabel(name)
        panels[-1].set_xlabel(self._unit)
        with staged_file(self._path.with_suffix(".png")) as file:
            figure.savefig(file, format="png")
