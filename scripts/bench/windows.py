"""`windows` with `collate_sequences` in a stock `DataLoader`, in this checkout and in another.

    python scripts/bench/windows.py OTHER_CHECKOUT

Each is timed in CPU time on one thread, as the median of its passes after the first.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GAMES, WINDOW, BATCH, PASSES = 2, 32, 16, 3


def rows_per_second(folder: Path) -> float:
    from torch.utils.data import DataLoader

    import pong_mcts

    if not folder.exists():
        pong_mcts.build(folder, episodes=GAMES, configs=["light"], workers=1)
    rows, seconds = pong_mcts.load(folder, "light"), []
    sequences = pong_mcts.windows(rows, WINDOW)
    loader = DataLoader(sequences, BATCH, shuffle=True, collate_fn=pong_mcts.collate_sequences)
    for _ in range(1 + PASSES):
        began = time.process_time()
        assert sum(int(batch.lengths.sum()) for batch in loader) == len(rows)
        seconds.append(time.process_time() - began)
    return len(rows) / median(seconds[1:])


def measure(checkout: Path) -> float:
    """In a process of its own, with its own dataset and caches."""
    with tempfile.TemporaryDirectory() as scratch:
        env = {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
        env |= {"PONG_MCTS_CACHE": f"{scratch}/cache", "HF_HOME": f"{scratch}/hub"}
        command = [sys.executable, __file__, "--measure", f"{scratch}/data"]
        return float(subprocess.check_output(command, env=os.environ | env))


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(rows_per_second(Path(sys.argv[2])))
    else:
        other, ours = measure(Path(sys.argv[1])), measure(Path(__file__).parents[2])
        print(f"{ours:,.0f} rows/s here, and {other:,.0f} in {sys.argv[1]}: {ours / other:.1f}x")
