"""The games that the learner plays, by search, and the logs of them all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from pong_mcts.agents.expert import Planner
from pong_mcts.dataset.configs import REPLAY
from pong_mcts.game.log import GameLog, Plan
from pong_mcts.game.objects import object_positions
from pong_mcts.game.protocols import Start
from pong_mcts.game.recorder import Recorder
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import result_of
from pong_mcts.spec import COURT, FRAME_SHAPE, FRAME_STACK, MAX_NOOPS, MAX_SEED
from pong_mcts.train.muzero import Segments, improved_policy

EPSILON = 0.02
_STREAM = 4  # Apart from the streams that `collect` and `eval` draw their games from.


class Actor:
    """Plays `num_envs` sticky games side by side. Games are numbered in the order that they begin.

    Args:
        under_way: The unfinished games of a run that is being resumed, from `Actor.under_way`.
        begun: How many games that run had begun.

    Attributes:
        finished: The logs of the games that have ended, for the caller to take away.
    """

    def __init__(
        self, num_envs: int, seed: int, under_way: Sequence[GameLog] = (), begun: int = 0
    ) -> None:
        self._seed, self.begun = seed, begun
        self.finished: list[GameLog] = []
        self._games = [Recorder.resume(log) for log in under_way]
        self._created_at = {
            log.plan.episode_id: np.asarray(log.created_at_steps).tolist() for log in under_way
        }
        self._games += [self._begin() for _ in range(num_envs - len(under_way))]

    def _begin(self) -> Recorder:
        rng = np.random.default_rng([self._seed, _STREAM, self.begun])
        start = Start(int(rng.integers(MAX_SEED)), int(rng.integers(MAX_NOOPS)) + 1, "sticky")
        self._created_at[self.begun] = []
        self.begun += 1
        return Recorder(Plan(self.begun - 1, start, EPSILON, REPLAY))

    def _log(self, game: Recorder) -> GameLog:
        updates = np.array(self._created_at[game.plan.episode_id], np.int32)
        return replace(game.log(), created_at_steps=updates)

    def under_way(self) -> list[GameLog]:
        return [self._log(game) for game in self._games]

    @torch.inference_mode()
    def play(self, planner: Planner, search: GumbelSettings, steps: int, updates: int) -> Segments:
        """`steps` of each game, drawn from the search's policy. The weights have had `updates`."""
        rows = np.arange(len(self._games))
        self._replace_ended()
        frames = np.empty((len(rows), steps + FRAME_STACK, *FRAME_SHAPE), np.uint8)
        frames[:, :FRAME_STACK] = [game.frames for game in self._games]
        played = Segments(
            courts=frames[COURT].copy(),
            timesteps=np.zeros((len(rows), steps + 1), np.int64),
            positions=np.empty(0),
            actions=np.zeros((len(rows), steps), np.int64),
            behaviour_probs=np.zeros((len(rows), steps), np.float32),
            rewards=np.zeros((len(rows), steps), np.float32),
        )
        played.timesteps[:, 0] = [game.game.steps for game in self._games]
        for step in range(steps):
            stacks = played.stacks(rows, np.full_like(rows, step))
            tree, chosen = planner.grow(planner.represent(stacks), search)
            found, (policies, _) = result_of(tree, chosen), improved_policy(tree, search)
            for row, game in enumerate(self._games):
                outcome = game.advance(policies[row], found, row)
                played.actions[row, step], played.rewards[row, step] = outcome
                played.behaviour_probs[row, step] = game.behaviour_probs[-1]
                self._created_at[game.plan.episode_id].append(updates)
            if step < steps - 1:  # A game that has not begun has no log to be saved as.
                self._replace_ended()
            for row, game in enumerate(self._games):
                frames[row, step + FRAME_STACK] = game.frames[-1]
                played.courts[row, step + FRAME_STACK] = game.frames[-1][COURT]
                played.timesteps[row, step + 1] = game.game.steps
        return played._replace(
            positions=np.stack([object_positions(row[FRAME_STACK - 2 :]) for row in frames])
        )

    def _replace_ended(self) -> None:
        for row, game in enumerate(self._games):
            if game.game.over:
                self.finished.append(self._log(game))
                del self._created_at[game.plan.episode_id]
                self._games[row] = self._begin()
