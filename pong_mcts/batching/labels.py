"""From the columns of consecutive steps to a `Batch`: their points, returns and labels."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pong_mcts.batching.batch import Batch, DataLabels
from pong_mcts.dataset.configs import REPLAY, bundled_games
from pong_mcts.dataset.games import IDS_APART
from pong_mcts.dataset.source import EXPERT_FILE, Source
from pong_mcts.dataset.tables import SAME_ID
from pong_mcts.errors import DataError, PongError, check_fraction
from pong_mcts.game.log import GameLog
from pong_mcts.game.points import is_unshaped
from pong_mcts.migrations import model_header
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.spec import EXPERT_WEIGHTS

DISCOUNT = 0.99
IGNORE_INDEX = -100  # What `cross_entropy` skips by default.
END_FLAGS = "terminated", "truncated"

EXPERT_DISCOUNT = 0.995
# The discount of the self-taught agent, by its number of updates. It played the release's `replay`
# and then, with the first of these discounts, `medium`.
_UPDATES, _DISCOUNTS = (2343.75, 9375), (0.98, 0.99)
_FIRST_SELF_TAUGHT_ID = 1000

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Returns:
    """How rewards are summed. The fields are `make_loader`'s arguments."""

    discount: float
    stop_at_points: bool
    root_discount: float | None

    def __post_init__(self) -> None:
        check_fraction("discount", self.discount)
        if self.root_discount is not None:
            check_fraction("root_discount", self.root_discount)

    def of(self, steps: Columns, player_discount: float = EXPERT_DISCOUNT) -> dict[str, np.ndarray]:
        """The `score` of some consecutive steps; with points and root values, their `advantage`."""
        rewards, points = steps["reward"], steps.get("point")
        stops = points if self.stop_at_points else None
        found = {"score": returns_to_go(rewards, self.discount, stops)}
        if points is None or (values := steps.get("root_value")) is None:
            return found
        if not (points[-1] or ("terminated" in steps and steps["terminated"][-1])):
            # The rally goes on after the last step, whose value stands in for the rest of it.
            rewards = np.append(rewards[:-1], values[-1])
        given = self.root_discount
        discount = _released_discounts(steps, player_discount) if given is None else given
        return found | {"advantage": returns_to_go(rewards, discount, points) - values}


def _released_discounts(steps: Columns, otherwise: float) -> np.ndarray | float:
    """Each step's discount, if these are the self-taught agent's root values in the release."""
    episode = int(steps["episode_id"][0]) % IDS_APART if "episode_id" in steps else 0
    log = _self_taught_games().get(episode) if episode >= _FIRST_SELF_TAUGHT_ID else None
    if log is None or log.search is None or "step" not in steps:
        return otherwise
    rows = slice(steps["step"][0], steps["step"][-1] + 1)
    logged, values = log.search.root_values[rows], steps["root_value"]
    # If `label` ran the same search again, floating-point error has changed a few values.
    if logged.shape != values.shape or (logged == values).mean() < 0.5:
        return otherwise
    updates = 0 if log.created_at_steps is None else log.created_at_steps[rows]
    return np.interp(updates, _UPDATES, _DISCOUNTS)


@cache
def _self_taught_games() -> dict[int, GameLog]:
    return {log.plan.episode_id: log for log in bundled_games(["medium", REPLAY])}


def player_discount(source: Source | None) -> float:
    """The discount of the world model whose weights `source` holds, or else the expert's."""
    player = source and source.manifest.get("expert_sha256")
    if source and player and player != remembered_sha256(EXPERT_WEIGHTS):  # Spares a download.
        with (
            suppress(PongError, SafetensorError, LookupError, TypeError, ValueError),
            safe_open(source.path(EXPERT_FILE), "np") as file,
        ):
            header = model_header(json.loads(file.metadata()["pong_mcts"]))
            return float(header["player"]["config"]["discount"])
    return EXPERT_DISCOUNT


