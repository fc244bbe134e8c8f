"""What training leaves in a run's folder as it goes: a state to resume from, and a curve."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pong_mcts.errors import CheckpointError, summary
from pong_mcts.migrations import training_state
from pong_mcts.nets.checkpoint import ATTRIBUTES, read_tensors, write_tensors
from pong_mcts.nets.modules import load_state, state_of
from pong_mcts.runtime.files import staged_file, write_atomically, write_json
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.spec import RUN_FILE, STATE_FILE

_POINTS = 100
_END = b"\n]\n"  # Of a curve's file.


class Stage:
    """The training of one network, in a run's folder. Most runs have only one stage, and no name.

    Attributes:
        record: The contents of `run.json`.
        ranks: Only the first of them reads and writes `folder`.
    """

    def __init__(
        self, folder: Path, record: dict[str, Any], ranks: Ranks = ALONE, name: str | None = None
    ) -> None:
        self.folder, self.record, self.ranks = folder, record, ranks
        self.step = 0
        self._state_file = f"{name}.{STATE_FILE}" if name else STATE_FILE
        self._curve_file = f"{name or 'curve'}.json"
        self._start_time = time.monotonic() - record.get("seconds", 0)

    @property
    def id(self) -> str:
        """A random name of the run, which stays the same when it is resumed."""
        return str(self.record["id"])

    @property
    def seconds(self) -> float:
        """The time that the run has taken, including that before it was resumed."""
        return round(time.monotonic() - self._start_time, 1)

    @property
    def has_trained(self) -> bool:
        return "seconds" in self.record

    def stage(self, name: str) -> "Stage":
        """A part of this run with a state and a curve of its own."""
        return Stage(self.folder, self.record, self.ranks, name)

    @property
    def state_file(self) -> Path:
        return self.folder / self._state_file

    def save(
        self, folder: Path, network: nn.Module, optimiser: Optimizer, attributes: dict[str, Any]
    ) -> None:
        """Write what the run would resume from into `folder`. `attributes` are the method's."""
        state = {f"model.{name}": value for name, value in state_of(network).items()}
        stored = optimiser.state_dict()
        for index, slots in stored["state"].items():
            state |= {f"optimiser.{index}.{name}": value for name, value in slots.items()}
        state["optimiser_groups"] = stored["param_groups"]
        if attributes:
            state[ATTRIBUTES] = attributes
        header = {"kind": "training state", "step": self.step}
        write_tensors(folder / self._state_file, state, header)
        self._write_seconds()

    def restore(self, network: nn.Module, optimiser: Optimizer) -> dict[str, Any]:
        """Go back to the last checkpoint, if there is one, and return the method's attributes."""
        path = self.state_file
        stored = self.ranks.first_does(lambda: read_tensors(path) if path.exists() else None)
        if stored is None:
            return {}
        slots: dict[int, Any] = {}
        try:
            state, header = training_state(*stored, self.record["settings"], path.name)
            for key, value in part_of(state, "optimiser.").items():
                index, name = key.split(".", 1)
                slots.setdefault(int(index), {})[name] = value
            load_state(network, part_of(state, "model."))
            groups = state.get("optimiser_groups") or optimiser.state_dict()["param_groups"]
            optimiser.load_state_dict({"state": slots, "param_groups": groups})
            self.step = int(header["step"])
            return dict(state.get(ATTRIBUTES, {}))
        except (KeyError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"{path} is not the state of this run: {error}") from None

    @contextmanager
    def logging(self, title: str, total: int, unit: str) -> Iterator[None]:
        """Inside the block, `log` adds to a progress bar and to the curve of `total` steps."""
        done = self.step
        if not self.ranks.first:
            yield
            return
        with (
            closing(Curve(self.folder / self._curve_file, done, total, unit)) as self._curve,
            progress_bar(title, total, unit, initial=done) as self._bar,
        ):
            try:
                yield
            finally:
                if self.step > done:
                    self._write_seconds()

    def log(
        self, step: int, numbers: Mapping[str, float], measured: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Record that `step` steps are done, and return `numbers` averaged over the ranks.

        Args:
            numbers: Those of the latest update. The bar shows the first.
            measured: What was measured at this very step.
        """
        every = self.ranks.gather(numbers)
        numbers = {name: sum(each[name] for each in every) / len(every) for name in numbers}
        if self.ranks.first:
            self._curve.add(step, numbers, measured or {})
            self._bar.set_postfix(dict([*numbers.items()][:1]), refresh=False)
            self._bar.update(step - self.step)
        self.step = step
        return numbers

    def evaluations(self) -> list[dict[str, float]]:
        """The mean returns in the curve, which also holds those from before a resume."""
        points = self.ranks.first_does(lambda: self._curve.points)
        played = [point for point in points if "mean_return" in point]
        return [{"step": point["step"], "mean_return": point["mean_return"]} for point in played]

    def _write_seconds(self) -> None:
        if self.step:
            self.record["seconds"] = self.seconds
            write_json(self.folder / RUN_FILE, self.record)


def part_of(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries of a state whose names begin with `prefix`, without it."""
    return {k.removeprefix(prefix): value for k, value in state.items() if k.startswith(prefix)}


class Curve:
    """A learning curve of about a hundred averages, as JSON, a picture and TensorBoard's events.

    Args:
        done, total: The steps that a resumed run has already taken, and its steps in all.
        unit: What a step is.
    """

    def __init__(self, path: Path, done: int, total: int, unit: str) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow, and actors have no use for it.

        self._path, self._last, self._total, self._unit = path, done, total, unit
        self.points: list[dict[str, float]] = []
        if path.exists():
            try:
                self.points = [p for p in json.loads(path.read_bytes()) if p["step"] <= done]
            except (KeyError, TypeError, ValueError) as error:
                raise CheckpointError(
                    f"{path} is damaged ({summary(error)}). Put a copy back, or delete it to go on "
                    "without the curve and the evaluations so far."
                ) from None
        self._is_written = False
        self._pending: dict[str, list[float]] = defaultdict(list)
        events = path.with_name("tensorboard") / path.stem
        self._events = SummaryWriter(str(events), purge_step=done + 1)

    def add(self, step: int, numbers: Mapping[str, float], measured: Mapping[str, float]) -> None:
        """`numbers` are averaged. What was `measured` at this very step gets a point at once."""
        for name, value in {**numbers, **measured}.items():
            self._pending[name].append(value)
        if measured or step * _POINTS // self._total > self._last * _POINTS // self._total:
            means = {name: fmean(values) for name, values in self._pending.items()}
            for name, mean in means.items():
                self._events.add_scalar(name, mean, step)
            self.points.append({"step": step, **means})
            self._pending.clear()
            self._write()
        self._last = step

    def _write(self) -> None:
        """Append the last point, by one write over the list's end. The first replaces the file."""
        if self._is_written:
            point = b",\n" + json.dumps(self.points[-1]).encode() + _END
            with self._path.open("r+b", buffering=0) as file:
                end = file.seek(-len(_END), os.SEEK_END)
                if file.write(point) == len(point):
                    return
                # The disk is full. Close the list again; writing it whole raises the error.
                file.seek(end)
                file.write(_END)
                file.truncate()
        lines = ",\n".join(map(json.dumps, self.points))
        write_atomically(self._path, b"[\n" + lines.encode() + _END)
        self._is_written = True

    def close(self) -> None:
        self._events.close()
        if names := [*dict.fromkeys(name for p in self.points for name in p if name != "step")]:
            self._plot(names)

    def _plot(self, names: list[str]) -> None:
        from matplotlib.figure import Figure

        figure = Figure((6, 0.6 + 1.4 * len(names)), layout="constrained")
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for panel, name in zip(panels, names, strict=True):
            points = [(point["step"], point[name]) for point in self.points if name in point]
            panel.plot(*zip(*points, strict=True), marker=".")
            panel.set_ylabel(name, parse_math=False)
        panels[-1].set_xlabel(f"{self._unit}s")
        with staged_file(self._path.with_suffix(".png")) as file:
            figure.savefig(file, format="png")
