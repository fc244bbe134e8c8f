"""Playing the games that the world model learns from."""

import numpy as np
import torch

from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.expert.drills import Drills
from pong_mcts.train.expert.replay import UNROLL, Steps
from pong_mcts.train.expert.teacher import Teacher

GAMES, STRETCH = 16, 128
# A rate of random actions for each game, so that the dynamics also learn what bad moves do.
_EPSILONS = np.linspace(0, 1, GAMES) ** 3 * 0.3

Weights = dict[str, np.ndarray]


def weights_of(module: torch.nn.Module) -> Weights:
    """A state dict that can cross a pipe."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: torch.nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


class Actor:
    """Plays sticky games with drills, and labels them with the teacher's outputs (DAgger)."""

    def __init__(self, teacher: Weights, config: WorldModelConfig, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = Drills(GAMES, self._rng, pixels=True, delay=UNROLL)
        self._teacher, self._model = Teacher(), WorldModel(config)
        load_weights(self._teacher, teacher)
        self._stacks = self._look()[:, None].repeat(FRAME_STACK, axis=1)

    def _look(self) -> np.ndarray:
        return court(np.stack([game.observation() for game in self._games.games])).numpy().copy()

    @torch.inference_mode()
    def __call__(self, weights: Weights, teacher_share: float) -> Steps:
        """Play a stretch.

        Args:
            weights: The model's.
            teacher_share: The chance, at each step, that the teacher acts and not the model.
        """
        load_weights(self._model, weights)
        rows = []
        for _ in range(STRETCH):
            courts, positions = self._stacks[:, -1].copy(), self._games.positions.copy()
            logits, values = self._teacher(torch.from_numpy(positions))
            policies = logits.softmax(1).numpy()
            if self._rng.random() >= teacher_share:
                logits, _ = self._model.predict(self._model.represent(torch.tensor(self._stacks)))
            actions = self._explore(logits.numpy())
            rewards, ended = self._games.step(actions)
            rows.append((courts, actions, rewards, ended, policies, values.numpy(), positions))

            seen = self._look()[:, None]
            self._stacks = np.concatenate([self._stacks[:, 1:], seen], axis=1)
            self._stacks[ended] = seen[ended]
        return Steps(*map(np.stack, zip(*rows, strict=True)))

    def _explore(self, logits: np.ndarray) -> np.ndarray:
        sampled = (logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1)
        noise = self._rng.integers(NUM_ACTIONS, size=GAMES)
        return np.where(self._rng.random(GAMES) < _EPSILONS, noise, sampled)
