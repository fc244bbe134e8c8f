"""`make_loader` and `make_transitions` against their peers, on one thread, pixels materialised.

    scripts/install bench
    scripts/test_peers d3rlpy    # makes the environment that d3rlpy's row needs
    python scripts/bench/loader.py DATA

DATA is a folder from `pong-mcts build`, with at least 40 games in `light`'s train split.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import datasets
import numpy as np
import torch
import typer
from tensordict import TensorDict
from timing import race
from torchrl.data import LazyMemmapStorage, SliceSampler, TensorDictReplayBuffer

from pong_mcts import load, make_loader

WINDOWS, WINDOW = 32, 32
FRAMES = WINDOWS * WINDOW
FEW_GAMES = 4
D3RLPY = Path(__file__).parents[2] / ".venvs/d3rlpy/bin/python"


def peers(rows: datasets.Dataset, scratch: str) -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    as_torch = rows.with_format("torch")

    def from_datasets() -> torch.Tensor:
        firsts = rng.integers(len(rows) - WINDOW, size=WINDOWS).tolist()
        return torch.stack([as_torch[i : i + WINDOW]["observation"] for i in firsts])

    buffer = TensorDictReplayBuffer(
        storage=LazyMemmapStorage(len(rows), scratch_dir=scratch),
        sampler=SliceSampler(slice_len=WINDOW, traj_key="episode_id", cache_values=True),
        batch_size=FRAMES,
    )
    kept = as_torch.select_columns(["observation", "action", "reward", "episode_id"])
    for columns in kept.iter(FRAMES):
        columns["observation"] = columns["observation"].permute(0, 2, 3, 1)
        buffer.extend(TensorDict(columns, batch_size=len(columns["action"])))

    pixels = from_datasets().contiguous().numpy()
    return {
        "`datasets`, torch format": from_datasets,
        "TorchRL `SliceSampler`": lambda: buffer.sample()["observation"].contiguous(),
        "memory copy": pixels.copy,
    }


def compare_with_peers(rows: datasets.Dataset) -> None:
    loader = make_loader(rows, batch_size=WINDOWS, window=WINDOW, drop_last=True)
    batches = chain.from_iterable(repeat(loader))
    with tempfile.TemporaryDirectory() as scratch:
        ours = {"`make_loader`": lambda: next(batches).observations.contiguous()}
        seconds = race(ours | peers(rows, scratch), rounds=30)
    print("| Way | Frames/s | Ours is |\n| --- | ---: | ---: |")
    for name, taken in seconds.items():
        print(f"| {name} | {FRAMES / taken:,.0f} | {taken / seconds['`make_loader`']:.2f}x |")
    size = sum(path.stat().st_size for path in loader.store.folders[0].iterdir())
    print(f"\nstore: {size / len(rows):,.0f} bytes a frame, all columns")


def compare_transitions(data: Path) -> None:
    ways = [("ours", 10 * FEW_GAMES), ("ours", FEW_GAMES), ("TorchRL", 10 * FEW_GAMES)]
    ways += [("d3rlpy", 10 * FEW_GAMES)] * D3RLPY.exists()
    memory: dict[str, int] = {}

    def draw(name: str, reader: subprocess.Popen[str]) -> None:
        assert reader.stdin and reader.stdout
        print(file=reader.stdin, flush=True)
        memory[name] = int(reader.stdout.readline())

    with ExitStack() as stack:
        runners = {}
        for way, games in ways:
            python = D3RLPY if way == "d3rlpy" else sys.executable
            command = [python, Path(__file__).with_name("transition_readers.py"), way, data, games]
            reader = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            name = f"{way}, {games} games"
            runners[name] = partial(draw, name, stack.enter_context(reader))
            runners[name]()
        seconds = race(runners, rounds=60)
    ours = next(iter(seconds))
    print(
        "| Way | Transitions/s | Ours is | MB | Ours takes |\n| --- | ---: | ---: | ---: | ---: |"
    )
    for name, taken in seconds.items():
        print(f"| {name} | {256 / taken:,.0f} | {taken / seconds[ours]:.2f}x ", end="")
        print(f"| {memory[name] / 1e6:,.0f} | {memory[ours] / memory[name]:.3f} |")


def main(data: Path) -> None:
    torch.set_num_threads(1)
    rows = load(data, "light")
    ends = np.flatnonzero(np.diff(rows["episode_id"][:])) + 1
    compare_with_peers(rows.select(range(ends[FEW_GAMES - 1])))
    compare_transitions(data)


if __name__ == "__main__":
    typer.run(main)
