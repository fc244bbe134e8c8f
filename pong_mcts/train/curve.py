"""A run's learning curve: as JSON, as a picture, and as TensorBoard's events."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Self

from pong_mcts.runtime.files import staged_file, write_json

_POINTS = 100


class Curve:
    """Averages what each step reports into about a hundred points.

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
