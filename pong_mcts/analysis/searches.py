"""Searching from a dataset's rows: `label` gives the results, and `search_tree` whole trees."""

import shutil
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import datasets
import numpy as np
import pyarrow as pa
import torch

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.dataset import schema
from pong_mcts.dataset.configs import CONFIGS, without_hidden_states
from pong_mcts.dataset.game import Chunk, Game, digest
from pong_mcts.dataset.games import Games, Integers, logged_games, open_games
from pong_mcts.dataset.load import load
from pong_mcts.errors import CheckpointError, DataError, UsageError, check_count
from pong_mcts.game.agent import Agent, Followed, as_array, decide, follow, tree_size
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.cache import NAME_FILE, build_lock, cache_dir, writable
from pong_mcts.runtime.files import StrPath, move, sha256_file
from pong_mcts.runtime.processes import MAX_WORKERS, default_workers, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.search.mcts import edges, root_action_values, root_visits
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, HIDDEN_SHAPE, NUM_ACTIONS

MAX_NODES = 200_000  # In one call of `search_tree`. Their hidden states take 1.8 GB.
MAX_HIDDEN_STATES = 250_000  # In one call of `label`. They take 2.3 GB.
_NODES_PER_JOB = 100_000  # A few seconds of search, which is about what a worker takes to start.
_WAY_OUT = "To search from its rows with another agent, pass `agent`, such as 'expert'."

_INT, _FLOAT = datasets.Value("int64"), datasets.Value("float32")
# The columns of `search_trees`, which are the fields of `SearchTree`.
_FEATURES = {
    **dict.fromkeys(("episode_id", "step", "chosen_action"), _INT),
    "action_values": datasets.List(_FLOAT, NUM_ACTIONS),
    "visit_counts": datasets.List(_INT, NUM_ACTIONS),
    **dict.fromkeys(("parents", "actions", "visits"), datasets.List(datasets.Value("int32"))),
    **dict.fromkeys(("values", "rewards", "discounts"), datasets.List(_FLOAT)),
    "priors": datasets.Array2D((None, NUM_ACTIONS), "float32"),
    "hidden_states": datasets.Array4D((None, *HIDDEN_SHAPE), "float32"),
}
_NODE_BYTES, _HIDDEN_BYTES = 60, 11_100  # On disk, with the offsets of Arrow's lists.


@dataclass(frozen=True, eq=False)
class SearchTree:
    """One search, with an entry for each of `N` nodes in the order of expansion: the root first.

    Attributes:
        parents, actions: int64 `[N]`, the edge into each node; -1 at the root.
        visits: int64 `[N]`, the node's own evaluation included.
        values: `[N]`, the mean of the node's own value and the returns backed up through it.
        rewards, discounts: `[N]`, predicted for that edge. An action's Q-value is
            `rewards + discounts * values`.
        priors: `[N, 6]` probabilities.
        hidden_states: float32 `[N, 64, 6, 6]`. The root's encodes the row's frames, and the
            dynamics network predicts the others.
        visit_counts: int64 `[6]`, of the root's actions.
        action_values: `[6]`, their Q-values. An unvisited action has the root's value.
        chosen_action: The action that the search chose.
        episode_id, step: The row that it searched from.
    """

    parents: np.ndarray
    actions: np.ndarray
    visits: np.ndarray
    values: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    priors: np.ndarray
    hidden_states: np.ndarray
    visit_counts: np.ndarray
    action_values: np.ndarray
    chosen_action: int
    episode_id: int
    step: int


