"""Playing the games that the world model learns from."""

import numpy as np
import torch

from pong_mcts.nets.checkpoint import Weights, load_weights
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.expert.buffer import UNROLL, Steps
from pong_mcts.train.expert.drills import Drills
from pong_mcts.train.expert.teacher import Teacher, ram_features

GAMES, FRAGMENT = 16, 128
# A rate of random actions for each game, so that the dynamics also learn what bad moves do.
_EPSILONS = np.linspace(0, 1, GAMES) ** 3 * 0.3
_TEACHER_PLAYS_UNTIL = 0.2  # The teacher's share of the actions falls to 0 by this progress.


class DaggerActor:
    """Plays sticky games with drills, and labels them with the teacher's outputs (DAgger)."""

    def __init__(self, teacher: Weights, config: WorldModelConfig, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = Drills(GAMES, self._rng, pixels=True, delay=UNROLL)
        self._teacher, self._model = Teacher(), WorldModel(config)
        load_weights(self._teacher, teacher)
        self._stacks = self._observe()[:, None].repeat(FRAME_STACK, axis=1)

    def _observe(self) -> np.ndarray:
        return court(np.stack([game.observation() for game in self._games.games])).numpy().copy()

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        """Play a fragment, and give `old` new targets.

        Args:
            weights: The model's current weights.
            progress: The share of the stage that is done.
        """
        load_weights(self._model, weights)
        return self._play(progress), old  # The teacher's targets do not go stale.

    def _play(self, progress: float) -> Steps:
        rows = []
        for _ in range(FRAGMENT):
            courts, features = self._stacks[:, -1].copy(), ram_features(self._games.positions)
            logits, values = self._teacher(features)
            actions = self._explore(self._logits(logits.numpy(), progress))
            rewards, ended = self._games.step(actions)
            targets = logits.softmax(1).numpy(), values.numpy(), features.numpy()
            rows.append((courts, actions, rewards, ended, *targets))

            seen = self._observe()[:, None]
            self._stacks = np.concatenate([self._stacks[:, 1:], seen], axis=1)
            self._stacks[ended] = seen[ended]
        return Steps(*map(np.stack, zip(*rows, strict=True)))

    def _logits(self, teacher_logits: np.ndarray, progress: float) -> np.ndarray:
        """`[B, A]`, to draw this step's actions from."""
        if self._rng.random() >= progress / _TEACHER_PLAYS_UNTIL:
            return teacher_logits
        return self._model.predict(self._model.represent(torch.tensor(self._stacks)))[0].numpy()

    def _explore(self, logits: np.ndarray) -> np.ndarray:
        sampled = (logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1)
        noise = self._rng.integers(NUM_ACTIONS, size=GAMES)
        return np.where(self._rng.random(GAMES) < _EPSILONS, noise, sampled)