def points_or_rewards(
    found: np.ndarray | None, rewards: np.ndarray, stop_at_points: bool = False
) -> np.ndarray | None:
    """The points that were `found` in the frames; failing that, the steps with an unshaped reward.

    Args:
        stop_at_points: The caller's sums depend on the answer. So it is warned if the rewards had
            to be trusted, and refused if there is no answer.
    """
    if found is not None:
        return found
    problem = "`stop_at_points` reads points from Pong's scoreboard, which these frames do not show"
    if is_unshaped(rewards):
        if stop_at_points:
            warnings.warn(f"{problem}. Every reward of 1 or -1 counts as a point.", stacklevel=1)
        return rewards != 0
    if stop_at_points:
        raise DataError(
            f"{problem}, and the rewards are not just -1, 0 and 1. Keep the original frames and "
            "transform the batches instead, or pass stop_at_points=False."
        )
    return None


def check_one_game(columns: Mapping[str, np.ndarray], what: str) -> None:
    """Refuse rows that are not consecutive steps of one game, as far as their columns can tell."""
    if "episode_id" in columns and len(games := np.unique(columns["episode_id"])) > 1:
        raise DataError(
            f"{what} mixes the games (episode ids) {games[:5].tolist()}. "
            "`pong_mcts.windows` cuts a dataset into sequences that stay inside a game."
        )
    if "step" in columns and len(gaps := np.flatnonzero(np.diff(columns["step"]) != 1)):
        before, after = columns["step"][gaps[0] : gaps[0] + 2]
        if after == 0:
            raise DataError(f"{what} starts again after step {before}. {SAME_ID}")
        raise DataError(f"{what} jumps from step {before} to {after}; steps must be consecutive.")
    for flag in END_FLAGS:
        if flag in columns and columns[flag][:-1].any():
            raise DataError(f"{what} mixes games: it goes on after a row that is {flag}.")


def assemble(
    observations: Tensor,
    columns: Columns,
    lengths: np.ndarray,
    labelled: np.ndarray,
    further: Columns | None = None,
) -> Batch:
    """Compute the labels and wrap everything as tensors.

    Args:
        columns: `[B, T, ...]`, zero on padding: any of `BATCHED`, with `score` for the
            discounted return-to-go, `return_to_go`, `point`, and `advantage` if it is known.
        lengths: `[B]`.
        labelled: `[B, T]` bool, false on padding and burn-in.
    """

    def whole(name: str) -> Tensor | None:
        return torch.from_numpy(columns[name]) if name in columns else None

    def masked(values: np.ndarray | None, dtype: type[np.generic], fill: int = 0) -> Tensor:
        return torch.from_numpy(
            np.where(labelled, 0 if values is None else values, fill).astype(dtype)
        )

    scores, advantages = columns.get("score"), columns.get("advantage")
    if advantages is None and scores is not None:
        advantages = scores - scores[labelled].mean()
    rewards, logprobs = columns.get("reward"), columns.get("behaviour_logprob")
    labels = DataLabels(
        scores=[] if scores is None else scores[labelled].tolist(),
        advantages=[] if advantages is None else advantages[labelled].tolist(),
        rewards=[] if rewards is None else (rewards * labelled).sum(axis=1).tolist(),
        steps=columns["step"][:, 0].tolist() if "step" in columns else [],
        target_ids=masked(columns["action"], np.int64, IGNORE_INDEX),
        assistant_mask=torch.from_numpy(labelled.astype(np.int64)),
        advantage_mask=masked(advantages, np.float32),
        create_step_mask=masked(columns.get("created_at_step"), np.int32),
        per_token_logprobs=None if logprobs is None else masked(logprobs, np.float32),
    )
    episode_ids = whole("episode_id")
    return Batch(
        observations=observations,
        lengths=torch.from_numpy(lengths),
        episode_ids=None if episode_ids is None else episode_ids[:, 0].clone(),
        rewards=whole("reward"),
        terminated=whole("terminated"),
        truncated=whole("truncated"),
        actions=torch.from_numpy(columns["action"]),
        labels=labels,
        hidden_states=whole("hidden_state"),
        visit_counts=whole("visit_counts"),
        root_values=whole("root_value"),
        search_paths=whole("search_path"),
        returns_to_go=whole("return_to_go"),
        timesteps=whole("step"),
        columns={name: torch.from_numpy(values) for name, values in (further or {}).items()},
        points=whole("point"),
    )
