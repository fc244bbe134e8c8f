"""The dataset's configs and columns."""

from collections.abc import Collection, Sequence

from datasets import Array3D, ClassLabel, Features, Image, List, Value

from pong_mcts.errors import DataError, check_choice
from pong_mcts.game.log import GameLog
from pong_mcts.spec import ACTION_NAMES, FRAME_SHAPE, HIDDEN_SHAPE, NUM_ACTIONS

EPISODES = "episodes"
UPSTREAM = "Pong-v4-expert-MCTS"
CONFIGS = ("default", "light", "mixed", EPISODES, UPSTREAM)
_UPSTREAM_GAMES = 8
_SEARCH_COLUMNS = ("hidden_state", "visit_counts", "root_value", "search_path")


def features(config: str, searched: bool = True) -> Features:
    """A config's columns. If the player had no search, the search's columns are absent."""
    check_choice("config", config, CONFIGS)
    if config == EPISODES:
        return Features(
            {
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
        )
    columns = {
        "observation": Array3D(FRAME_SHAPE, "uint8") if config == UPSTREAM else Image(),
        "action": ClassLabel(names=list(ACTION_NAMES)),
        "hidden_state": Array3D(HIDDEN_SHAPE, "float32"),
    }
    if config != UPSTREAM:
        columns |= {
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
    absent: tuple[str, ...] = () if searched else _SEARCH_COLUMNS
    if config in ("light", "mixed"):
        absent = (*absent, "hidden_state")
    return Features({name: kind for name, kind in columns.items() if name not in absent})


def only(config: str, columns: Collection[str]) -> Features:
    """Those of a config's columns that are among `columns`."""
    return Features({name: kind for name, kind in features(config).items() if name in columns})


def were_searched(logs: Sequence[GameLog]) -> bool:
    kinds = {log.search is not None for log in logs}
    if len(kinds) > 1:
        raise DataError("The logs mix games with and without search. Build them apart.")
    return kinds == {True}


def games_of(config: str, logs: Sequence[GameLog]) -> dict[str, list[GameLog]]:
    """The games that each split of a config holds. Empty splits are left out."""
    if config == EPISODES:
        return {"train": list(logs)} if logs else {}
    splits: dict[str, list[GameLog]] = {}
    for log in logs:
        if log.plan.config == ("mixed" if config == "mixed" else "default"):
            splits.setdefault(log.plan.split, []).append(log)
    if config == UPSTREAM:
        return {"train": splits["train"][:_UPSTREAM_GAMES]} if "train" in splits else {}
    return splits


def split_of(index: int) -> str:
    """Of every ten games, the first eight train, the ninth validates and the tenth tests."""
    return {8: "validation", 9: "test"}.get(index % 10, "train")
