"""`true_action_values`: Monte Carlo estimates of a policy's Q-values at a dataset's rows."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.dataset.games import Integers, logged_games
from pong_mcts.errors import UsageError, check_count, check_fraction
from pong_mcts.game.replay import Trajectory
from pong_mcts.game.rollouts import RolloutJob, RolloutPlayer
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import MAX_WORKERS, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import MAX_SEED, MAX_STEPS, NUM_ACTIONS

MAX_ROLLOUTS = 1_000_000  # For each action, over all the rows of one call.
# A network's floating-point error can depend on its batch, so jobs do not depend on the workers.
_ROLLOUTS_PER_JOB = 8


@dataclass(frozen=True, eq=False)
class ActionValues:
    """Q-values from rollouts. The leading axes are those of `episode_id` and `step`.

    Attributes:
        values: `[..., 6]`, the mean return of each first action.
        errors: `[..., 6]`, the standard errors of those means; NaN for a single rollout.
        returns: `[..., 6, rollouts]`, each rollout's return. The six at one index share their
            random draws, so use paired differences for the error of an advantage.
    """

    values: np.ndarray
    errors: np.ndarray
    returns: np.ndarray


def true_action_values(
    source: StrPath | None,
    episode_id: Integers,
    step: Integers,
    policy: AnyPolicy,
    *,
    rollouts: int = 32,
    discount: float = 1.0,
    seed: int = 0,
    max_steps: int = 1_000,
    workers: int | None = None,
    ray: str | None = None,
) -> ActionValues:
    """Estimate `policy`'s Q-values at rows of a dataset, by rollouts in the emulator.

    A rollout returns `discount ** t` if the player wins the next point `t` steps after the row,
    and minus that if it loses the point. All six actions get the same random draws, for the
    sticky actions and for sampling from the policy.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release, which is not built.
        episode_id, step: One row, or arrays that broadcast together.
        policy: Anything that `load_agent` takes. One with a memory starts with an empty one.
        rollouts: The number of rollouts for each action at each row.
        max_steps: A rollout with no point after this many steps returns 0.
        workers: The number of processes, which does not change the result. By default the
            rollouts run in this process, as those of a function or a torch module always do.
        ray: A Ray cluster's address, or `local`, to run the workers there.
    """
    check_count("rollouts", rollouts, 1, MAX_ROLLOUTS)
    check_fraction("discount", discount)
    check_count("seed", seed, 0, MAX_SEED)
    check_count("max_steps", max_steps, 1, MAX_STEPS)
    if workers is not None:
        check_count("workers", workers, 1, MAX_WORKERS)
    rows, shape = logged_games(source).rows(episode_id, step)
    if len(rows) * rollouts > MAX_ROLLOUTS:
        raise UsageError(
            f"{len(rows):,} rows with {rollouts:,} rollouts each exceed the limit of "
            f"{MAX_ROLLOUTS:,} for one call. Ask for fewer at once."
        )
    agent = open_agent(policy)
    if agent.local:
        workers, ray = 1, None

    games = {row.game for row in rows}
    trajectories = {game: Trajectory.of(game.log) for game in games if game.log is not None}
    jobs = [
        RolloutJob(i, trajectories[game], at, range(rollouts)[first : first + _ROLLOUTS_PER_JOB])
        for i, (game, at) in enumerate(rows)
        for first in range(0, rollouts, _ROLLOUTS_PER_JOB)
    ]
    jobs.sort(key=lambda job: job.trajectory.episode_id)  # So a worker replays each game once.
    settings = agent, float(discount), int(seed), int(max_steps)
    returns = np.zeros((len(rows), NUM_ACTIONS, rollouts))
    with (
        open_workers(workers or (1 if ray is None else None), ray) as pool,
        progress_bar("Rolling out", returns.size, "rollout") as bar,
        closing(run_jobs(RolloutPlayer, settings, jobs, pool)) as results,
    ):
        for job, job_returns in results:
            returns[job.row][:, job.rollouts] = job_returns
            bar.update(job_returns.size)
    returns = returns.reshape(*shape, NUM_ACTIONS, rollouts)
    values = returns.mean(-1)
    deviations = returns.std(-1, ddof=1) if rollouts > 1 else np.full_like(values, np.nan)
    return ActionValues(values, deviations / np.sqrt(rollouts), returns)
