"""The settings of the MuZero learner."""

from pydantic import Field

from pong_mcts.train.settings import BatchSteps, Decay, Rate, Settings


class MuZeroSettings(Settings):
    """The weights of the loss terms, and the rate of the weights' moving average."""

    batch: BatchSteps = 256
    learning_rate: Rate = 2.5e-3
    weight_decay: Decay = 0.03
    policy_weight: float = Field(1.0, ge=0, description="The weight of the policy loss.")
    value_weight: float = Field(10.0, ge=0, description="The weight of the value loss.")
    prefix_weight: float = Field(2.0, ge=0, description="The weight of the value-prefix loss.")
    consistency_weight: float = Field(2.0, ge=0, description="The weight of the consistency loss.")
    auxiliary_weight: float = Field(
        3.0,
        ge=0,
        description="The weight of an auxiliary loss on the objects' positions and speeds.",
    )
    ema_rate: float = Field(
        0.03, gt=0, le=1, description="The rate of the weights' exponential moving average."
    )
