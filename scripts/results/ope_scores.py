"""Run our estimators on all the bundled policies, into results/ope/TASK.json.

    python scripts/results/ope_scores.py [TASK ...]

It skips what a file already has. The estimates are those of `pong_mcts.estimate`, but the work that
estimators share is done once. scripts/write_figures.py then updates the package and the docs.
"""

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

from pong_mcts import TASKS, load_rallies
from pong_mcts.ope.estimators import Problem, effective_sample_size
from pong_mcts.ope.rallies import as_candidates
from pong_mcts.runtime.files import write_json
from pong_mcts.spec import POLICY_FILES

FOLDER = Path(__file__).parents[2] / "results/ope"
REPORTED_TASKS = "replay", "medium", "noisy"
# The shared parts that each estimator needs, which count towards its time.
NEEDS = {
    "agreement": ["probabilities"],
    "importance-sampling": ["probabilities"],
    "fqe": ["probabilities", "positions", "action_values"],
    "doubly-robust": ["probabilities", "positions", "action_values"],
    "model": ["positions", "simulator"],
}


def run(task: str) -> None:
    path = FOLDER / f"{task}.json"
    record: dict[str, Any] = {"task_hash": TASKS[task].hash, "estimators": {}}
    if path.exists():
        record = json.loads(path.read_bytes())
    if not (missing := [name for name in NEEDS if name not in record["estimators"]]):
        return
    problem = Problem(load_rallies(task), as_candidates(POLICY_FILES))
    seconds: dict[str, float] = {}
    for name in missing:
        for part in NEEDS[name]:
            start = time.process_time()
            getattr(problem.rallies if part == "positions" else problem, part)
            seconds.setdefault(part, time.process_time() - start)
        start, found = time.process_time(), dict[str, Any](estimates=problem.estimates(name))
        total = time.process_time() - start + sum(seconds[part] for part in NEEDS[name])
        found["cpu_seconds"] = round(total, 1)
        found["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
        if name == "importance-sampling":
            found["rallies"] = len(problem.rallies.ends)
            found["effective_sample_sizes"] = {
                policy: round(effective_sample_size(problem.rallies, probabilities), 2)
                for policy, probabilities in problem.probabilities.items()
            }
        record["estimators"][name] = found
        write_json(path, record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=REPORTED_TASKS)
    for task in parser.parse_args().tasks:
        run(task)
