"""Run by release 0.3.0 or 0.4.0: it stores one small file of each kind in the working folder.

Its argument is a dataset whose logs stand in for the release's.
"""

import json
import shutil
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

from own_methods import OwnNetwork, Rows, WeightedCloning
from pong_mcts.dataset.bundled import bundled_players
from pong_mcts.train.self_taught import loop

import pong_mcts
from pong_mcts.dataset import tasks
from pong_mcts.dataset.write.build import write_dataset
from pong_mcts.game.log import read_logs
from pong_mcts.train import curve, logger, state
from pong_mcts.train.methods.muzero import OfflineMuZero

assert pong_mcts.__file__.startswith(str(Path.cwd()))
LOGS = read_logs(Path(sys.argv[1], "logs/games.parquet"))
tasks._bundled = lambda _: LOGS
small = tasks.TASKS["expert-small"]
tasks.TASKS["expert-small"] = tasks.Task(small.asks, {"default": 1}, small.columns)
curve.Curve._plot = lambda *_: None
logger._SAVE_EVERY = OfflineMuZero.ROUND = 1

configs = "default", "light", "mixed", "episodes", "medium", "replay"
write_dataset(Path("data"), LOGS, configs, bundled_players(), 1)

loader = pong_mcts.make_loader("data", batch_size=2, window=40, seed=3)
first, _ = islice(loader, 2)
saved = loader.state_dict()
loader.load_state_dict(saved)
rest = [[batch.episode_ids.tolist(), batch.labels.steps] for batch in loader]
Path("loader.json").write_text(json.dumps({"state": saved, "rest": rest}))
Path("record.json").write_text(pong_mcts.RecordData.from_batch(first)[0].to_json())


def save_and_copy(path, *args):
    """Keep the run as a kill after its first checkpoint would leave it."""
    state.save_state(path, *args)
    top = path.parts[0]
    with suppress(FileExistsError):
        shutil.copytree(top, f"{top}-stopped")


# Several of these settings have other names now.
RUNS = {
    "bc": {"method": "bc", "config": "medium"},
    "pc": {"method": "pc", "task": "expert-small", "line_weight": 0.2},
    "impala": {"method": "impala", "task": "noisy", "trace": 0.5},
    "cql": {"method": "cql", "task": "replay", "conservatism": 2},
    "iql": {"method": "iql", "config": "replay", "sharpness": 5},
    "dt": {"method": "dt", "task": "medium", "context": 2, "temperature": 1},
    "muzero": {"method": "muzero", "task": "replay", "simulations": 2},
    "weighted": {"method": WeightedCloning, "sharpness": 1},
    "own": {"method": OwnNetwork, "task": "replay", "width": 9},
}
SIZES = {"steps": 3, "batch": 8}
SELF_TAUGHT = {"teacher": "none", "steps": 18, "tables": 2, "segment": 3, "reanalysed": 1}
SELF_TAUGHT |= {"updates": 1, "batch": 4, "save_every": 1, "simulations": 2}
GAMES = {"source": "data", "episodes": 2, "max_steps": 5, "workers": 1}

logger.save_state = loop.save_state = save_and_copy
for name, settings in RUNS.items():
    pong_mcts.fit(source="data", out=name, **settings, **SIZES)
pong_mcts.fit("expert", out="self-taught-run", **SELF_TAUGHT)
pong_mcts.fit("impala", out="online", online=True, tables=2, steps=64, workers=1)
table = pong_mcts.run_benchmark("cql", "replay", 2, out="grid", conservatism=2, **GAMES, **SIZES)
Path("table.json").write_text(json.dumps(table.to_dict()))
if hasattr(pong_mcts, "tune"):
    pong_mcts.tune("bc", "replay", {"lr": [0.001, 0.002]}, out="tuning", **GAMES, **SIZES)

played = {}
for name in (*RUNS, "self-taught-run", "online"):
    agent = pong_mcts.load_agent(name, network=Rows(9) if name == "own" else None)
    (log,) = pong_mcts.evaluate(agent, 1, "sticky", max_steps=12).logs
    played[name] = log.actions.tolist(), log.behaviour_logprobs.tolist()
Path("played.json").write_text(json.dumps(played))
