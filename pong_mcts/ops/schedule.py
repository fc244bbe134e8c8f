"""Values that change with the timestep, in RLlib's notation."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from numbers import Real
from typing import Any

from pong_mcts.errors import UsageError

Schedule = float | Sequence[Sequence[float]]


class Scheduler:
    """A number, or `[[timestep, value], ...]`: linear between points, the last value after them.

    Two points at one timestep make a jump. `None` stays `None`.
    """

    def __init__(self, value_or_schedule: Schedule | None) -> None:
        self.validate(value_or_schedule)
        given: Any = value_or_schedule
        points = given if isinstance(given, list | tuple) else [(0, given)]
        self._timesteps = [point[0] for point in points]
        self._values = [point[1] for point in points]

    def value(self, timestep: float) -> float:
        if not timestep >= 0:
            raise UsageError(f"A timestep must be 0 or more, got {timestep!r}.")
        after = bisect_right(self._timesteps, timestep)
        if after == len(self._timesteps):
            return self._values[-1]
        start, end = self._timesteps[after - 1 : after + 1]
        first, last = self._values[after - 1 : after + 1]
        return first + (last - first) * (timestep - start) / (end - start)

    @staticmethod
    def validate(value_or_schedule: object, name: str = "A schedule") -> None:
        if fault := _fault(value_or_schedule):
            raise UsageError(
                f"{name} must be a number or [[0, value], [timestep, value], ...], but "
                f"{repr(value_or_schedule)[:200]} {fault}."
            )


def _fault(schedule: object) -> str | None:
    if schedule is None or _is_number(schedule):
        return None
    if not isinstance(schedule, list | tuple):
        return "is neither a finite number nor a list"
    if len(schedule) < 2:
        return "has fewer than two points"
    for point in schedule:
        pair = point[:2] if isinstance(point, list | tuple) else ()  # RLlib ignores the rest.
        if len(pair) < 2 or not all(map(_is_number, pair)):
            return "has a point that is not two finite numbers"
    timesteps = [point[0] for point in schedule]
    if timesteps[0] != 0:
        return "does not start at timestep 0"
    return None if timesteps == sorted(timesteps) else "has its timesteps out of order"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