@overload
def search_tree(
    source: StrPath | None,
    episode_id: int,
    step: int,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree: ...


@overload
def search_tree(
    source: StrPath | None,
    episode_id: Integers,
    step: Integers,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree | list[SearchTree]: ...


def search_tree(
    source: StrPath | None,
    episode_id: Integers,
    step: Integers,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree | list[SearchTree]:
    """Search from a row and return the tree. Lists of ids or steps give a list of trees.

    Each game is replayed once, up to its last requested step, so ask for many rows in one call.
    For thousands of rows, use `search_trees`.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release, which is not built.
        simulations: By default, as many as were recorded, which gives the row's `visit_counts`.
            With `agent`, the default is that agent's own number.
        agent: The agent that searches, such as `expert` or a run with a world model. By default it
            is the game's own player, which must have searched.
    """
    rows, shape = logged_games(source).rows(episode_id, step, MAX_NODES)
    if len(shape) > 1:
        raise UsageError("episode_id and step must be whole numbers, or flat lists of them.")
    steps: dict[Game, set[int]] = {}
    for row in rows:
        steps.setdefault(row.game, set()).add(row.step)
    searchers = _searchers(steps, agent, simulations)
    if sum(tree_size(searchers[row.game.id]) for row in rows) > MAX_NODES:
        raise UsageError(
            f"These trees would have over {MAX_NODES:,} nodes. Ask for fewer at once, or use "
            "`search_trees`, which keeps them on disk."
        )

    trees: dict[tuple[Game, int], SearchTree] = {}
    for game in steps:
        for batch in _trees(searchers[game.id], game, np.array(sorted(steps[game])), True):
            for values in zip(*batch.values(), strict=True):
                tree = SearchTree(**dict(zip(batch, values, strict=True)))
                trees[game, tree.step] = tree
    return [trees[row] for row in rows] if shape else trees[rows[0]]


def search_trees(
    source: StrPath | None,
    agent: AnyPolicy | None = None,
    *,
    config: str | None = None,
    split: str | None = None,
    rows: Sequence[int] | np.ndarray | None = None,
    simulations: int | None = None,
    hidden_states: bool = False,
    workers: int | None = None,
) -> datasets.Dataset:
    """Search from a split's rows, and return a `Dataset` on disk with a tree in each row.

    Its columns are the fields of `SearchTree`. Its files lie in the cache until that is cleared;
    `save_to_disk` keeps them elsewhere.

    Args:
        source, agent, simulations: As for `search_tree`. Imported data needs an `agent`.
        config, split: By default, the dataset's default config and `train`.
        rows: Search only from the rows at these indices, and return them in this order.
        hidden_states: Include every node's hidden state, at 11 KB a node.
        workers: The number of processes. By default, one for each core and at most four, unless
            the work is too small to gain from them.
    """
    if isinstance(source, datasets.Dataset):
        raise UsageError("source must be a dataset folder or a Hub id. Choose rows with `rows`.")
    if workers is not None:
        check_count("workers", workers, 1, MAX_WORKERS)
    games = open_games(source, config=config, split=split)
    steps, places = _steps_by_game(games, _row_indices(games, rows))
    searchers = _searchers(steps, agent, simulations)
    pieces, nodes = [], 0
    for game, own in steps.items():
        count = len(own) * tree_size(searchers[game.id])
        parts = min(len(own), -(-count // _NODES_PER_JOB))
        pieces += [(game, part) for part in np.array_split(own, parts)]
        nodes += count
    workers = workers or min(default_workers(), max(1, nodes // (2 * _NODES_PER_JOB)))

    scratch = writable(cache_dir() / "trees") / f".{uuid.uuid4().hex}.partial"
    _check_space(scratch.parent, nodes * (_NODE_BYTES + bool(hidden_states) * _HIDDEN_BYTES))
    jobs = [(scratch / f"{number}.arrow", *piece) for number, piece in enumerate(pieces)]
    scratch.mkdir()
    try:
        hashes = {}
        with (
            progress_bar("Searching", sum(map(len, steps.values())), "row") as bar,
            closing(run_jobs(_TreeWriter, (searchers, hidden_states), jobs, workers)) as results,
        ):
            for path, sha256, count in results:
                hashes[path] = sha256
                bar.update(count)
        name = f"{len(places):,} tree(s): config {games.config}, {games[0].split}"
        (scratch / NAME_FILE).write_text(name, encoding="utf-8")
        # Named by its content, so that a repeated call takes no more room and none finds old trees.
        folder = scratch.with_name(digest(*(hashes[path] for path, _, _ in jobs))[:32])
        with build_lock(folder):
            if not folder.exists():
                move(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    files = [datasets.Dataset.from_file(str(folder / path.name)) for path, _, _ in jobs]
    trees = datasets.concatenate_datasets(files, split=datasets.NamedSplit(games[0].split))
    return trees if np.array_equal(places, np.arange(len(trees))) else trees.select(places)


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"These trees take {needed / 1e9:,.1f} GB, but {folder} has {free / 1e9:,.1f} GB free. "
            "Ask for fewer `rows` or no `hidden_states`, or set PONG_MCTS_CACHE to a larger disk."
        )


class _TreeWriter:
    """Writes the trees of some steps of a game to an Arrow file, one batch at a time."""

    def __init__(self, searchers: dict[int, Agent], hidden_states: bool) -> None:
        self._searchers, self._hidden_states = searchers, hidden_states

    def __call__(self, job: tuple[Path, Game, np.ndarray]) -> tuple[Path, str, int]:
        """The file's path, its hash and its number of rows."""
        path, game, steps = job
        names = [name for name in _FEATURES if self._hidden_states or name != "hidden_states"]
        fields = datasets.Features({name: _FEATURES[name] for name in names}).arrow_schema
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, fields) as writer:
            for batch in _trees(self._searchers[game.id], game, steps, self._hidden_states):
                batch["priors"] = batch["priors"].astype(np.float32)
                arrays = [schema.to_arrow(np.asarray(batch[each.name]), each) for each in fields]
                writer.write_table(pa.table(arrays, schema=fields))
        return path, sha256_file(path), len(steps)


def _row_indices(games: Games, rows: Sequence[int] | np.ndarray | None) -> np.ndarray:
    """`rows` as indices into all the games' steps; every index for `None`."""
    if rows is None:
        return np.arange(games.steps)
    ends = as_array([rows[0], rows[-1]] if isinstance(rows, range) and rows else rows)
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iu":
        raise UsageError(f"rows must be a list of one or more row indices, got {rows!r:.80}.")
    for index in ends.min(), ends.max():
        check_count("An index in `rows`", int(index), 0, games.steps - 1)
    return as_array(rows).astype(np.int64)


def _steps_by_game(games: Games, indices: np.ndarray) -> tuple[dict[Game, np.ndarray], np.ndarray]:
    """Each game's distinct steps among `indices` in order, and each index's place among those."""
    distinct, places = np.unique(indices, return_inverse=True)
    firsts = np.cumsum([0, *(game.length for game in games[:-1])])
    parts = zip(games, firsts, np.split(distinct, distinct.searchsorted(firsts[1:])), strict=True)
    return {game: own - first for game, first, own in parts if len(own)}, places


def _searchers(
    games: Collection[Game], agent: AnyPolicy | None, simulations: int | None
) -> dict[int, Agent]:
    """The agent that searches in each game, by the game's id."""
    if agent is None:
        kinds = {
            game: (log.agent, log.search and log.search.simulations) if (log := game.log) else None
            for game in games
        }
        one_of_each = {kind: game for game, kind in reversed(kinds.items())}
        players = {kind: player_of(game, simulations) for kind, game in one_of_each.items()}
        return {game.id: players[kind] for game, kind in kinds.items()}
    searcher = open_agent(agent, simulations=simulations)
    if searcher.world_model is None:
        raise UsageError(
            f"The agent {searcher.name!r:.80} has no world model of ours, so it has no search "
            "tree. Use `expert`, `self-taught`, `medium` or a run that trained a world model."
        )
    return {game.id: searcher for game in games}


def player_of(game: Game, simulations: int | None = None) -> Agent:
    """The searching agent that played `game`; by default, with the simulations that it had."""
    if (log := game.log) is None or log.search is None or not log.search.simulations:
        raise DataError(f"Game {game.id} has no search results, and so no trees. {_WAY_OUT}")
    if game.weights is None:
        raise DataError(f"Game {game.id} has no trees: {why_no_weights(game)}. {_WAY_OUT}")
    agent = open_agent(game.weights)
    if agent.sha256 != log.agent:
        raise CheckpointError(
            f"{game.weights} is not the agent that played game {game.id}, whose SHA-256 is "
            f"{log.agent}. Build or copy the dataset again."
        )
    return agent.with_simulations(log.search.simulations if simulations is None else simulations)


def why_no_weights(game: Game) -> str:
    learned = game.log is not None and game.log.created_at_steps is not None
    return f"the weights that played it {'changed as it learned' if learned else 'were not kept'}"


def _trees(
    agent: Agent, game: Game, steps: np.ndarray, hidden_states: bool
) -> Iterator[dict[str, Any]]:
    """The fields of `SearchTree` at the sorted `steps`, for a batch of steps at a time."""
    for found, _, decision in follow(agent, game, steps):
        tree = decision.tree
        assert tree is not None and decision.hidden_states is not None
        parents, actions = edges(tree)
        batch = {
            "episode_id": [game.id] * len(found),
            "step": found.tolist(),
            "chosen_action": decision.probabilities.argmax(1).tolist(),
            "action_values": root_action_values(tree),
            "visit_counts": root_visits(tree),
            "parents": parents,
            "actions": actions,
            "visits": tree.visits,
            "values": tree.value_sums / tree.visits,
            "rewards": tree.rewards,
            "discounts": tree.discounts,
            "priors": tree.priors,
        }
        if hidden_states:
            batch["hidden_states"] = decision.hidden_states()
        yield batch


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
    wanted = _row_indices(games, rows)
    # A config has a place for hidden states even where its own player had none.
    columns = CONFIGS[games.config].columns if games.config in CONFIGS else games.columns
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

    (steps, places), parts = _steps_by_game(games, wanted), []
    with progress_bar("Labelling", sum(map(len, steps.values())), "row") as bar:
        for game in steps:
            for found in follow(searcher, game, steps[game]):
                parts.append(_labels(found, model))
                bar.update(len(found.steps))
    labels = _as_dataset(parts)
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
def _labels(found: Followed, model: WorldModel | None) -> Chunk:
    """A batch's new columns, with the types and the precision of a collected dataset's."""
    if (search := found.decision.search) is None:
        raise UsageError(
            "The agent searched at some steps and not at others. It must search at every step."
        )
    columns = {
        "visit_counts": search.visit_counts,
        "root_value": search.root_values.astype(np.float16),
        "search_path": schema.to_column("search_path", search.lines),
        "prior": search.prior,  # A hand-made result may lack this and the next.
        "action_values": search.action_values,
    }
    if model is not None:
        columns["hidden_state"] = to_hidden_states(model.represent(found.stacks).cells).numpy()
    return {
        name: values.astype(schema.COLUMNS[name].dtype, copy=False)
        for name, values in columns.items()
        if values is not None
    }


def _as_dataset(parts: list[Chunk]) -> datasets.Dataset:
    fields = schema.features_of(parts[0]).arrow_schema
    width = schema.path_width(max(part["search_path"].shape[1] for part in parts))
    columns = [[schema.to_arrow(part[each.name], each, width) for part in parts] for each in fields]
    table = pa.table([*map(pa.chunked_array, columns)], schema=fields)
    # Without a fingerprint, `datasets` would hash the whole table to make one.
    return datasets.Dataset(table, fingerprint=uuid.uuid4().hex)
