"""The time of an update on a GPU, with and without its CUDA graph, beside one core of the CPU.

    python scripts/bench/gpu_update.py bc iql dt

Each method trains with its default settings on `expert-small`, so loading and logging count.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
import typer

import pong_mcts
from pong_mcts.train.device import Backlog
from pong_mcts.train.methods import find_method

WARM_UP = 50


def milliseconds(method: str, device: str, updates: int) -> float:
    """A callback would make every update wait for the GPU, so this watches the backlog."""
    add, times = Backlog.add, []

    def timed(backlog: Backlog, step: int, numbers: dict[str, float]) -> None:
        if step in (WARM_UP, WARM_UP + updates):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        add(backlog, step, numbers)

    with tempfile.TemporaryDirectory() as out, patch.object(Backlog, "add", timed):
        steps = WARM_UP + updates
        pong_mcts.fit(method, task="expert-small", out=Path(out), steps=steps, device=device)
    return 1000 * (times[1] - times[0]) / updates


def main(methods: list[str]) -> None:
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name())
    for method in methods:
        core, graph = milliseconds(method, "cpu", 50), milliseconds(method, "cuda", 2000)
        with patch.object(find_method(method), "CUDA_GRAPH", False):
            plain = milliseconds(method, "cuda", 200)
        print(
            f"{method}: {core:.1f} ms on one core, {plain:.1f} ms on the GPU, and {graph:.2f} ms "
            f"with the graph, which is {core / graph:.1f} times the core's rate."
        )


if __name__ == "__main__":
    typer.run(main)
