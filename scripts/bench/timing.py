"""What the benchmarks share."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def race(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each runner's median seconds. They take turns, so that a slow spell hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(1 + rounds):
        for name, run in runners.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}  # The first warms up.
