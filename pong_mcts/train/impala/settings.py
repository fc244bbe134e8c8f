"""The settings that offline and online IMPALA share, and the network that they describe."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator
from torch import nn

from pong_mcts.agents.load import weights_path
from pong_mcts.errors import UsageError
from pong_mcts.nets.actor_critic import ActorCritic
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.custom import CustomPolicy, new_policy
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.ops.schedule import Schedule
from pong_mcts.runtime.files import sha256_file
from pong_mcts.train.impala.learner import ImpalaLearnerHyperparameters
from pong_mcts.train.settings import Core, Settings


def _parsed(schedule: object) -> object:
    """Text that is neither a number nor JSON is left for the hyperparameters to refuse."""
    for parse in (float, json.loads) if isinstance(schedule, str) else ():
        with suppress(RecursionError, ValueError):
            return parse(str(schedule))
    return schedule.tolist() if isinstance(schedule, np.generic | np.ndarray) else schedule


Rollout = Annotated[int, Field(ge=1, description="Steps in a rollout.")]
CloningWeight = Annotated[float, Field(description="The weight of the behaviour-cloning loss.")]
Entropy = Annotated[
    Schedule,
    PlainValidator(_parsed),
    Field(description="The entropy bonus's weight: a number, or [[0, value], [step, value], ...]."),
]


class ImpalaSettings(Settings):
    """IMPALA's settings, with the defaults of the offline method."""

    init: str | Path | None = Field(None, description="An earlier run to start from.")
    core: Core | None = Field(
        None,
        description="A recurrent core: none, normal, pytorch or gru. By default, that of --init.",
    )
    rollout: Rollout = 8
    discount: float = Field(0.98, description="The discount. Returns stop at the next point.")
    vtrace_lambda: float = Field(0.9, description="V-trace's lambda.")
    entropy: Entropy = 0.0
    cloning: CloningWeight = 0.3

    def model_post_init(self, context: object) -> None:
        self.hyperparameters()

    @property
    def rollouts(self) -> int:
        """In an update."""
        return self.windows_in_batch(self.rollout)

    def record(self) -> dict[str, Any]:
        init = None if self.init is None else sha256_file(weights_path(self.init))
        return super().record() | {"init": init, "rollouts": self.rollouts}

    def hyperparameters(self) -> ImpalaLearnerHyperparameters:
        peak, steps = self.learning_rate, self.steps
        return ImpalaLearnerHyperparameters(
            rollout_frag_or_episode_len=self.rollout,
            discount_factor=self.discount,
            vtrace_lambda=self.vtrace_lambda,
            entropy_coeff=self.entropy,
            cloning_coeff=self.cloning,
            # Not the other methods' curve: a seed's weights, and resumed runs, rest on this one.
            learning_rate=[[0, peak / 50], [steps / 80, peak], [0.3 * steps, peak], [steps, 0.0]],
            grad_clip=self.max_grad_norm or math.inf,
        )

    def network(self, own: nn.Module | None) -> ActorCritic:
        if self.init is None:
            config = PolicyConfig(self.core or "none", sparse_encoder=self.sparse_encoder)
            return ActorCritic(new_policy(config, own), self.sparse_encoder)
        policy = load_model(weights_path(self.init), own)
        if not isinstance(policy, Policy | CustomPolicy):
            raise UsageError(
                f"IMPALA cannot start from {self.init}. Give a run of `train bc` or `impala`."
            )
        core = policy.config.core if isinstance(policy, Policy) else "none"
        if self.core not in (None, core):
            raise UsageError(f"{self.init} has the core {core!r}. Leave out `core`.")
        if isinstance(policy, Policy):
            policy.config = replace(policy.config, sparse_encoder=self.sparse_encoder)
            policy.encoder.sparse = self.sparse_encoder
        return ActorCritic(policy, self.sparse_encoder).train()
