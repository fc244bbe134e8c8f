"""Play each bundled policy for 100 sticky games, into results/ope/truth/.

    python scripts/results/ope_truth.py

They are the games of `pong-mcts eval NAME --protocol sticky --episodes 100`. Each block of games is
kept as it ends, so the same command goes on after an interruption, and several copies of it share
the work. scripts/write_figures.py then updates `POLICIES`.
"""

import argparse
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pong_mcts import load_agent
from pong_mcts.game.agent import Agent
from pong_mcts.game.log import Plan
from pong_mcts.game.play import BlockPlayer, blocks_for, draw_starts
from pong_mcts.runtime.files import sha256_file, write_atomically
from pong_mcts.spec import ASSETS

GAMES, PROTOCOL, SEED = 100, "sticky", 0
STARTS = draw_starts(GAMES, PROTOCOL, SEED, "evaluate")
BLOCKS = blocks_for(Agent(), [Plan(number, start) for number, start in enumerate(STARTS)], None)


def play_block(weights: Path, block: int, path: Path) -> None:
    """Add a block's games to the record in `path`, in which an unplayed game is `null`."""
    digest, start = sha256_file(weights), time.process_time()
    record: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if record.get("sha256") != digest:
        record = {"policy": weights.stem, "sha256": digest, "protocol": PROTOCOL, "seed": SEED}
        record |= {"returns": [None] * GAMES, "lengths": [None] * GAMES, "cpu_seconds": 0}
    if record["returns"][BLOCKS[block][0].episode_id] is not None:
        return
    for log in BlockPlayer(load_agent(weights))(BLOCKS[block]):
        record["returns"][log.plan.episode_id] = log.score
        record["lengths"][log.plan.episode_id] = len(log)
    record["cpu_seconds"] = round(record["cpu_seconds"] + time.process_time() - start, 1)
    write_atomically(path, (json.dumps(record) + "\n").encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", type=Path, default=ASSETS / "policies")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "results/ope/truth")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for block in range(len(BLOCKS)):
        for weights in sorted(args.policies.glob("*.safetensors")):
            path = args.out / f"{weights.stem}.json"
            with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                play_block(weights, block, path)


if __name__ == "__main__":
    main()
