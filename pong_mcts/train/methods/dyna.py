"""Dyna (Sutton, 1990): learn a model from the data, and then a policy inside the model.

It reads nothing but its data. Its perception is written by hand for Pong, and so are the inputs of
its model and of its policy. How things move and how to act are learned.

A policy exploits a model wherever the data is silent. Two things prevent that. As in MOReL (Kidambi
et al., arXiv 2005.05951), an imagined rally is lost when it leaves the data. And the policy also
clones the data's actions, the more so the fewer points the data's player lost.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.dynamics.model import PARTS, draw, sides
from pong_mcts.dynamics.networks import TYPICAL_MOVE, joined, mlp, waves
from pong_mcts.dynamics.rallies import LoggedRallies
from pong_mcts.dynamics.simulation import Simulation, State
from pong_mcts.errors import DataError
from pong_mcts.game.objects import BALL_X, BALL_Y, OPPONENT, PLAYER, PLAYER_LENGTH, measure_objects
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
GAE_LAMBDA, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.8, 2.0, 0.003
CLONED_SHARE = 0.25  # Logged steps in an update, for each imagined one.

_CPU = torch.device("cpu")
_CELL, _REACH = 2.0, 6  # A cell's side in pixels, and the cells on each side of the paddle.
_ROWS = 2 * _REACH + 2  # The two outer ones hold whatever is further away.


def policy_features(positions: Tensor) -> Tensor:
    """`[B, D]`: where things are, how they move and the ball from each paddle, from `[B, 4, 5]`."""
    now = positions[:, -1]
    moves = (positions.diff(dim=1) / TYPICAL_MOVE).clamp(-4, 4)
    gaps = (now[:, BALL_Y, None] - now[:, [PLAYER, OPPONENT]]) / 10
    # Each is scaled to about unit size. The waves resolve the place of a hit more finely.
    return joined(
        (now[:, :PLAYER_LENGTH] - 48) / 24,
        (now[:, PLAYER_LENGTH] - 8) / 3,
        moves,
        gaps,
        2 * gaps.clamp(-1, 1),
        positions[..., BALL_X].isnan(),
        waves((gaps[:, 0] / 1.6).clamp(-1, 1)),
        waves(((now[:, BALL_X] - 72) / 14).clamp(-1, 1)),
    )


def seen_features(stacks: Tensor) -> Tensor:
    """`policy_features` of uint8 `[..., 4, 96, 96, 3]`, on the same device."""
    measured = measure_objects(stacks.reshape(-1, *FRAME_SHAPE).cpu().numpy())
    return policy_features(torch.from_numpy(measured).unflatten(0, (-1, FRAME_STACK))).to(
        stacks.device
    )


class ObjectPolicy(PolicyNetwork):
    """An MLP with logits and a value, on the objects that it measures in a stack of frames."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = mlp(policy_features(torch.zeros(1, FRAME_STACK, 5)).shape[1], WIDTH, WIDTH)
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

    def __init__(self, positions: Tensor) -> None:
        self._seen = torch.zeros(
            2 * _ROWS * math.ceil(FRAME_SHAPE[1] / _CELL + 1), dtype=torch.bool
        )
        self._seen[self._cells(positions)] = True

    def lacks(self, positions: Tensor) -> Tensor:
        """bool `[B]`, for the histories `[B, 4, 5]`."""
        return sides(positions[:, -1, BALL_X])[1] & ~self._seen[self._cells(positions)]

    @staticmethod
    def _cells(positions: Tensor) -> Tensor:
        """A number for each column of the ball, height above the paddle and direction."""
        before, now = positions[:, -2:].nan_to_num().unbind(1)
        column = (now[:, BALL_X] / _CELL).long()
        row = ((now[:, BALL_Y] - now[:, PLAYER]) / _CELL + _ROWS / 2).clamp(0, _ROWS - 1).long()
        return (column * _ROWS + row) * 2 + (now[:, BALL_X] > before[:, BALL_X])


