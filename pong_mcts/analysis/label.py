"""`label`: a dataset's rows, with the search results of any searching agent."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.load import AnyPolicy, load_agent
from pong_mcts.dataset import schema
from pong_mcts.dataset.bundled import bundled_games
from pong_mcts.dataset.configs import games_of, without_hidden_states
from pong_mcts.dataset.load import load
from pong_mcts.dataset.logged_games import check_replayable
from pong_mcts.dataset.missing import only_finite, refuse_nulls
from pong_mcts.dataset.source import Source, find_source, info
from pong_mcts.dataset.stored import config_of_steps
from pong_mcts.errors import DataError, UsageError, check_count
from pong_mcts.game.play import Agent, Decision, as_array, checked_decision
from pong_mcts.game.recorder import search_row
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK

MAX_HIDDEN_STATES = 250_000  # In one call. They take 2.3 GB.
_BATCH_SIZE = 100
_LABELS = "visit_counts", "root_value", "search_path"


def label(
    source: StrPath | datasets.Dataset | None,
    agent: AnyPolicy = "expert",
    *,
    config: str | None = None,
    simulations: int | None = None,
    split: str | None = None,
    rows: Sequence[int] | np.ndarray | None = None,
) -> datasets.Dataset:
    """Run `agent`'s search on a split's rows, and return the rows with its results.

    The agent searches from each row's last four frames, and fills `visit_counts`, `root_value` and
    `search_path`. Its chosen action is `search_path[0]`. In a config with hidden states,
    `hidden_state` becomes the agent's too, or is left out if the agent is your own. The other
    columns, such as `action`, stay as they were played. The source is not changed.

    Args:
        source: A dataset folder, a Hub id, `None` for the bundled release, or a loaded `Dataset`
            whose games are in order from their first step.
        agent, simulations: As for `load_agent`. The agent must search: a bundled one, a run with
            a world model, or an `Agent` whose `Decision` has a `search`.
        config, split: By default, the dataset's first config and `train`.
        rows: Label and return only the rows at these indices, in this order.
    """
    searcher = load_agent(agent, simulations=simulations)
    search_rows = _search_in_order if _has_memory(searcher, agent) else _search_in_batches
    found = _find_split(source, config, split)
    wanted = np.arange(len(found.steps)) if rows is None else _as_indices(rows, len(found.steps))
    model = searcher.model if found.has_hidden_states and isinstance(searcher, Expert) else None
    if model is not None and len(wanted) > MAX_HIDDEN_STATES:
        raise UsageError(
            f"The hidden states of {len(wanted):,} rows exceed the limit of {MAX_HIDDEN_STATES:,} "
            "for one call. Label the config `light`, or fewer `rows` at once."
        )

    dataset, (distinct, places) = found.load(), np.unique(wanted, return_inverse=True)
    parts = []
    with progress_bar("Labelling", len(distinct), "row") as bar:
        for stacks, decision in search_rows(searcher, dataset, found.steps, distinct):
            parts.append(_labels(stacks, decision, model))
            bar.update(len(stacks))
    # Without a fingerprint, `datasets` would hash the whole table to make one.
    labels = datasets.Dataset(pa.concat_tables(parts), fingerprint=uuid.uuid4().hex)
    replaced = {*_LABELS, *schema.OF_NETWORKS}
    kept = dataset.select_columns([name for name in dataset.column_names if name not in replaced])
    if rows is not None:
        kept = kept.select(wanted).flatten_indices(keep_in_memory=True)
        labels = labels.select(places).flatten_indices(keep_in_memory=True)
    result = datasets.concatenate_datasets([kept, labels], axis=1, split=dataset.split)
    names = dict.fromkeys([*dataset.column_names, *labels.column_names])
    return result.select_columns([name for name in names if name in result.column_names])


def _has_memory(searcher: Agent, given: AnyPolicy) -> bool:
    """Show the agent one blank step, and refuse it if it does not search."""
    decision = _decide(searcher, np.zeros((1, FRAME_STACK, *FRAME_SHAPE), np.uint8), [None])
    if decision.search is None or not search_row(decision.search, 0)[0].any():
        raise UsageError(
            f"The agent {given!r:.80} does not search, so it has no labels to give. Use `expert`, "
            "`self-taught`, `medium`, a run with a world model or an agent built on `mcts`, with "
            "at least one simulation."
        )
    return decision.memories is not None or hasattr(searcher, "observe")


def _decide(agent: Agent, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
    return checked_decision(agent.act(stacks, memories), len(stacks))


class _Split(NamedTuple):
    """The rows to label. Loading them may build the release, so it waits for all checks."""

    steps: np.ndarray  # [rows], each row's step in its game
    has_hidden_states: bool
    load: Callable[[], datasets.Dataset]


def _find_split(
    source: StrPath | datasets.Dataset | None, config: str | None, split: str | None
) -> _Split:
    if isinstance(source, datasets.Dataset):
        if config is not None or split is not None:
            raise UsageError("A loaded Dataset is already one split. Omit `config` and `split`.")
        dataset = source.with_format(None)
        return _Split(_steps_of(dataset), "hidden_state" in dataset.column_names, lambda: dataset)
    found = Source("The bundled release", info()) if source is None else find_source(source)
    check_replayable(found)
    config, split = config_of_steps(found, config), "train" if split is None else split
    found.file_names(config, split)  # It refuses an unknown split.
    logs = bundled_games([config]) if source is None else found.logs()
    steps = np.concatenate([np.arange(len(log)) for log in games_of(config, logs)[split]])
    # The player's hidden states are replaced, so the release need not be built with them.
    stored = without_hidden_states(config) if source is None else config
    has_hidden_states = "hidden_state" in schema.features(config)
    return _Split(steps, has_hidden_states, partial(load, source, stored, split))


def _steps_of(dataset: datasets.Dataset) -> np.ndarray:
    """The column `step`, after checking that each row's earlier frames are in the rows before."""
    needed = "observation", "episode_id", "step"
    if not (len(dataset) and {*needed} <= {*dataset.column_names}):
        raise DataError(
            f"Labelling needs rows with the columns {', '.join(needed)}, but this Dataset has "
            f"{len(dataset)} rows of {', '.join(dataset.column_names)}. Give the dataset's folder."
        )
    table = dataset.select_columns(list(needed)).with_format("arrow")
    for part in table.iter(_BATCH_SIZE):
        for name in needed:
            refuse_nulls(name, part[name])
    table = table.select_columns(["episode_id", "step"])[:]
    ids, steps = (only_finite(name, table[name].to_numpy()) for name in table.column_names)
    follows = np.append(False, (np.diff(ids) == 0) & (np.diff(steps) == 1))
    for row in np.flatnonzero(~follows & (steps != 0))[:1]:
        raise DataError(
            f"Row {row} is step {steps[row]} of game {ids[row]}, but the row before it is not the "
            "step before, whose frame the agent needs. Give whole games, and choose with `rows`."
        )
    return steps


