"""`label`: a dataset's rows, with the search results of any searching agent."""

import uuid
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets.arrow_writer import TypedSequence

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.analysis.trees import row_indices, steps_by_game
from pong_mcts.dataset import schema
from pong_mcts.dataset.configs import without_hidden_states
from pong_mcts.dataset.games import open_games
from pong_mcts.dataset.load import load
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.agent import Agent, Followed, decide, follow
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK

MAX_HIDDEN_STATES = 250_000  # In one call. They take 2.3 GB.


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

    The agent searches from each row's last four frames. It fills `visit_counts`, `root_value` and
    `search_path`, and `prior` and `action_values` as the config `details` defines them. Its chosen
    action is `search_path[0]`. In a config with hidden states, `hidden_state` becomes the agent's
    too, or is left out if the agent is your own. The other columns, such as `action`, stay as they
    were played. The source is not changed.

    Args:
        source: A dataset folder, a Hub id, `None` for the bundled release, or a loaded `Dataset`
            whose games are in order from their first step.
        agent, simulations: As for `load_agent`. The agent must search: a bundled one, a run with
            a world model, or an `Agent` whose `Decision` has a `search`.
        config, split: By default, the dataset's default config and `train`.
        rows: Label and return only the rows at these indices, in this order.
    """
    searcher = open_agent(agent, simulations=simulations)
    _check_searches(searcher)
    renumbered = _renumbered(source) if isinstance(source, datasets.Dataset) else source
    games = open_games(renumbered, config=config, split=split)
    wanted = row_indices(games, rows)
    # A config has a place for hidden states even where its own player had none.
    columns = games.columns if games.config is None else schema.columns_of(games.config)
    model = searcher.world_model if "hidden_state" in columns else None
    if model is not None and len(wanted) > MAX_HIDDEN_STATES:
        raise UsageError(
            f"The hidden states of {len(wanted):,} rows exceed the limit of {MAX_HIDDEN_STATES:,} "
            "for one call. Label a config without them, such as `light`, or fewer `rows` at once."
        )
    if isinstance(source, datasets.Dataset):
        dataset = source.with_format(None)
    else:  # The player's hidden states are replaced, so the release need not be built with them.
        stored = without_hidden_states(games.config) if source is None else games.config
        dataset = load(source, stored, games[0].split)

    (steps, places), parts = steps_by_game(games, wanted), []
    with progress_bar("Labelling", sum(map(len, steps.values())), "row") as bar:
        for game in steps:
            for found in follow(searcher, game, steps[game]):
                parts.append(_labels(found, model))
                bar.update(len(found.steps))
    table = schema.with_stored_paths(pa.concat_tables(parts))
    # Without a fingerprint, `datasets` would hash the whole table to make one.
    labels = datasets.Dataset(table, fingerprint=uuid.uuid4().hex)
    replaced = {*labels.column_names, *schema.OF_NETWORKS}
    kept = dataset.select_columns([name for name in dataset.column_names if name not in replaced])
    if rows is not None:
        kept = kept.select(wanted).flatten_indices(keep_in_memory=True)
        labels = labels.select(places).flatten_indices(keep_in_memory=True)
    result = datasets.concatenate_datasets([kept, labels], axis=1, split=dataset.split)
    names = dict.fromkeys([*dataset.column_names, *labels.column_names])
    return result.select_columns([name for name in names if name in result.column_names])


def _check_searches(agent: Agent) -> None:
    """Show the agent one blank step, and refuse it if it does not search."""
    search = decide(agent, np.zeros((1, FRAME_STACK, *FRAME_SHAPE), np.uint8)).search
    if search is None or not search.visit_counts.any():
        raise UsageError(
            f"The agent {agent.name!r:.80} does not search, so it has no labels to give. Use "
            "`expert`, `self-taught`, `medium`, a run with a world model or an agent built on "
            "`mcts`, with at least one simulation."
        )


def _renumbered(dataset: datasets.Dataset) -> datasets.Dataset:
    """Its rows with a new id at each step 0, since rounds of collecting use the same ids."""
    needed = "observation", "episode_id", "step"
    if not (len(dataset) and {*needed} <= {*dataset.column_names}):
        raise DataError(
            f"Labelling needs rows with the columns {', '.join(needed)}, but this Dataset has "
            f"{len(dataset)} rows of {', '.join(dataset.column_names)}. Give the dataset's folder."
        )
    table = dataset.select_columns(["episode_id", "step"]).with_format("arrow")[:]
    ids, steps = (schema.to_column(name, table[name]) for name in table.column_names)
    follows = np.append(False, (np.diff(ids) == 0) & (np.diff(steps) == 1))
    for row in np.flatnonzero(~follows & (steps != 0))[:1]:
        raise DataError(
            f"Row {row} is step {steps[row]} of game {ids[row]}, but the row before it is not the "
            "step before, whose frame the agent needs. Give whole games, and choose with `rows`."
        )
    if len(np.unique(ids)) == (steps == 0).sum():
        return dataset.with_format(None)
    rest = dataset.with_format(None).remove_columns("episode_id")
    return rest.add_column("episode_id", np.cumsum(steps == 0))


@torch.no_grad()
def _labels(found: Followed, model: WorldModel | None) -> pa.Table:
    """A batch's new columns, with the types and the precision of a collected dataset's."""
    if (search := found.decision.search) is None:
        raise UsageError(
            "The agent searched at some steps and not at others. It must search at every step."
        )
    columns: dict[str, Any] = {
        "visit_counts": search.visit_counts.tolist(),
        "root_value": search.root_values.astype(np.float16).tolist(),
        "search_path": search.lines,
    }
    for name in "prior", "action_values":
        if (values := getattr(search, name)) is not None:  # A hand-made result may lack them.
            columns[name] = values.tolist()
    if model is not None:
        cells = model.represent(found.stacks).cells
        columns["hidden_state"] = to_hidden_states(cells).numpy()
    # `Dataset.from_dict` would take as long as the search, most of it to make a fingerprint.
    features = schema.features_of("default", columns)
    arrays = [pa.array(TypedSequence(columns[name], type=kind)) for name, kind in features.items()]
    return pa.table(arrays, features.arrow_schema)
