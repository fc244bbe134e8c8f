"""`make_loader`: shuffled windows from the frame store."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import datasets
import numpy as np
import torch
import torch.utils.data

from pong_mcts.batching.batch import DISCOUNT, Batch, assemble
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.tables import DatasetTables, ParquetTables, Tables
from pong_mcts.batching.windows import MAX_WINDOW, WindowIndex, check_has_games
from pong_mcts.dataset.configs import without_hidden_states
from pong_mcts.dataset.manifest import is_imported
from pong_mcts.dataset.source import open_source
from pong_mcts.errors import UsageError, check_count, check_fraction
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FRAME_SHAPE

MAX_BATCH_BYTES = 8 * 2**30


class _Reader(torch.utils.data.Dataset[Batch]):
    """From window numbers to a batch. This is what workers hold."""

    def __init__(
        self,
        store: FrameStore,
        index: WindowIndex,
        scores: np.ndarray | None,
        sizes: tuple[int, int, int],
    ) -> None:
        self.store, self.index, self._scores = store, index, scores
        self._burn_in, self._window, self._stack = sizes

    def __getitem__(self, numbers: np.ndarray) -> Batch:
        starts, firsts, ends = (part[:, None] for part in self.index.locate(numbers))
        begins = np.maximum(firsts - self._burn_in, starts)
        # Each frame is decoded once; the stacks are a sliding view over them.
        reach = begins + np.arange(1 - self._stack, self._burn_in + self._window)
        frames = self.store.frames(np.where(reach < ends, np.maximum(reach, starts), -1))
        stacks = torch.from_numpy(frames).unfold(1, self._stack, 1).movedim(-1, 2)

        rows = reach[:, self._stack - 1 :]
        padding = rows >= ends
        sources = self.store.columns | ({} if self._scores is None else {"score": self._scores})
        columns = {name: column.take(rows, 0, mode="clip") for name, column in sources.items()}
        for column in columns.values():
            column[padding] = 0
        return assemble(stacks, columns, (ends - begins)[:, 0], (rows >= firsts) & ~padding)


class Loader:
    """Batches of windows. Each `iter` starts a new pass, in an order set by the seed and the pass.

    Attributes:
        episode_ids: The games that it covers.
        store: The frame store behind it.
    """

    def __init__(
        self,
        reader: _Reader,
        episode_ids: list[int],
        settings: dict[str, Any],
        rank: int,
        worker_options: dict[str, Any],
    ) -> None:
        self.store, self.episode_ids = reader.store, episode_ids
        self._reader, self._settings, self._rank = reader, settings, rank
        self._worker_options = worker_options
        self._pass, self._taken, self._started = 0, 0, False

        # Ranks must take equally many steps. Their shares differ by at most one window, so a
        # rank that would be a batch short splits its last one.
        size, ranks, windows = settings["batch_size"], settings["world_size"], len(reader.index)
        share = len(range(rank, windows, ranks))
        count = min(math.ceil(math.ceil(windows / ranks) / size), share)
        self._cuts = np.minimum(np.arange(count + 1) * size, share - np.arange(count, -1, -1))

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __iter__(self) -> Iterator[Batch]:
        if self._started:
            self._pass, self._taken = self._pass + 1, 0
        self._started = True
        order = np.arange(len(self._reader.index))
        if self._settings["shuffle"]:
            np.random.default_rng([self._settings["seed"], self._pass]).shuffle(order)
        order = order[self._rank :: self._settings["world_size"]]
        batches = torch.utils.data.DataLoader(
            self._reader,
            batch_size=None,
            sampler=(order[first:end] for first, end in pairwise(self._cuts[self._taken :])),
            generator=torch.Generator(),  # Or it would draw from the caller's random stream.
            **self._worker_options,
        )
        return self._counted(batches, self._pass)

    def _counted(self, batches: Iterable[Batch], pass_: int) -> Iterator[Batch]:
        for batch in batches:
            self._taken += pass_ == self._pass
            yield batch

    def seek(self, batches: int) -> None:
        """Make the next `iter` go on after this many batches, counted over all passes."""
        check_count("batches", batches, 0)
        self._pass, self._taken = divmod(batches, max(len(self), 1))
        self._started = False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON types."""
        return {"batches": self._pass * len(self) + self._taken, **self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` give the rest of the saved pass. Workers may differ in number."""
        if odd := [name for name, value in self._settings.items() if state.get(name) != value]:
            raise UsageError(f"The saved state is from a loader with another {', '.join(odd)}.")
        self.seek(state["batches"])


def make_loader(
    source: StrPath | datasets.Dataset | None = None,
    *,
    config: str = "default",
    split: str = "train",
    batch_size: int,
    window: int,
    frame_stack: int = 1,
    episodes: Iterable[int] | None = None,
    hidden_states: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    num_workers: int = 0,
    burn_in: int = 0,
    stride: int | None = None,
    discount: float = DISCOUNT,
    stop_at_points: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    pin_memory: bool = False,
    multiprocessing_context: str | None = None,
) -> Loader:
    """Batches of windows that stay inside a game. By default a pass covers each step once.

    Args:
        source: A dataset folder, a Hub id, an unshuffled `datasets.Dataset`, or `None` for the
            bundled release.
        window: Labelled steps in a window. A game's last window is padded.
        frame_stack: Frames at each step. They reach back before the window, not before the game.
        episodes: The ids of the games to use; all if left out.
        burn_in: Up to this many earlier steps come first, without labels: `T = burn_in + window`.
        stride: Steps from one window's start to the next; `window` if left out.
        discount, stop_at_points: For the scores, which count to the end of the game.
        rank, world_size: This process's share; from `torch.distributed` if that is set up.
        pin_memory, multiprocessing_context: As for a `DataLoader`.
    """
    check_count("batch_size", batch_size)
    check_count("window", window, 1, MAX_WINDOW)
    check_count("stride", window if stride is None else stride, 1, MAX_WINDOW)
    check_count("frame_stack", frame_stack, 1, MAX_WINDOW)
    check_count("burn_in", burn_in, 0, MAX_WINDOW)
    check_count("seed", seed, 0)
    check_count("num_workers", num_workers, 0, MAX_WORKERS)
    check_fraction("discount", discount)
    rank, world_size = _share(rank, world_size)

    store = FrameStore(_tables(source, config, split, hidden_states), hidden_states)
    ids, bounds = _select(store, episodes)
    index = WindowIndex(bounds, window, stride)
    frames = min(batch_size, len(index)) * (burn_in + window + frame_stack - 1)
    if frames * math.prod(FRAME_SHAPE) > MAX_BATCH_BYTES:
        raise UsageError(
            f"A batch would hold {frames:,} frames, past the limit of 8 GiB. "
            "Use a smaller batch_size or window."
        )
    scores = None
    if (rewards := store.columns.get("reward")) is not None:
        scores = np.zeros(len(rewards), np.float32)
        for first, end in bounds:
            scores[first:end] = returns_to_go(rewards[first:end], discount, stop_at_points)

    settings = {
        "data": hashlib.sha256(repr((store.key, ids)).encode()).hexdigest(),
        "batch_size": int(batch_size),
        "window": int(window),
        "stride": int(stride or window),
        "shuffle": bool(shuffle),
        "seed": int(seed),
        "world_size": int(world_size),
    }
    worker_options = {
        "num_workers": num_workers,
        "pin_memory": pin_memory,
        "multiprocessing_context": multiprocessing_context if num_workers else None,
    }
    reader = _Reader(store, index, scores, (burn_in, window, frame_stack))
    return Loader(reader, ids, settings, rank, worker_options)


def _tables(source: Any, config: str, split: str, hidden_states: bool) -> Tables:
    if isinstance(source, datasets.Dataset):
        check_has_games(source.column_names)
        return DatasetTables(source)
    if not (source is None or isinstance(source, str | os.PathLike)):
        raise UsageError(
            "source must be a dataset folder, a Hub id or one unstreamed split, "
            f"got {type(source).__name__}."
        )
    if source is None and not hidden_states:  # Or it would build gigabytes that go unread.
        config = without_hidden_states(config)
    found = open_source(source, config, split)
    tables = ParquetTables([found.path(name) for name in found.file_names(config, split)])
    if is_imported(found.manifest) and "episode_id" not in tables.columns:
        say("This data's game boundaries are unknown, so windows and stacks may cross games.")
    else:
        check_has_games(tables.columns)
    return tables


def _share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1
    if rank is None or world_size is None:
        raise UsageError("Give both rank and world_size, or neither.")
    check_count("world_size", world_size)
    check_count("rank", rank, 0, world_size - 1)
    return rank, world_size


def _select(store: FrameStore, episodes: Any) -> tuple[list[int], np.ndarray]:
    """The chosen games' ids and bounds, in the dataset's order."""
    ids = store.episode_ids
    if episodes is None:
        return ids.tolist(), store.bounds
    if not isinstance(episodes, Iterable):
        raise UsageError(f"episodes must be a list of episode ids, got {episodes!r}.")
    wanted = np.asarray(list(episodes))
    if len(wanted) == 0:
        raise UsageError("episodes is empty. Give some episode ids, or None for all.")
    if unknown := [item for item in wanted.tolist() if item not in ids]:
        raise UsageError(
            f"Unknown episode ids {unknown[:10]}. This split has {len(ids)} games: "
            f"{ids[:10].tolist()}{' and more' if len(ids) > 10 else ''}."
        )
    chosen = np.isin(ids, wanted)
    return ids[chosen].tolist(), store.bounds[chosen]
