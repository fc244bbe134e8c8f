"""Migrations of training states, and of the self-taught agent's replay buffer."""

from collections.abc import Mapping
from typing import Any

_RENAMED_MODULES = {
    "model.average.": "model.ema.",
    "model.motion_head.": "model.auxiliary_head.",
}
_RENAMED_ARRAYS = {"ages": "timesteps", "sights": "positions", "chances": "behaviour_probs"}
_TEACHER_ROUND = 4096  # The game steps in a round of the teacher's training.


def training_state(
    state: dict[str, Any], header: dict[str, Any], settings: Mapping[str, Any], file_name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A state and its header in format 3, in which all that play count game steps, not rounds.

    Args:
        settings: The run's, under their current names.
    """
    if header["format_version"] >= 3:
        return state, header
    method = settings.get("method")
    if method in ("self-taught", "muzero"):
        for old, new in _RENAMED_MODULES.items():
            state = {name.replace(old, new, 1): value for name, value in state.items()}
    if method == "self-taught":
        return state, header | {"step": header["step"] * settings["num_envs"] * settings["segment"]}
    if file_name.startswith("teacher-"):
        return state, header | {"step": header["step"] * _TEACHER_ROUND}
    return state, header


def segments(arrays: dict[str, Any]) -> dict[str, Any]:
    """A round of the replay buffer. Format 1 had other names for three of its arrays."""
    return {_RENAMED_ARRAYS.get(name, name): array for name, array in arrays.items()}
