"""The Q-values of a `cql`, `bcq` or `iql` run, for the game page.

What such a run plays with is not its Q-function: `cql` plays its advantages, `bcq` a scaled and
masked Q, and `iql` a separate policy.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.agents.load import weights_path
from pong_mcts.agents.policy import PolicyAgent
from pong_mcts.errors import CheckpointError
from pong_mcts.game.play import Agent
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.modules import device_of
from pong_mcts.report.view_game import Game
from pong_mcts.report.view_opinion import Opinion
from pong_mcts.run.load import load_network
from pong_mcts.runtime.files import StrPath
from pong_mcts.train.methods.bcq import BCQNetwork
from pong_mcts.train.methods.cql import DuellingQ
from pong_mcts.train.methods.iql import QAndV
from pong_mcts.train.state import STATE_FILE
from pong_mcts.train.value_method import ADVANTAGE_SCALE, ValueMethod

_MEANING = "The Q-values are its learned estimates of the next point, discounted."


def add_q_values(
    opinion: Opinion, game: Game, agent: Agent, run: StrPath | None, method: type | None
) -> None:
    """Put the Q-values in the place of the network's outputs, if the agent learned any."""
    network = _q_network(agent, run, method)
    columns, notes = opinion.columns, opinion.notes
    if isinstance(network, BCQNetwork):
        both = _at_each_step(game, network, lambda x: torch.stack(network.q_and_logits(x), 1))
        columns["behaviour"], q = both[:, 1].softmax(1).numpy(), both[:, 0]
        notes.append(
            f"{_MEANING} It chooses among the actions whose probability under its behaviour model "
            f"is at least {network.threshold:g} times the highest."
        )
    elif isinstance(network, QAndV):
        q = _at_each_step(game, network, lambda stacks: network(stacks)[0])
        notes.append(f"{_MEANING} They are the critic's, and a separate policy chooses the action.")
    elif isinstance(network, DuellingQ):
        q = _at_each_step(game, network, network)
        notes.append(_MEANING)
    else:
        if run is not None and isinstance(agent, PolicyAgent):
            _without_the_state_file(opinion, run)
        return
    columns.pop("output", None)
    columns["q"] = q.numpy()
    opinion.values = columns["q"][np.arange(game.steps), opinion.best.argmax(1)]
    opinion.value_name = "Q-value of its choice"


def _q_network(agent: Agent, run: StrPath | None, method: type | None) -> nn.Module | None:
    if isinstance(agent, PolicyAgent) and isinstance(agent.policy, BCQNetwork):
        return agent.policy
    could_have_one = issubclass(method, ValueMethod) if method else isinstance(agent, PolicyAgent)
    if run is None or not could_have_one:
        return None
    try:
        return getattr(load_network(run, method=method), "online", None)
    except CheckpointError:  # Only the part that plays is there.
        return None


def _without_the_state_file(opinion: Opinion, run: StrPath) -> None:
    """A model file alone, as on the Hub, has `cql`'s advantages and none of `iql`'s critic."""
    name = Checkpoint.read(weights_path(run)).method
    why = f"Its Q-values need the run's {STATE_FILE}, which could not be read beside the model."
    if name == "cql":
        outputs = opinion.columns.pop("output")
        opinion.columns["advantage"] = ADVANTAGE_SCALE * (outputs - outputs.mean(1, keepdims=True))
        opinion.notes.append(f"{why} An advantage is a Q-value minus the mean of all six.")
    elif name == "iql":
        opinion.notes.append(why)


@torch.no_grad()
def _at_each_step(game: Game, network: nn.Module, function: Callable[[Tensor], Tensor]) -> Tensor:
    batches = (torch.from_numpy(stacks).to(device_of(network)) for stacks in game.stacks())
    return torch.cat([function(stacks).cpu() for stacks in batches])
