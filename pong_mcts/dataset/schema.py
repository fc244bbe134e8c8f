"""The dataset's columns."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from datasets import Array3D, ClassLabel, Features, Image, List, Value

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.errors import DataError, check_choice
from pong_mcts.game.log import GameLog
from pong_mcts.game.objects import RAM_FACTS
from pong_mcts.spec import ACTION_NAMES, FRAME_SHAPE, HIDDEN_SHAPE, NUM_ACTIONS

OF_ROOTS = "prior", "action_values"
OF_NETWORKS = "hidden_state", *OF_ROOTS
_OF_STEPS = {
    "observation": Image(),
    "action": ClassLabel(names=list(ACTION_NAMES)),
    "hidden_state": Array3D(HIDDEN_SHAPE, "float32"),
    "reward": Value("float32"),
    "terminated": Value("bool"),
    "truncated": Value("bool"),
    "episode_id": Value("int64"),
    "step": Value("int64"),
    "behaviour_logprob": Value("float32"),
    "visit_counts": List(Value("int32"), length=NUM_ACTIONS),
    "root_value": Value("float32"),
    "search_path": List(Value("int8")),
}
_OF_SOME = {
    "created_at_step": Value("int32"),
    "ram": List(Value("uint8"), length=128),
    **dict.fromkeys(RAM_FACTS, Value("int16")),
    "ball_off_court": Value("bool"),
    **dict.fromkeys(OF_ROOTS, List(Value("float32"), length=NUM_ACTIONS)),
}
_OF_GAMES = {
    "episode_id": Value("int64"),
    "config": Value("string"),
    "split": Value("string"),
    "length": Value("int64"),
    "return": Value("float32"),
    "seed": Value("int64"),
    "noops": Value("int64"),
    "protocol": Value("string"),
    "epsilon": Value("float64"),
    "checksum": Value("string"),
    "final_frame": Image(),
}
_OF_SEARCH = ("hidden_state", "visit_counts", "root_value", "search_path", *OF_ROOTS)


def features(name: str, logs: Sequence[GameLog] = ()) -> Features:
    """A config's columns, less those that the player of `logs` could not give."""
    check_choice("config", name, CONFIGS)
    config = CONFIGS[name]
    if config.games is None:
        return Features(_OF_GAMES)
    logs = [log for log in logs if log.plan.config == config.games]
    searched = {log.search is not None for log in logs}
    if len(searched) > 1:
        raise DataError("The logs mix games with and without search. Build them apart.")
    absent = {*config.without, *(_OF_SEARCH if False in searched else ())}
    if any(not log.agent for log in logs):
        absent.update(OF_NETWORKS)
    if any(np.isnan(log.behaviour_logprobs).any() for log in logs):
        absent.add("behaviour_logprob")
    if any(log.created_at_steps is None for log in logs):
        absent.add("created_at_step")
    names = config.only or (*_OF_STEPS, *config.also)
    kinds = _OF_STEPS | _OF_SOME
    kinds |= {} if config.png else {"observation": Array3D(FRAME_SHAPE, "uint8")}
    return Features({name: kinds[name] for name in names if name not in absent})


def only(config: str, columns: Collection[str]) -> Features:
    """Those of a config's columns that are among `columns`."""
    return Features({name: kind for name, kind in features(config).items() if name in columns})


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """`[rows, ...]`. Going chunk by chunk lets `Array3D` give its own shape and type."""
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
