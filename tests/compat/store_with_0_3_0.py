"""Run by release 0.3.0: it stores runs, scores and a benchmark in the working folder.

Its argument is the small dataset whose games stand in for the tasks'.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from own_methods import BENCHMARK, RUNS, SELF_TAUGHT, SIZES, Rows

import pong_mcts
from pong_mcts.dataset import tasks
from pong_mcts.game.log import read_logs
from pong_mcts.train import curve, logger, state
from pong_mcts.train.methods.muzero import OfflineMuZero
from pong_mcts.train.self_taught import loop

assert pong_mcts.__file__.startswith(str(Path.cwd()))
DATA = Path(sys.argv[1])
tasks._bundled = lambda _: read_logs(DATA / "logs/games.parquet")
small = tasks.TASKS["expert-small"]
tasks.TASKS["expert-small"] = tasks.Task(small.asks, {"default": 1}, small.columns)
curve.Curve._plot = lambda *_: None
logger._SAVE_EVERY = OfflineMuZero.ROUND = 1


def save_and_copy(path, *args):
    """Keep the run as a kill after its first checkpoint would leave it."""
    state.save_state(path, *args)
    top = path.parts[0]
    with suppress(FileExistsError):
        shutil.copytree(top, f"{top}-stopped")


logger.save_state = loop.save_state = save_and_copy
for name, settings in RUNS.items():
    pong_mcts.fit(source=DATA, out=name, **settings, **SIZES)
pong_mcts.fit("expert", out="self-taught-run", **SELF_TAUGHT)
table = pong_mcts.run_benchmark("cql", seeds=2, source=DATA, out="grid", **BENCHMARK, **SIZES)

played = {}
for name in (*RUNS, "self-taught-run"):
    agent = pong_mcts.load_agent(name, network=Rows(9) if name == "own" else None)
    (log,) = pong_mcts.evaluate(agent, 1, "sticky", max_steps=12).logs
    played[name] = log.actions.tolist(), log.behaviour_logprobs.tolist()
Path("played.json").write_text(json.dumps(played))
Path("table.json").write_text(json.dumps(table.to_dict()))
