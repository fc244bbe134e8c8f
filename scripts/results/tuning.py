"""Tuning our methods on equal terms, and the package's table of the settings that won."""

import json
from pathlib import Path
from typing import Any

import pong_mcts
from pong_mcts.run.fit import TABLE
from pong_mcts.runtime.files import write_json
from results.candidates import FIXED, grids
from results.plan import RESULTS, RUNS

TRIALS = RESULTS / "tuning"


def trials_file(method: str, task: str) -> Path:
    return TRIALS / f"{method}.{task}.json"


def stored_tunings() -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(TRIALS.glob("*.json"))]


def tuned_table() -> dict[str, dict[str, Any]]:
    """What `pong_mcts/assets/tuned.json` must hold."""
    table: dict[str, dict[str, Any]] = {}
    for tuning in stored_tunings():
        table.setdefault(tuning["method"], {})[tuning["task"]] = tuning["fixed"] | tuning["best"]
    return table


def tune_once(method: str, task: str) -> None:
    """Run the declared trials unless they are stored, and bring the package's table up to date."""
    if not (path := trials_file(method, task)).exists():
        out = RUNS / f"tuning.{method}.{task}"
        found = pong_mcts.tune(method, task, grids(method), out=out, workers=1, **FIXED[method])
        result = found.to_dict()
        for trial in result["trials"]:
            del trial["runs"]  # They are paths on one machine.
        path.parent.mkdir(exist_ok=True)
        write_json(path, result)
    write_json(TABLE, tuned_table())
