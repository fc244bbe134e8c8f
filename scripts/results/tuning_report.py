"""The tables of docs/tuning.md, from `results/`."""

from statistics import fmean
from typing import Any

from pong_mcts.dataset.tasks import TASKS
from pong_mcts.ops.intervals import expected_best
from pong_mcts.run.scores import MAX_RETURN
from results.candidates import CANDIDATES
from results.pages import ROOT, table
from results.tuning import stored_tunings

PAGE = ROOT / "docs/tuning.md"


def _settings(settings: dict[str, Any]) -> str:
    return "`" + " ".join(f"{name}={value:g}" for name, value in settings.items()) + "`"


def candidates_table() -> str:
    rows = ([f"`{name}`", "; ".join(map(_settings, found))] for name, found in CANDIDATES.items())
    return table(["Method", "Candidates"], rows, texts=2)


def _by_budget(tuning: dict[str, Any]) -> list[float]:
    """The expected best of 1, 2 and 3 trainings, each played at its better temperature."""
    best: dict[str, float] = {}
    for trial in (trial for trial in tuning["trials"] if trial["returns"]):
        run = str({k: v for k, v in trial["settings"].items() if k != "temperature"})
        best[run] = max(best.get(run, -MAX_RETURN), fmean(trial["returns"]))
    return expected_best([*best.values()])


def chosen_table() -> str:
    rows = []
    for tuning in sorted(stored_tunings(), key=lambda tuning: [*TASKS].index(tuning["task"])):
        first_two = dict([*tuning["best"].items()][:2])
        by_budget = (f"{value:.1f}" for value in _by_budget(tuning))
        rows.append(
            [f"`{tuning['task']}`", f"`{tuning['method']}`", _settings(first_two), *by_budget]
        )
    return table(["Task", "Method", "Chosen", "Best of 1", "Best of 2", "Best of 3"], rows, texts=3)


def tables() -> list[str]:
    return [candidates_table(), chosen_table()]
