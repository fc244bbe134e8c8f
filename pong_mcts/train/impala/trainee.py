"""What offline and online IMPALA share: their settings, the network and its learner."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pong_mcts.agents.load import weights_path
from pong_mcts.cluster.ranks import ALONE, Ranks
from pong_mcts.errors import UsageError, check_choice, check_count
from pong_mcts.files import StrPath, sha256_file
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig
from pong_mcts.ops.schedule import Schedule
from pong_mcts.train.impala.hyperparameters import ImpalaLearnerHyperparameters
from pong_mcts.train.impala.learner import DEFAULT_MODULE, ImpalaLearner
from pong_mcts.train.journal import Journal
from pong_mcts.train.optimiser import CLIP, Muon, rate_schedule
from pong_mcts.train.run import RunSettings


@dataclass(frozen=True, kw_only=True)
class ImpalaSettings(RunSettings):
    """
    Attributes:
        core: `none`, or the recurrent encoder's type. If left out, the first policy's, or `none`.
        rollout, rollouts: Steps in a rollout, and rollouts in an update.
        discount, trace: Values stop at the next point. `trace` is V-trace's lambda.
        entropy: Its weight: a number, or a schedule over `steps`.
        cloning: The cloning term's weight.
    """

    core: str | None = None
    rollout: int
    rollouts: int
    learning_rate: float
    weight_decay: float
    discount: float = 0.98
    trace: float = 0.9
    entropy: Schedule
    cloning: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.core is not None:
            check_choice("core", self.core, CORES)
        check_count("rollouts", self.rollouts)
        self.hyperparameters()

    def hyperparameters(self) -> ImpalaLearnerHyperparameters:
        return ImpalaLearnerHyperparameters(
            rollout_frag_or_episode_len=self.rollout,
            discount_factor=self.discount,
            vtrace_lambda=self.trace,
            entropy_coeff=self.entropy,
            cloning_coeff=self.cloning,
            learning_rate=rate_schedule(self.learning_rate, self.steps),
            grad_clip=CLIP,
        )


class ActorCritic(nn.Module):
    """A policy with a value head, as the learner calls it."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.value_head = nn.Linear(policy.config.width, 1)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, courts: Tensor, state: Any, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """From uint8 `[T, B, 4, 72, 96]`."""
        features, _ = self.policy.features(courts, state, resets=resets)
        return self.policy.head(features), self.value_head(features).squeeze(-1)


class Trainee:
    """A new policy, or the one in the run `init`, with its learner.

    Attributes:
        origin: Where the weights came from, for the run's record.
    """

    def __init__(
        self,
        settings: ImpalaSettings,
        init: StrPath | None,
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.policy = _first_policy(init, settings.core)
            self.module = ActorCritic(self.policy).to(device).train()
        self.origin = {"init": None if init is None else sha256_file(weights_path(init))}
        optimiser = partial(Muon, weight_decay=settings.weight_decay)
        self.learner = ImpalaLearner(self.module, settings.hyperparameters(), optimiser, ranks)
        self.optimiser = self.learner.get_optimizer()
        self._steps, self._ranks = settings.steps, ranks

    def journal(self, out: Path, unit: str = "update") -> Journal:
        parts = self.policy, self.optimiser, self._steps
        return Journal(out, "IMPALA", *parts, trained=self.module, unit=unit, ranks=self._ranks)

    def move_schedules(self, timestep: int) -> None:
        self.learner.additional_update_for_module(module_id=DEFAULT_MODULE, timestep=timestep)


def _first_policy(init: StrPath | None, core: str | None) -> Policy:
    if init is None:
        return Policy(PolicyConfig(core=core or "none"))
    policy = load_model(weights_path(init))
    if not isinstance(policy, Policy):
        raise UsageError(f"IMPALA cannot start from {init}. Give a run of `train bc` or `impala`.")
    if core not in (None, policy.config.core):
        raise UsageError(f"{init} has the core {policy.config.core!r}. Leave out `core`.")
    return policy
