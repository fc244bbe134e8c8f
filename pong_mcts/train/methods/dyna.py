"""Dyna (Sutton, 1990): learn a model from the data, and then a policy inside the model.

It reads nothing but its data. Its perception is written by hand for Pong, and so are the inputs of
its model and of its policy, which include where the ball's straight course leads. The model's
motion and the policy's actions are learned.

A policy exploits a model wherever the data is silent. Two things prevent that. As in MOReL (Kidambi
et al., arXiv 2005.05951), an imagined rally is lost when it leaves the data. And the policy also
clones the actions of a player that won, the more so the fewer points it lost.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.dynamics import PARTS, LoggedRallies, ModelConfig, Simulation, State, sides
from pong_mcts.errors import DataError
from pong_mcts.game.objects import BALL_X, BALL_Y, OPPONENT, PLAYER, PLAYER_LENGTH, measure_objects
from pong_mcts.nets.mlp import TYPICAL_MOVE, draw, joined, mlp, waves
from pong_mcts.nets.optimiser import has_fast_bfloat16
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.method import Method, Temperature, Training
from pong_mcts.train.ppo import Samples, ppo_losses
from pong_mcts.train.settings import BatchSteps, Decay, Discount, Rate, Updates

WIDTH = 128
HORIZON = 8  # The steps that each imagined rally advances by in a round.
MAX_AGE = 300  # An imagined rally is cut off after this many steps.
GAE_LAMBDA, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.85, 2.0, 0.005
# A policy finds the errors of one network at the few hits, and lucky swerves of the ball. So this
# model has three narrow networks for the ball, looks harder at hits, and draws only likely moves.
MODEL = ModelConfig(width=64, haste=2, members=3, min_ratio=0.25, hit_weight=15, ball_decay=0.2)
CLONED_SHARE = 0.25  # Logged steps in an update, for each imagined one.

_CPU = torch.device("cpu")
_PADDLE_X, _PADDLE_LENGTH = 84, 7.3  # The player's column, and its length at rest, in pixels.
_CELL, _REACH = 2.0, 6  # A cell's side in pixels, and the cells on each side of the paddle.
_ROWS = 2 * _REACH + 2  # The two outer ones hold whatever is further away.


def policy_features(positions: np.ndarray) -> Tensor:
    """`[B, D]`: where things are and how they move, from the histories `[B, 4, 5]`."""
    positions = np.asfortranarray(positions)
    moves = np.diff(positions, axis=1)
    x, y, player, opponent, length = positions[:, -1].T
    across, down, move = moves[:, -1, [BALL_X, BALL_Y, PLAYER]].T
    gaps = np.array([y - player, y - opponent]).T / 10
    # When and where a ball that comes towards the player would pass it, if it flew straight on.
    steps = ((_PADDLE_X - x) / np.where(across > 0, across, np.nan)).clip(0, 15)
    miss = y + steps * down - player
    # Each is scaled to about unit size. The waves resolve the place of a hit more finely.
    fine = (y - player) / 16, (x - 72) / 14, (y - 52) / 36, down / 6, move / 11, (length - 9) / 5
    features = joined(
        (positions[:, -1, :PLAYER_LENGTH] - 48) / 24,
        (moves / TYPICAL_MOVE).clip(-4, 4),
        np.sign(move) * (length - _PADDLE_LENGTH) / 2,
        gaps,
        2 * gaps.clip(-1, 1),
        (miss / 15).clip(-3, 3),
        np.isnan(positions[..., BALL_X]),
        waves(np.array([*fine, steps / 4 - 1, miss / 12]).T.clip(-1, 1)),
    )
    return torch.from_numpy(np.ascontiguousarray(features))


def seen_features(stacks: Tensor) -> Tensor:
    """`policy_features` of uint8 `[..., 4, 96, 96, 3]`, on the same device."""
    measured = measure_objects(stacks.reshape(-1, *FRAME_SHAPE).cpu().numpy())
    return policy_features(measured.reshape(-1, FRAME_STACK, 5)).to(stacks.device)


class ObjectPolicy(PolicyNetwork):
    """An MLP with logits and a value, on the objects that it measures in a stack of frames."""

    def __init__(self) -> None:
        super().__init__()
        inputs = policy_features(np.zeros((1, FRAME_STACK, 5), np.float32)).shape[1]
        self.trunk = mlp(inputs, WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, NUM_ACTIONS + 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, A]` and values `[B]`, from `policy_features`."""
        hidden = self.trunk(features)
        with torch.autocast("cpu", enabled=False):  # Advantages are small differences of values.
            outputs = self.head(hidden.float())
        return outputs[:, :NUM_ACTIONS], outputs[:, NUM_ACTIONS]

    def scores(self, stacks: Tensor) -> Tensor:
        return self.outputs(seen_features(stacks))[0]


