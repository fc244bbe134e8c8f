"""`tune`: a grid search over a method's settings, on seeds and games that are never reported."""

import hashlib
import json
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from pong_mcts.benchmark import MAX_SEEDS, TUNING_MARK
from pong_mcts.benchmark.grid import Folder, checked_seeds, checked_settings, without_name_clashes
from pong_mcts.benchmark.jobs import Job, Outcome, Runner, is_function
from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.migrations import move_tuning_scores
from pong_mcts.ops.intervals import expected_best
from pong_mcts.run.code import Code, code_of
from pong_mcts.run.fit import Setup
from pong_mcts.run.run import Run
from pong_mcts.run.scores import Identity, Player, Trial, read_score, score_file
from pong_mcts.runtime.files import StrPath, write_json
from pong_mcts.spec import MAX_STEPS
from pong_mcts.train.loop import MONITORING_OPTIONS
from pong_mcts.train.method import Method, following_data

# The benchmark trains with seeds below `FIRST_SEED`, and plays the games of seed 0.
FIRST_SEED, GAMES_SEED, GAMES = MAX_SEEDS, 1000, 12
MAX_TRIALS = 1000

Grid: TypeAlias = Mapping[str, Iterable[Any]]


@dataclass(frozen=True)
class TuningTrial:
    """One combination of settings. Fields can also be read by name: `trial["returns"]`.

    Attributes:
        settings: Its value for each name in `over`.
        returns: The return of each game, one seed after another. Empty if a training failed.
        runs: The folder of each seed's run.
        error: Why a training failed, such as a loss that was not finite.
    """

    settings: dict[str, Any]
    returns: list[float]
    mean_return: float | None
    runs: list[str]
    error: str | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        best: The settings of the trial with the highest mean return, or of the first such trial.
        trials: In the order of the grid, in which the last name in `over` changes fastest.
        by_budget: The expected best mean return of 1, 2, ... trials that are chosen at random
            from those that finished.
        fixed: The settings that all trials share.
        seeds, games: The training seeds, and the games that each run played.
    """

    best: dict[str, Any]
    trials: list[TuningTrial]
    by_budget: list[float]
    method: str
    task: str
    fixed: dict[str, Any]
    seeds: list[int]
    games: Trial

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, ready for JSON."""
        return json.loads(json.dumps(asdict(self) | {"games": self.games._asdict()}, default=str))