def _as_indices(rows: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    indices = as_array(rows)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise UsageError(f"rows must be a list of one or more row indices, got {rows!r:.80}.")
    for index in indices.min(), indices.max():
        check_count("An index in `rows`", int(index), 0, count - 1)
    return indices.astype(np.int64)


def _stacks(dataset: datasets.Dataset, steps: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """uint8 `[n, 4, 96, 96, 3]` for the rows at `indices`. A game's first frame repeats."""
    back = np.minimum(np.arange(FRAME_STACK)[::-1], steps[indices, None])
    needed, places = np.unique(indices[:, None] - back, return_inverse=True)
    frames = dataset.with_format("numpy", ["observation"])[needed]["observation"]
    if frames.shape[1:] != FRAME_SHAPE or frames.dtype.kind not in "iu":
        raise DataError(
            f"The observations are {frames.dtype} of shape {frames.shape[1:]}, expected uint8 "
            f"of shape {FRAME_SHAPE}. Label the rows before you transform their frames."
        )
    return frames.astype(np.uint8)[places.reshape(back.shape)]


def _search_in_batches(
    agent: Agent, dataset: datasets.Dataset, steps: np.ndarray, wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, Decision]]:
    """The frame stacks of the `wanted` rows and the agent's decisions, a batch at a time."""
    for first in range(0, len(wanted), _BATCH_SIZE):
        stacks = _stacks(dataset, steps, wanted[first : first + _BATCH_SIZE])
        yield stacks, _decide(agent, stacks, [None] * len(stacks))


def _search_in_order(
    agent: Agent, dataset: datasets.Dataset, steps: np.ndarray, wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, Decision]]:
    """The same for an agent with a memory, which must see each game from its first step."""
    next_row, memory = 0, None
    for target in wanted.tolist():
        for row in range(max(next_row, target - steps[target]), target + 1):
            stacks = _stacks(dataset, steps, np.array([row]))
            decision = _decide(agent, stacks, [memory if steps[row] else None])
            memory = None if decision.memories is None else decision.memories[0]
            if observe := getattr(agent, "observe", None):
                played = dataset.with_format("numpy", ["action", "reward"])[row : row + 1]
                observe(played["action"], played["reward"])
        next_row = target + 1
        yield stacks, decision


@torch.no_grad()
def _labels(stacks: np.ndarray, decision: Decision, model: WorldModel | None) -> pa.Table:
    """A batch's new columns, with the types and the precision of a collected dataset's."""
    if decision.search is None:
        raise UsageError(
            "The agent searched at some steps and not at others. It must search at every step."
        )
    counts, values, paths = zip(
        *(search_row(decision.search, row) for row in range(len(stacks))), strict=True
    )
    columns: dict[str, Any] = {
        "visit_counts": np.array(counts).tolist(),
        "root_value": np.array(values, np.float16).tolist(),
        "search_path": list(paths),
    }
    if model is not None:
        columns["hidden_state"] = to_hidden_states(model.represent(court(stacks)).cells).numpy()
    return datasets.Dataset.from_dict(columns, schema.only("default", columns)).data.table