class Imagination:
    """Endless rallies in the learned model, each of which begins at a random logged step."""

    def __init__(self, simulation: Simulation, count: int, pessimism: bool) -> None:
        positions, _, _, following = simulation.logged
        self._simulation, self._count = simulation, count
        self._support = Support(positions) if pessimism else None
        # The model cannot move what it does not see, so all must be in view when it takes over.
        in_view = ~torch.cat([positions[:, -1], positions[:, -2, :1], following[:, :1]], 1).isnan()
        taking_over = simulation.served.maximum(torch.arange(len(positions)))
        usable = in_view.all(1)[taking_over] & in_view[:, PLAYER]
        if not usable.any():
            raise DataError(
                "No step of these games shows the ball in flight and both paddles, so `dyna` has "
                "nowhere to start from. Use whole games, with Pong's own frames."
            )
        self._starts = usable.nonzero()[:, 0]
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
            actions = draw(logits.softmax(1), torch.rand(self._count))
            rewards, cut_off = self._step(actions)
            ended = (rewards != 0) | cut_off
            seen.append((features, logits, values))
            # A rally that is cut off is worth what it was a step ago.
            steps.append((actions, values.where(cut_off, rewards), discount * ~ended))
        features = policy_features(self._state.positions)
        seen.append((features, *policy.outputs(features)))
        features, logits, values = map(torch.cat, zip(*seen, strict=True))
        actions, rewards, discounts = map(torch.stack, zip(*steps, strict=True))
        return Samples.of(
            features, logits, values, actions, rewards.numpy(), discounts.numpy(), GAE_LAMBDA
        )

    def _step(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards, and which rallies were cut off. Those that end are replaced."""
        noise = torch.rand(self._count, len(PARTS))
        state, rewards = self._simulation.step(self._state, actions, noise)
        if self._support is not None:
            in_play = state.rows + state.ages > self._simulation.served[state.rows]
            rewards[self._support.lacks(state.positions) & in_play & (rewards == 0)] = -1
        cut_off = (state.ages > MAX_AGE) & (rewards == 0)
        ended = ((rewards != 0) | cut_off).nonzero()[:, 0]
        for part, new in zip(state, self._new_rallies(len(ended)), strict=True):
            part[ended] = new
        self._state = state
        return rewards, cut_off

    def _new_rallies(self, count: int) -> State:
        return self._simulation.start(self._starts[torch.randint(len(self._starts), (count,))])


class DynaBatch(NamedTuple):
    """Logged steps to clone, and imagined ones for PPO. A validation batch has only the first."""

    features: Tensor
    actions: Tensor
    cloning_weight: float = 1.0
    imagined: Samples | None = None


class Dyna(Method):
    """PPO inside a learned model of the ball and the paddles, with cloning of the data."""

    COLUMNS = ("reward",)
    TAKES_NETWORK = False
    ROUND = 8

    steps: Updates = 4_000
    batch: BatchSteps = 2_048
    learning_rate: Rate = 6e-3
    weight_decay: Decay = 0.01
    discount: Discount = 0.99
    cloning: float = Field(
        0.03,
        ge=0,
        description="The weight of the cloning loss. It is multiplied by the ratio of points won "
        "to points lost in the data.",
    )
    pessimism: bool = Field(
        True, description="Count an imagined rally as lost when it leaves the data."
    )
    bfloat16: bool = Field(
        True, description="Imagine and train in bfloat16, on a CPU that has instructions for it."
    )
    temperature: Temperature = 0.0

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
            simulation = Simulation(rallies)
        size = training.ranks.share("steps in a batch", self.batch)
        cloned = math.ceil(CLONED_SHARE * size)
        imagination = Imagination(simulation, -(-self.ROUND * size // HORIZON), self.pessimism)
        logged = policy_features(simulation.logged.positions), simulation.logged.actions[:, -1]
        won, lost = (int((rallies.rewards == point).sum()) for point in (1, -1))
        weight = self.cloning * (won + 1) / (lost + 1)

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
        terms = {}
        with self._precision():
            if batch.imagined is not None:
                logits, values = network.outputs(batch.imagined.features)
                terms = ppo_losses(logits, values, batch.imagined, VALUE_WEIGHT, ENTROPY_WEIGHT)
            cloning = F.cross_entropy(network.outputs(batch.features)[0], batch.actions)
        return terms | {"cloning": Term(cloning, len(batch.actions), batch.cloning_weight)}

    def _precision(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, self.bfloat16 and has_fast_bfloat16(_CPU))
