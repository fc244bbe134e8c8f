"""Online IMPALA's game steps a second, beside what the emulator alone gives on the same cores.

python scripts/bench/online.py
"""

import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np

from pong_mcts import fit
from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import Start
from pong_mcts.runtime.processes import default_workers
from pong_mcts.spec import NUM_ACTIONS

STEPS = 50_000


def emulator_speed(steps: int) -> float:
    """Steps a second of random play, each with its observation."""
    game, began = Pong(Start(0, 1, "sticky")), time.perf_counter()
    for action in np.random.default_rng(0).integers(NUM_ACTIONS, size=steps).tolist():
        if game.over:
            game = Pong(Start(0, 1, "sticky"))
        game.step(action)
        game.observation()
    return steps / (time.perf_counter() - began)


def main() -> None:
    workers = default_workers()
    with ProcessPoolExecutor(workers) as pool:
        ceiling = sum(pool.map(emulator_speed, [STEPS // workers] * workers))
    with TemporaryDirectory() as folder:
        speed = fit("impala", out=folder, online=True, steps=STEPS)["steps_per_second"]
    print(f"emulator alone, {workers} processes: {ceiling:,.0f} steps/s")
    print(f"online IMPALA: {speed:,} steps/s, {speed / ceiling:.0%} of that")


if __name__ == "__main__":
    main()
