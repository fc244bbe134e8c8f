"""Finding the weights that a name, a path or a Hub id stands for."""

from pkgutil import resolve_name
from typing import Any

from pong_mcts.agents.own import AnyPolicy
from pong_mcts.game.play import Agent


def load_agent(source: AnyPolicy = "expert", **options: Any) -> Agent:
    """Replaced by `run.load.open_agent` and `as_agent`."""
    return resolve_name("pong_mcts.run.load:open_agent")(source, **options)