class Support:
    """Where the data has shown the ball, relative to the player's paddle, when it is near.

    A strong player almost never misses, so a model of its games returns every ball, wherever the
    paddle is. All networks that are fitted to those games agree on that, so only counting shows it.
    """

    def __init__(self, positions: np.ndarray) -> None:
        self._seen = np.zeros(2 * _ROWS * math.ceil(FRAME_SHAPE[1] / _CELL + 1), bool)
        self._seen[self._cells(positions)] = True

    def lacks(self, positions: np.ndarray) -> np.ndarray:
        """bool `[B]`, for the histories `[B, 4, 5]`."""
        return sides(positions[:, -1, BALL_X])[1] & ~self._seen[self._cells(positions)]

    @staticmethod
    def _cells(positions: np.ndarray) -> np.ndarray:
        """A number for each column of the ball, height above the paddle and direction."""
        x, y, player = np.fmax(positions[:, -1, :OPPONENT].T, 0)  # What is unseen counts as 0.
        row = ((y - player) / _CELL + _ROWS / 2).clip(0, _ROWS - 1).astype(int)
        is_coming = x > np.fmax(positions[:, -2, BALL_X], 0)
        return ((x / _CELL).astype(int) * _ROWS + row) * 2 + is_coming


class Imagination:
    """Endless rallies in the learned model, each of which begins at a random logged step."""

    def __init__(self, simulation: Simulation, count: int, pessimism: bool) -> None:
        positions, _, _, following = simulation.logged
        self._simulation, self._count = simulation, count
        self._support = Support(positions) if pessimism else None
        # The model cannot move what it does not see, so all must be in view when it takes over.
        in_view = ~np.isnan(np.hstack([positions[:, -1], positions[:, -2, :1], following[:, :1]]))
        taking_over = np.maximum(simulation.served, np.arange(len(positions)))
        (self._starts,) = np.nonzero(in_view.all(1)[taking_over] & in_view[:, PLAYER])
        if not len(self._starts):
            raise DataError(
                "No step of these games shows the ball in flight and both paddles, so `dyna` has "
                "nowhere to start from. Use whole games, with Pong's own frames."
            )
        self._state = simulation.start(self._starts[:1].repeat(count))  # Until `restart`.

    def restart(self) -> None:
        """Begin all rallies anew."""
        self._state = self._new_rallies(self._count)

    @torch.no_grad()
    def play(self, policy: ObjectPolicy, discount: float) -> Samples:
        """Advance every rally by `HORIZON` steps. Each point is an episode of its own."""
        seen, steps = [], []
        for _ in range(HORIZON):
            features = policy_features(self._state.positions)
            logits, values = policy.outputs(features)
            actions = draw(logits.softmax(1).numpy(), torch.rand(self._count).numpy())
            points, cut_off = self._step(actions)
            seen.append((features, logits, values))
            # A rally that is cut off is worth what it was a step ago.
            rewards = np.where(cut_off, values.numpy(), points)
            steps.append((actions, rewards, np.float32(discount) * ((points == 0) & ~cut_off)))
        features = policy_features(self._state.positions)
        seen.append((features, *policy.outputs(features)))
        features, logits, values = map(torch.cat, zip(*seen, strict=True))
        actions, rewards, discounts = map(np.stack, zip(*steps, strict=True))
        taken = torch.from_numpy(actions)
        return Samples.of(features, logits, values, taken, rewards, discounts, GAE_LAMBDA)

    def _step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, and which rallies were cut off. Those that end are replaced."""
        noise = torch.rand(len(PARTS), self._count).numpy().T
        state, points = self._simulation.step(self._state, actions, noise)
        if self._support is not None:
            in_play = state.rows + state.ages > self._simulation.served[state.rows]
            points[self._support.lacks(state.positions) & in_play & (points == 0)] = -1
        cut_off = (state.ages > MAX_AGE) & (points == 0)
        (ended,) = np.nonzero((points != 0) | cut_off)
        for part, new in zip(state, self._new_rallies(len(ended)), strict=True):
            part[ended] = new
        self._state = state
        return points, cut_off

    def _new_rallies(self, count: int) -> State:
        chosen = torch.randint(len(self._starts), (count,)).numpy()
        return self._simulation.start(self._starts[chosen])


class DynaBatch(NamedTuple):
    """Logged steps to clone, and imagined ones for PPO. A validation batch has only the first."""

    features: Tensor
    actions: Tensor
    cloning_weight: float = 1.0
    imagined: Samples | None = None


class Dyna(Method):
    """PPO inside a learned model of the ball and the paddles, with cloning of the data.

    A shaped reward counts only by its sign. The measuring and the model run on the CPU, whatever
    the device.
    """

    COLUMNS = ("reward",)
    TAKES_NETWORK = False
    ROUND = 8

    steps: Updates = 3_200
    batch: BatchSteps = 1_024
    learning_rate: Rate = 5e-3
    weight_decay: Decay = 0.01
    discount: Discount = 0.99
    cloning: float = Field(
        0.03,
        ge=0,
        description="The weight of the cloning loss. It is multiplied by the points that the "
        "data's player led by, for each point that it lost.",
    )
    pessimism: bool = Field(
        True, description="Count an imagined rally as lost when it leaves the data."
    )
    bfloat16: bool = Field(
        True, description="Train the policy in bfloat16, on a CPU that has instructions for it."
    )
    # Greedy play can settle into a rally that repeats for ever, with the paddle at rest.
    temperature: Temperature = 0.5

    def loader(self) -> partial[Loader[Any]]:
        """It serves validation. Training measures the objects in all of its frames, once."""
        return partial(make_loader, batch_size=math.gcd(self.batch, 256), window=1)

    def network(self, own: nn.Module | None) -> ObjectPolicy:
        return ObjectPolicy()

    def prepare(self, network: ObjectPolicy, batch: Batch) -> DynaBatch:
        return DynaBatch(seen_features(batch.observations), batch.actions.flatten())

    def batches(self, training: Training) -> Iterator[DynaBatch]:
        assert training.loader is not None
        if training.step >= self.steps:
            return
        rallies = LoggedRallies.from_store(training.loader.store)
        with seeded(self.seed):  # So every rank, and a resumed run, learns the same model.
            simulation = Simulation(rallies, MODEL)
        size = training.ranks.share("steps in a batch", self.batch)
        cloned = math.ceil(CLONED_SHARE * size)
        imagination = Imagination(simulation, -(-self.ROUND * size // HORIZON), self.pessimism)
        logged = policy_features(simulation.logged.positions), torch.from_numpy(rallies.actions)
        won, lost = (int((rallies.rewards == point).sum()) for point in (1, -1))
        weight = self.cloning * max(won - lost, 0) / (lost + 1)

        for step in range(training.step, self.steps):
            if step == training.step or step % self.ROUND == 0:
                # A checkpoint does not hold the rallies, so an unbroken run drops them there too.
                if step == training.step or step % self.save_interval() == 0:
                    imagination.restart()
                with self._precision():
                    played = imagination.play(deepcopy(training.network).cpu(), self.discount)
                played = played.select(torch.randperm(len(played.actions)))
                played = Samples(*(part.to(training.device) for part in played))
                rows = torch.randint(len(rallies), (self.ROUND, cloned))
                features, actions = (part[rows].to(training.device) for part in logged)
            turn = step % self.ROUND
            imagined = played.select(slice(turn * size, (turn + 1) * size))
            yield DynaBatch(features[turn], actions[turn], weight, imagined)

    def losses(self, network: ObjectPolicy, batch: DynaBatch, step: int) -> dict[str, Term]:
        imagined, cloned, terms = batch.imagined, len(batch.actions), {}
        features = [batch.features] if imagined is None else [batch.features, imagined.features]
        with self._precision():
            logits, values = network.outputs(torch.cat(features))
        if imagined is not None:
            outputs = logits[cloned:], values[cloned:]
            terms = ppo_losses(*outputs, imagined, VALUE_WEIGHT, ENTROPY_WEIGHT)
        cloning = F.cross_entropy(logits[:cloned], batch.actions)
        return terms | {"cloning": Term(cloning, cloned, batch.cloning_weight)}

    def _precision(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, self.bfloat16 and has_fast_bfloat16(_CPU))
