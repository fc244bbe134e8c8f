"""Fitted Q evaluation (Le et al., arXiv 1903.08738), linear in frozen features.

The features are the last hidden layer of a Q network that learns, by TD, the action values of the
data's player and of two soft-greedy policies. So they tell actions apart, and do not depend on the
agents that are being estimated. Each iteration is then one ridge regression, which is so cheap that
the values have time to converge.
"""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.game.objects import BALL_Y, OPPONENT, PLAYER, PLAYER_LENGTH
from pong_mcts.kernels.compiled import compiled
from pong_mcts.nets.mlp import TYPICAL_MOVE, Schedule, joined, mlp, one_hot, train, waves
from pong_mcts.nets.optimiser import soft_update
from pong_mcts.ope.rallies import Rallies
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS

# With little weight decay the features memorise what followed each step, and every policy then gets
# a value near that of the data's player.
SCHEDULE = Schedule(updates=2_500, weight_decay=2.0)
WIDTH = 128
DISCOUNT, TARGET_RATE = 0.98, 0.1

_TEMPERATURES = torch.tensor([[0.01], [0.05]])  # Of the soft-greedy policies.
_HEADS = len(_TEMPERATURES) + 1
_ADVANTAGE_SCALE, _LOSS_WEIGHT = 0.1, 10.0

ITERATIONS = 60
LAMBDA = 0.9
# Q is a part that the actions share plus an advantage for each. The advantages are penalised more,
# so an action that the data seldom took is worth about what the others are.
VALUE_RIDGE, ADVANTAGE_RIDGE = 1.0, 10.0


def learn_features(rallies: Rallies) -> np.ndarray:
    """`[N, WIDTH + 1]`: the features of each logged step, and a constant."""
    inputs = _inputs(rallies)
    actions, rewards = torch.from_numpy(rallies.actions), torch.from_numpy(rallies.rewards)
    trunk = mlp(inputs.shape[1], WIDTH, WIDTH, WIDTH)
    head = nn.Linear(WIDTH, _HEADS * (1 + NUM_ACTIONS))
    nn.init.zeros_(head.weight)
    online = nn.Sequential(trunk, head)
    target = deepcopy(online).requires_grad_(False)

    def loss(rows: Tensor) -> Tensor:
        soft_update(target, online, TARGET_RATE)
        each, following = torch.arange(len(rows)), (rows + 1).clamp(max=len(inputs) - 1)
        next_q = _duelling(target(inputs[following]))
        greedy = ((next_q[:, :-1] / _TEMPERATURES).softmax(2) * next_q[:, :-1]).sum(2)
        next_v = torch.column_stack([greedy, next_q[each, -1, actions[following]]]).clamp(-1, 1)
        td_target = rewards[rows, None] + DISCOUNT * (rewards[rows, None] == 0) * next_v
        q = _duelling(online(inputs[rows]))[each, :, actions[rows]]
        return _LOSS_WEIGHT * F.mse_loss(q, td_target)

    train(online, loss, torch.ones(len(inputs)), SCHEDULE, "Learning features")
    return F.pad(torch.cat([trunk(part) for part in inputs.split(4096)]), (0, 1), value=1).numpy()


def _duelling(outputs: Tensor) -> Tensor:
    """Q `[B, heads, A]`, as a value plus centred advantages."""
    values, advantages = outputs.unflatten(1, (_HEADS, -1)).split([1, NUM_ACTIONS], dim=2)
    return values + _ADVANTAGE_SCALE * (advantages - advantages.mean(2, keepdim=True))


def _inputs(rallies: Rallies) -> Tensor:
    """The objects' positions and last moves, and the three actions before each step."""
    history = rallies.history(np.arange(len(rallies)))
    positions, centre = rallies.positions[history], FRAME_SHAPE[0] / 2
    now, moves = positions[:, -1], np.diff(positions, axis=1) / TYPICAL_MOVE
    places = now[:, :PLAYER_LENGTH] / centre - 1
    gaps = np.tanh((now[:, BALL_Y, None] - now[:, [PLAYER, OPPONENT]]) / centre * 4)
    actions = one_hot(rallies.actions[history[:, :-1]])
    inputs = joined(waves(places), waves(gaps), moves, np.isnan(now), actions)
    return torch.from_numpy(inputs).contiguous()


class FittedQ:
    """The regression on `features` `[N, D]`, which serves every policy."""

    def __init__(self, rallies: Rallies, features: np.ndarray, num_actions: int) -> None:
        self._rallies, self._features = rallies, torch.from_numpy(features).float()
        self._chosen = torch.eye(num_actions)[rallies.actions]
        parts = (self._features[rallies.actions == a].double() for a in range(num_actions))
        gram = torch.block_diag(*(part.T @ part for part in parts))
        # The penalty on each action's weights that is left when the shared part is solved for.
        prior = 1 / VALUE_RIDGE + torch.eye(num_actions).double() / ADVANTAGE_RIDGE
        penalty = torch.kron(prior.inverse().contiguous(), torch.eye(features.shape[1]).double())
        self._inverse = (gram + penalty).inverse()

    def action_values(self, probabilities: np.ndarray) -> np.ndarray:
        """Q `[N, A]` of the policy `[N, A]`."""
        rallies, q = self._rallies, np.zeros(probabilities.shape, np.float32)
        traces = LAMBDA * np.minimum(1, rallies.taken(probabilities) / rallies.behaviour_probs)
        for _ in range(ITERATIONS):
            targets = _retrace(q, probabilities, rallies.actions, rallies.rewards, traces)
            moments = (self._chosen * torch.from_numpy(targets)[:, None]).T @ self._features
            weights = (self._inverse @ moments.flatten().double()).view_as(moments).float()
            q = (self._features @ weights.T).clamp_(-1, 1).numpy()
        return q


def value_at_serves(rallies: Rallies, probabilities: np.ndarray, q: np.ndarray) -> float:
    return float((probabilities * q)[rallies.starts].sum(1).mean())


@compiled
def _retrace(
    q: np.ndarray, pi: np.ndarray, actions: np.ndarray, rewards: np.ndarray, traces: np.ndarray
) -> np.ndarray:
    """Undiscounted Retrace(lambda) targets `[N]` (Munos et al., arXiv 1606.02647)."""
    targets = rewards.astype(np.float32)
    for t in range(len(targets) - 2, -1, -1):
        if rewards[t] == 0:
            target = traces[t + 1] * (targets[t + 1] - q[t + 1, actions[t + 1]])
            for action in range(q.shape[1]):
                target += pi[t + 1, action] * q[t + 1, action]
            targets[t] = target
    return targets
