"""`estimate` and our estimators: agents' point values from a task's data alone."""

import math
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import cached_property
from inspect import signature
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.agent import as_array
from pong_mcts.game.objects import BALL_Y, OPPONENT, PLAYER, PLAYER_LENGTH
from pong_mcts.kernels.compiled import compiled
from pong_mcts.nets.mlp import TYPICAL_MOVE, joined, mlp, one_hot, train, waves
from pong_mcts.nets.optimiser import soft_update
from pong_mcts.ope.policies import POLICIES
from pong_mcts.ope.rallies import Agents, Candidate, Rallies, as_candidates, load_rallies
from pong_mcts.ope.simulator import Simulator
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.torch_state import at_most_threads, seeded
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS

Estimator: TypeAlias = str | Callable[..., Mapping[Any, Any]]

# Importance sampling needs the rewards to have this much weight in all, where the data's own player
# gives them 1, and to be worth this many rallies.
MIN_WEIGHT, MIN_RALLIES = 0.5, 2

# The rest are for `fqe`. With little weight decay its features memorise what followed each step,
# and every policy then gets a value near that of the data's player.
UPDATES, WEIGHT_DECAY = 2_500, 2.0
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


def estimate(
    agents: Agents, task: str, *, estimator: Estimator = "model", source: StrPath | None = None
) -> dict[Any, float]:
    """Estimate each agent's point value, the mean next point from a serve, without playing Pong.

    An estimate is not a score: `score_estimator` tells how far to trust one. It is NaN if
    importance sampling cannot estimate an agent, because it plays too differently from the data.

    Args:
        agents: A dict from names to anything that `load_agent` takes, or a list of runs. Each must
            state its probabilities, and decide from the last four frames alone.
        task: The benchmark task whose training games are the data.
        estimator: `model`, `fqe`, `doubly-robust`, `importance-sampling` or `agreement`; or a
            function `(agents, task) -> {name: estimate}`. It gets the task's name, and agents that
            have only `probabilities(stacks)` and `act`.
        source: A dataset folder or a Hub id that holds the task's games; the bundled release if
            left out. A function gets it as the keyword `source`.
    """
    find_task(task)
    options = check_estimator(estimator, source)
    candidates = as_candidates(agents)
    if not isinstance(estimator, str):
        found = estimator(dict(candidates), task, **options)
        return _checked(found, candidates, name_of(estimator))
    problem = Problem(load_rallies(task, source), candidates)
    estimates = problem.estimates(estimator)
    if estimator == "importance-sampling":
        for name, probabilities in problem.probabilities.items():
            if not has_support(problem.rallies, probabilities):
                estimates[name] = math.nan
    return estimates


def name_of(estimator: Any) -> str:
    if isinstance(estimator, str):
        return estimator
    function = getattr(estimator, "func", estimator)  # A `functools.partial` has no name.
    return getattr(function, "__name__", type(function).__name__)


def check_estimator(estimator: object, source: StrPath | None) -> dict[str, Any]:
    """Refuse what cannot be called as an estimator. Returns the keywords to call it with."""
    options = {} if source is None else {"source": source}
    if not callable(estimator):
        check_choice("estimator", estimator, ESTIMATORS)
        return options
    try:
        signature(estimator).bind("agents", "task", **options)
    except TypeError as error:
        raise UsageError(
            f"The estimator {name_of(estimator)} must take (agents, task"
            f"{', source=...' if options else ''}), but it cannot: {error}."
        ) from None
    return options


def _checked(found: Any, names: Collection[Any], estimator: str) -> dict[Any, float]:
    if not isinstance(found, Mapping):
        raise UsageError(
            f"The estimator {estimator} returned {found!r:.80}. It must return a dict with a "
            "number for each agent's name."
        )
    if missing := [name for name in names if name not in found]:
        raise UsageError(
            f"The estimator {estimator} gave no estimate for {missing}. Give one for each agent."
        )
    # Estimates that were made earlier for all the bundled policies serve for either split.
    if extra := [name for name in found if name not in names and name not in POLICIES]:
        raise UsageError(
            f"The estimator {estimator} gave estimates for {extra!r:.200}, which it was not asked "
            "about. Use the agents' names alone."
        )
    estimates = {}
    for name in names:
        number = as_array(math.nan if np.ma.is_masked(found[name]) else found[name])
        if number.size != 1 or not math.isfinite(number.item()):
            raise UsageError(
                f"The estimator {estimator} gave {found[name]!r:.80} for {name!r}. An estimate "
                "must be one finite number."
            )
        estimates[name] = float(number.item())
    return estimates


def agreement(rallies: Rallies, probabilities: np.ndarray) -> float:
    """The mean probability that a policy `[N, A]` gives to the logged action.

    It can order policies if the data's player is better than they are. It is not a value.
    """
    return float(rallies.taken(probabilities).mean(dtype=np.float64))


