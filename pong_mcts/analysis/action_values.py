"""`true_action_values`: Monte Carlo estimates of a policy's Q-values at a dataset's rows."""

from contextlib import closing
from dataclasses import dataclass
from typing import cast

import numpy as np

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.dataset.games import Integers, logged_games
from pong_mcts.errors import UsageError, check_count, check_fraction
from pong_mcts.game.agent import as_array
from pong_mcts.game.log import GameLog
from pong_mcts.game.play import Branch, RolloutPlayer
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import MAX_WORKERS, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import MAX_SEED, MAX_STEPS, NUM_ACTIONS

MAX_ROLLOUTS = 1_000_000  # For each action, over all the rows of one call.
# A network's floating-point error can depend on its batch, so jobs do not depend on the workers.
_ROLLOUTS_PER_JOB = 48


@dataclass(frozen=True, eq=False)
class ActionValues:
    """Q-values from rollouts. The leading axes are those of `episode_id` and `step`.

    An action that was not rolled out has NaN in all three.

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
    actions: Integers | None = None,
    rollouts: int = 32,
    discount: float = 1.0,
    seed: int = 0,
    max_steps: int = 1_000,
    workers: int | None = None,
    ray: str | None = None,
) -> ActionValues:
    """Estimate `policy`'s Q-values at rows of a dataset, by rollouts in the emulator.

    A rollout returns `discount ** t` if the player wins the next point `t` steps after the row,
    and minus that if it loses the point. All actions get the same random draws, for the
    sticky actions and for sampling from the policy.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release, which is not built.
        episode_id, step: One row, or arrays that broadcast together.
        policy: Anything that `load_agent` takes. One that has a memory, `reset` or `observe` is
            first shown the game up to the row, with the recorded actions and rewards.
        actions: Roll out only these first actions: one list for all rows, or an array `[..., K]`
            with `K` actions for each row. By default, all six.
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
    rows, shape = logged_games(source).rows(episode_id, step, MAX_ROLLOUTS // rollouts)
    asked = _action_mask(actions, shape)
    agent = open_agent(policy)
    if agent.local:
        workers, ray = 1, None

    # In the order of the games, so that a worker replays each game once.
    order = np.argsort([row.game.id for row in rows], kind="stable")
    firsts = [np.flatnonzero(mask).tolist() for mask in asked]
    branches = [
        Branch(cast(GameLog, rows[i].game.log), rows[i].step, firsts[i], number)
        for i in order
        for number in range(rollouts)
    ]
    size = _ROLLOUTS_PER_JOB // max(map(len, firsts), default=1)
    jobs = [(first, branches[first : first + size]) for first in range(0, len(branches), size)]
    settings = agent, float(discount), int(seed), int(max_steps)
    returns = np.full((len(rows), NUM_ACTIONS, rollouts), np.nan)
    with (
        open_workers(workers or (1 if ray is None else None), ray) as pool,
        progress_bar("Rolling out", int(asked.sum()) * rollouts, "rollout") as bar,
        closing(run_jobs(RolloutPlayer, settings, jobs, pool)) as results,
    ):
        for first, found in results:
            for place, branch_returns in enumerate(found, first):
                row = order[place // rollouts]
                returns[row, asked[row], place % rollouts] = branch_returns
                bar.update(len(branch_returns))
    returns = returns.reshape(*shape, NUM_ACTIONS, rollouts)
    values = returns.mean(-1)
    deviations = returns.std(-1, ddof=1) if rollouts > 1 else np.full_like(values, np.nan)
    return ActionValues(values, deviations / np.sqrt(rollouts), returns)


def _action_mask(actions: Integers | None, shape: tuple[int, ...]) -> np.ndarray:
    """bool `[rows, A]`: the actions to roll out at each of the rows, which have this `shape`."""
    every = np.arange(NUM_ACTIONS)
    given = every if actions is None else np.atleast_1d(as_array(actions))
    if given.dtype.kind not in "iu" or not given.shape[-1] or not np.isin(given, every).all():
        raise UsageError(
            f"actions must be one or more of 0 to {NUM_ACTIONS - 1}, got {actions!r:.80}."
        )
    try:
        mask = np.broadcast_to((given[..., None] == every).any(-2), (*shape, NUM_ACTIONS))
    except ValueError:
        raise UsageError(
            f"actions has the shape {given.shape}, but the rows have {shape}. Give one list for "
            "all rows, or an array with the rows' axes and then an axis of actions."
        ) from None
    return mask.reshape(-1, NUM_ACTIONS)