@without_name_clashes
def tune(
    method: str | type[Method],
    task: str,
    over: Grid | Sequence[Grid],
    *,
    out: StrPath,
    seeds: int | Iterable[int] = 1,
    source: StrPath | None = None,
    protocol: str = "sticky",
    episodes: int = GAMES,
    max_steps: int = MAX_STEPS,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Tuning:
    """Train and score every combination of the values in `over`, and return the best.

    It trains with seeds from 100 and plays the games of seed 1000, which the benchmark never
    reports. `out` keeps every run and score, so a later call does only what is missing, whether it
    follows an interruption or tries more values. `out/tuning.json` has the latest call's result.
    It is refused if your code or the weights in `init` have changed. A trial that diverges gets an
    `error`, and the others go on.

    A function has no settings to vary. To tune one on the same terms, train it with seeds from 100,
    and score it with `evaluate(policy, 12, seed=1000)`.

    Args:
        method: One of ours by name, or a subclass of `Method`.
        over: The values to try for each setting, such as `{"lr": [0.001, 0.004]}`, or a list of
            such grids, for settings that change together. For one of our methods, the same
            trained policy plays at each `temperature`.
        seeds: A number of training seeds for each trial, or a list of seeds of 100 or more.
        source, protocol, episodes, max_steps, device, workers, ray, overwrite: As for
            `run_benchmark`.
        settings: Settings that all trials share, such as `steps`.
    """
    if is_function(method):
        raise UsageError(
            "A function has no settings to tune. Give a method's name or a subclass of `Method`."
        )
    out, games = Path(out).expanduser(), Trial(protocol, episodes, GAMES_SEED, max_steps).checked()
    settings, seeds = checked_settings(settings), checked_seeds(seeds, FIRST_SEED)
    callback, points = settings.pop("callback", None), _points(over, settings)
    code = code_of(method, settings=[settings | point | {"init": None} for point in points])
    with code.running():
        plan = _Plan(method, task, out / "runs", seeds, settings, points, {})  # It checks them.
        if (out / TUNING_MARK).exists():
            move_tuning_scores(out, plan.shares_runs, read_score, score_file)
        with Folder(out / TUNING_MARK, code, overwrite).claim(out / "runs") as earlier:
            if defaults := _earlier_defaults(earlier, next(iter(plan.jobs.values())), code):
                plan = _Plan(method, task, out / "runs", seeds, settings, points, defaults)
            jobs = [plan.continued(job, earlier) for job in plan.jobs.values()]
            earlier.adopt_code()
            runner = Runner(method, code, games, source, device, callback, expects_divergence=True)
            outcomes = dict(zip(plan.jobs, runner.run_all(jobs, workers, ray), strict=True))
            results = [
                _result(point, player, [outcomes[folder] for folder in folders])
                for point, player, folders in plan.trials.values()
            ]
            if not (finished := [trial for trial in results if trial.returns]):
                error = next(outcome.error for outcome in outcomes.values() if outcome.error)
                if isinstance(error, TrainingError):
                    raise TrainingError(f"Every trial failed. {error}")
                raise error  # What no setting avoids is more likely a bug than divergence.
            means = [fmean(trial.returns) for trial in finished]
            best, by_budget = dict(finished[means.index(max(means))].settings), expected_best(means)
            tuning = Tuning(best, results, by_budget, plan.name, task, settings, seeds, games)
            write_json(out / "tuning.json", tuning.to_dict())
    return tuning


class _Plan:
    """The runs that a grid needs.

    Args:
        parent: The folder of the runs.
        defaults: Those of earlier runs, which hold in place of today's.

    Attributes:
        jobs: By their folders.
        trials: Each one's point in the grid, its player, and the folder of each seed's run.
    """

    def __init__(
        self,
        method: str | type[Method],
        task: str,
        parent: Path,
        seeds: Sequence[int],
        fixed: dict[str, Any],
        points: Sequence[dict[str, Any]],
        defaults: Mapping[str, Any],
    ) -> None:
        # A user's method may use its temperature in training, so it is trained for each value.
        self.shares_runs = isinstance(method, str)
        self.jobs: dict[Path, Job] = {}
        self.trials: dict[str, tuple[dict[str, Any], Player, list[Path]]] = {}
        self._settings: dict[Path, Identity] = {}
        for point in points:
            given = fixed | point
            today = _defaults_of(Setup.of(method, given, task).method)
            kept = {k: defaults[k] for k, value in today.items() if defaults.get(k, value) != value}
            played = Setup.of(method, given, task, kept)
            player = Player(temperature=played.method.temperature if self.shares_runs else None)
            if self.shares_runs:
                given.pop("temperature", None)
            trained, self.name = Setup.of(method, given, task, kept), played.name
            folders = [parent / f"{_digest(trained)}-{seed}" for seed in seeds]
            for folder, seed in zip(folders, seeds, strict=True):
                job = Job.of(folder, trained, given, task, seed)
                others = self.jobs[folder].players if folder in self.jobs else ()
                players = (*dict.fromkeys([*others, player]),)
                facts = {"defaults": today | kept}
                self.jobs[folder] = replace(job, players=players, stored=kept, facts=facts)
                # The data may fill in a setting that is `None`, and change some defaults.
                record, unknown = trained.method.record(), following_data(type(trained.method))
                known = {k: v for k, v in record.items() if v is not None and k not in unknown}
                self._settings[folder] = Identity(known | dict(job.asked), Code(None))
            self.trials.setdefault(_digest(played), (point, player, folders))

    def continued(self, job: Job, earlier: Folder) -> Job:
        """`job`, in the folder of the run that an earlier call made of its trial and seed."""

        def is_same_trial(run: Run) -> bool:
            """A setting that a release adds changes the folder's name, but not the label."""
            odd = run.as_asked.differences(self._settings[job.folder], ["seed", "init"])
            has_label = job.label in (run.record["label"], run.name)
            return run.folder == job.folder or (has_label and not odd)

        seeds = [*filter(is_same_trial, earlier.runs)]
        own = (run.folder for run in seeds if run.identity.settings["seed"] == job.seed)
        return earlier.continued(replace(job, folder=next(own, job.folder)), seeds)


def _defaults_of(method: Method) -> dict[str, Any]:
    """The settings that were not given, and that have their default values."""
    defaults, given = method.defaults(), method.model_fields_set
    usual = {name for name, value in method if name not in given and value == defaults[name]}
    return {name: value for name, value in method.record().items() if name in usual}


def _earlier_defaults(earlier: Folder, job: Job, code: Code) -> dict[str, Any]:
    """Those that the folder's runs have taken. Runs of another method, task or code are refused."""
    work = Identity({name: job.asked[name] for name in ("method", "task", "task_hash")}, code)

    def differences(run: Run) -> str:
        return run.identity.differences(work, ignoring=["init"])

    earlier.matching(earlier.runs, differences)
    taken = (run.record.get("defaults", {}) for run in earlier.runs if not differences(run))
    return dict(ChainMap(*taken))


def _points(over: Any, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of the values, in each grid."""
    listed = over if isinstance(over, list | tuple) and over else [over]
    grids = [_checked(grid, fixed) for grid in listed]
    if (count := sum(prod(map(len, grid.values())) for grid in grids)) > MAX_TRIALS:
        raise UsageError(f"That is {count:,} trials, and the limit is {MAX_TRIALS:,}. Try fewer.")
    return [
        dict(zip(grid, values, strict=True)) for grid in grids for values in product(*grid.values())
    ]


def _checked(over: Any, fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not (isinstance(over, Mapping) and over):
        raise UsageError(f'`over` must be like {{"lr": [0.001, 0.004]}}, got {over!r:.80}.')
    checked_settings(dict.fromkeys(over, True))
    choices = {}
    for name, values in over.items():
        if name in MONITORING_OPTIONS:
            raise UsageError(f"`{name}` does not change what is learned, so it cannot be tuned.")
        if name in fixed:
            raise UsageError(f"`{name}` is both tuned and fixed. Give it in only one place.")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if not (is_list and (listed := list(values))):
            raise UsageError(f"`over` needs a list of values for `{name}`, got {values!r:.80}.")
        choices[name] = [v.item() if isinstance(v, np.generic) else v for v in listed]
    return choices


def _digest(setup: Setup) -> str:
    """A short name for a run's folder. It covers the defaults too, since a user's may change."""
    method, usual = setup.method, setup.method.defaults()
    text = json.dumps(method.record(), sort_keys=True, default=str) + setup.start
    # Giving the usual default differs from leaving it out, if the data may choose another.
    given = method.model_fields_set & following_data(type(method))
    text += " ".join(name for name, value in method if name in given and value == usual[name])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _result(settings: dict[str, Any], player: Player, seeds: list[Outcome]) -> TuningTrial:
    runs = [str(seed.job.folder) for seed in seeds]
    if error := next((seed.reason for seed in seeds if seed.error), None):
        return TuningTrial(settings, [], None, runs, error)
    scores = (seed.scores[seed.job.players.index(player)] for seed in seeds)
    returns = [value for score in scores for value in score.returns]
    return TuningTrial(settings, returns, fmean(returns), runs)