def normalised_weights(rallies: Rallies, probabilities: np.ndarray) -> np.ndarray:
    """`[N]`: the product of pi / mu over a rally's steps so far, over its sum across the rallies.

    A rally that has ended keeps its last product in that sum, as if it stayed in an absorbing
    state. From a step at which every product is 0, the weights are 0.
    """
    with np.errstate(divide="ignore"):
        log_ratios = np.log(rallies.taken(probabilities) / rallies.behaviour_probs)
    lengths = rallies.ends + 1 - rallies.starts
    log_products, weights = np.zeros(len(lengths)), np.zeros(len(rallies))
    for t in range(lengths.max()):
        live = lengths > t
        rows = rallies.starts[live] + t
        log_products[live] += log_ratios[rows]
        if (largest := log_products.max()) == -np.inf:
            break
        products = np.exp(log_products - largest)
        weights[rows] = products[live] / products.sum()
    return weights


def importance_sampling(rallies: Rallies, probabilities: np.ndarray) -> float:
    """Weighted per-decision importance sampling (Precup, Sutton and Singh, 2000), of `[N, A]`."""
    return float(normalised_weights(rallies, probabilities) @ rallies.rewards)


def effective_sample_size(rallies: Rallies, probabilities: np.ndarray) -> float:
    """The number of equally weighted rallies that the rewards' weights are worth."""
    weights = normalised_weights(rallies, probabilities)[rallies.ends]
    if not weights.any():
        return 0.0
    weights /= weights.max()
    return float(weights.sum() ** 2 / (weights**2).sum())


def has_support(rallies: Rallies, probabilities: np.ndarray) -> bool:
    """Whether importance sampling gives more than a sum near 0, or one rally's outcome."""
    weight = normalised_weights(rallies, probabilities)[rallies.ends].sum()
    return weight >= MIN_WEIGHT and effective_sample_size(rallies, probabilities) >= MIN_RALLIES


def doubly_robust(rallies: Rallies, probabilities: np.ndarray, q: np.ndarray) -> float:
    """The weighted doubly robust estimator (Thomas and Brunskill, arXiv 1604.00923).

    It is the estimate of action values `q` `[N, A]`, plus their importance-weighted TD errors.
    """
    v = (probabilities * q).sum(1)
    next_v = np.where(rallies.rewards == 0, np.roll(v, -1), 0)
    td_errors = rallies.rewards + next_v - rallies.taken(q)
    return float(v[rallies.starts].mean() + normalised_weights(rallies, probabilities) @ td_errors)


def learn_features(rallies: Rallies) -> np.ndarray:
    """`[N, WIDTH + 1]`: the features of each logged step for `FittedQ`, and a constant.

    They are the last hidden layer of a Q network that learns, by TD, the action values of the
    data's player and of two soft-greedy policies. So they tell actions apart, and do not depend on
    the agents that are being estimated.
    """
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

    train(online, loss, torch.ones(len(inputs)), "Learning features", UPDATES, WEIGHT_DECAY)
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
    """Fitted Q evaluation (Le et al., arXiv 1903.08738), linear in frozen `features` `[N, D]`.

    Each iteration is one ridge regression, which is so cheap that the values have time to converge.
    """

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


class Problem:
    """Some agents and a task's rallies. Each part is computed once, when an estimator needs it.

    No part mixes the agents, so an agent's estimate does not depend on the others.
    """

    def __init__(self, rallies: Rallies, agents: Mapping[Any, Candidate]) -> None:
        self.rallies, self.agents = rallies, agents

    @cached_property
    def probabilities(self) -> dict[Any, np.ndarray]:
        return self.rallies.probabilities(self.agents)

    @cached_property
    def action_values(self) -> dict[Any, np.ndarray]:
        policies = self.probabilities.items()
        with seeded(0), at_most_threads(1):
            fitted = FittedQ(self.rallies, learn_features(self.rallies), NUM_ACTIONS)
            bar = progress_bar("Fitting Q", len(policies), "agent", iterable=policies)
            return {name: fitted.action_values(probabilities) for name, probabilities in bar}

    @cached_property
    def simulator(self) -> Simulator:
        with seeded(0), at_most_threads(1):
            return Simulator(self.rallies)

    def estimates(self, estimator: str) -> dict[Any, float]:
        """Those of one of `ESTIMATORS`, by the agent's name."""
        names = progress_bar("Estimating", len(self.agents), "agent", iterable=self.agents, delay=2)
        return {name: ESTIMATORS[estimator](self, name) for name in names}


def _model(problem: Problem, name: Any) -> float:
    simulator = problem.simulator
    with at_most_threads(1):
        return simulator.point_value(problem.agents[name])


ESTIMATORS: dict[str, Callable[[Problem, Any], float]] = {
    "agreement": lambda p, name: agreement(p.rallies, p.probabilities[name]),
    "importance-sampling": lambda p, name: importance_sampling(p.rallies, p.probabilities[name]),
    "fqe": lambda p, name: value_at_serves(p.rallies, p.probabilities[name], p.action_values[name]),
    "doubly-robust": lambda p, name: doubly_robust(
        p.rallies, p.probabilities[name], p.action_values[name]
    ),
    "model": _model,
}
NOT_VALUES = ("agreement",)  # These only order policies, so they have no absolute error to show.
