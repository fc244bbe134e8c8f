"""From a name or a path to an agent."""

from dataclasses import replace
from pathlib import Path

from pong_mcts.agents.expert import SEARCH, Expert
from pong_mcts.agents.policy import TEMPERATURE, PolicyAgent, RandomAgent
from pong_mcts.errors import CheckpointError, UsageError
from pong_mcts.game.play import Agent
from pong_mcts.nets.checkpoint import MODEL_FILE, load_model
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.spec import EXPERT_WEIGHTS


def weights_path(source: StrPath) -> Path:
    """The checkpoint that `expert`, a run's folder or a file's path stands for."""
    if source == "expert":
        return EXPERT_WEIGHTS
    path = Path(source).expanduser()
    if not path.exists():
        raise CheckpointError(
            f"There is no run or checkpoint at {path}. "
            "Give a folder from `pong-mcts train`, `expert` or `random`."
        )
    return path / MODEL_FILE if path.is_dir() else path


def load_agent(
    source: StrPath = "expert", *, simulations: int | None = None, temperature: float | None = None
) -> Agent:
    """Load `expert`, `random`, a run's folder or a checkpoint file.

    Args:
        simulations: For an expert: 50 if left out, and 0 plays its prior alone.
        temperature: For a cloned policy; 0 plays its favourite action.
    """
    path = None if source == "random" else weights_path(source)
    model = load_model(path) if path else None
    if simulations and not isinstance(model, WorldModel):
        raise UsageError(f"{source} has no world model to search in. Leave out `simulations`.")
    if temperature is not None and (model is None or isinstance(model, WorldModel)):
        raise UsageError(f"{source} is not a cloned policy. Leave out `temperature`.")

    if path is None or model is None:
        return RandomAgent()
    if isinstance(model, WorldModel):
        settings = SEARCH if simulations is None else replace(SEARCH, simulations=simulations)
        return Expert(model, settings, sha256_file(path))
    temperature = TEMPERATURE if temperature is None else temperature
    return PolicyAgent(model, temperature, sha256_file(path))
