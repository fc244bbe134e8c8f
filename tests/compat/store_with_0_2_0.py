"""Run by release 0.2.0: it stores one small file of each kind in the working folder."""

import json
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pong_mcts
from pong_mcts.cli.main import app
from pong_mcts.train import journal

assert pong_mcts.__file__.startswith(str(Path.cwd()))
RUNS = json.loads(Path("runs.json").read_text())

pong_mcts.collect("data", 3, epsilon=0.2, simulations=3, max_steps=40, workers=1)
pong_mcts.export("data", "theirs.safetensors")
pong_mcts.import_file("theirs.safetensors", "imported")

loader = pong_mcts.make_loader("data", batch_size=2, window=4, seed=3)
first, _ = islice(loader, 2)
state = loader.state_dict()
loader.load_state_dict(state)
rest = [[batch.episode_ids.tolist(), batch.labels.steps] for batch in loader]
Path("loader.json").write_text(json.dumps({"state": state, "rest": rest}))
Path("record.json").write_text(pong_mcts.RecordData.from_batch(first)[0].to_json())

journal._SAVE_EVERY, record, played = 1, journal.Journal.record, {}


def record_and_copy(self, *args):
    """Keep the run as a kill after its first update would leave it."""
    record(self, *args)
    with suppress(FileExistsError):
        shutil.copytree(name, f"{name}-stopped")


journal.Journal.record = record_and_copy
for name, words in RUNS.items():
    app(["train", *words.split(), "--out", name], standalone_mode=False)
for name in (*RUNS, "data/expert.safetensors"):
    logs = pong_mcts.evaluate(pong_mcts.load_agent(name), 1, "sticky", max_steps=12).logs
    played[name] = logs[0].actions.tolist()
Path("played.json").write_text(json.dumps(played))
