"""`make_loader`, which cuts a frame store's games into windows, and the `Loader` of batches."""

import math
import pickle
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from multiprocessing import get_all_start_methods
from typing import Any, Generic, Protocol, Self, TypeVar, cast

import numpy as np
import torch
import torch.utils.data

from pong_mcts.batching.batch import (
    DISCOUNT,
    Batch,
    Returns,
    assemble,
    check_batch_bytes,
    is_mps,
    player_discount,
    step_bytes,
)
from pong_mcts.batching.frame_store import FrameStore, usual_columns
from pong_mcts.dataset.games import CHECK_GAMES, Games, Sources, open_games
from pong_mcts.dataset.load import check_build_workers, on_disk
from pong_mcts.dataset.schema import END_FLAGS
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import (
    UsageError,
    check_choice,
    check_count,
    check_format_version,
)
from pong_mcts.migrations import cannot_be_compared, is_earlier_hash_of
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS

MAX_WINDOW = 100_000

Made = TypeVar("Made", covariant=True)
Read = Callable[[np.ndarray], Any]  # From the numbers of some samples to their batch.


class WindowIndex:
    """Numbers the windows of games of some `lengths`, without listing them."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, window: int, stride: int) -> None:
        self._lengths = lengths = np.asarray(lengths)
        self.window, self._stride = int(window), int(stride)
        # A game's windows stop with the first that reaches its end.
        to_reach_end = 1 + -(-np.maximum(lengths - window, 0) // stride)
        counts = np.minimum(to_reach_end, -(-lengths // stride))
        self._firsts = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, numbers: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For windows `numbers`: the game's index, the first step, and the step after the last."""
        games = self._firsts.searchsorted(numbers, side="right") - 1
        firsts = (numbers - self._firsts[games]) * self._stride
        return games, firsts, np.minimum(firsts + self.window, self._lengths[games])


def _returns_of(games: Games, store: FrameStore, returns: Returns) -> dict[str, np.ndarray]:
    """The columns that follow from the rewards of whole games, for each row of their store."""
    if "reward" not in store.columns:
        return {}
    points = store.all_points(returns.stop_at_points)
    known = {} if points is None else {"point": points}
    columns = store.columns | known
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(columns["reward"]), np.float32))
    sources = {game.offset: game.source for game in games}  # One for each that was joined.
    has_values = "root_value" in columns
    discounts = {at: player_discount(one if has_values else None) for at, one in sources.items()}
    for game, (first, end) in zip(games, store.bounds.tolist(), strict=True):
        steps = {name: column[first:end] for name, column in columns.items()}
        sums["return_to_go"][first:end] = steps["reward"][::-1].cumsum()[::-1]
        for name, values in returns.of(steps, discounts[game.offset]).items():
            sums[name][first:end] = values
    if {*END_FLAGS} <= columns.keys() and not store.ended.all():
        say(f"{(~store.ended).sum()} game(s) stop short of their end, so returns are partial.")
    return {**known, **sums}


class Reader(Protocol[Made]):
    """Calling it with the numbers of some windows or steps of its `index` gives their batch."""

    store: FrameStore
    index: WindowIndex

    def __call__(self, numbers: np.ndarray) -> Made: ...


@dataclass
class _WindowReader:
    """Reads numbered windows of a store's games. Most fields are `make_loader`'s arguments.

    Attributes:
        derived: Columns to give beside the store's own.
    """

    store: FrameStore
    index: WindowIndex
    derived: dict[str, np.ndarray]
    burn_in: int
    frame_stack: int
    cropped: bool
    share_frames: bool

    def __call__(self, numbers: np.ndarray) -> Batch:
        games, firsts, ends = (part[:, None] for part in self.index.locate(numbers))
        begins = np.maximum(firsts - self.burn_in, 0)
        steps = begins + np.arange(self.burn_in + self.index.window)
        rows, padding = self.store.bounds[games, 0] + steps, steps >= ends
        if self.share_frames and not padding.any():  # A padded step's stack is all zeros.
            # All of a window's stacks are views of the one long stack at its last step.
            shown = stack_rows(rows[:, -1], steps[:, -1], rows.shape[1] + self.frame_stack - 1)
            frames = torch.from_numpy(self.store.frames(shown, self.cropped))
            stacks = frames.unfold(1, self.frame_stack, 1).movedim(-1, 2)
        else:
            shown = np.where(padding[..., None], -1, stack_rows(rows, steps, self.frame_stack))
            stacks = torch.from_numpy(self.store.frames(shown, self.cropped))

        def take(sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            taken = {name: column.take(rows, 0, mode="clip") for name, column in sources.items()}
            for column in taken.values():
                column[padding] = 0
            return taken

        columns, extra = take(self.store.columns | self.derived), take(self.store.extra)
        columns.setdefault("step", np.where(padding, 0, steps))
        self.store.release_memory()
        labelled = (steps >= firsts) & ~padding
        return assemble(stacks, columns, (ends - begins)[:, 0], labelled, extra)


@dataclass(frozen=True)
class Sampling:
    """Which samples make up each batch of this rank. The fields are `make_loader`'s arguments."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, 0)
        if (self.rank is None) != (self.world_size is None):
            raise UsageError("Give both rank and world_size, or neither.")
        if self.world_size is not None:
            check_count("world_size", self.world_size)
            check_count("rank", self.rank, 0, self.world_size - 1)

    def rank_and_size(self) -> tuple[int, int]:
        """Looked up late: Lightning and others set up their ranks after the loader is made."""
        if self.rank is not None and self.world_size is not None:
            return int(self.rank), int(self.world_size)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def cuts(self, total: int) -> np.ndarray:
        """Where this rank's share of `total` samples is cut. All ranks get equally many batches."""
        (rank, ranks), size = self.rank_and_size(), int(self.batch_size)
        if self.drop_last and total >= size * ranks:
            return np.arange(total // (size * ranks) + 1) * size
        count = math.ceil(total / (ranks * size))
        if self.drop_last or total < ranks:
            raise UsageError(
                f"This data has fewer windows ({total}) than one batch for each of {ranks} "
                "rank(s) needs. Use more games, a smaller batch, shorter windows or fewer ranks."
            )
        if total // ranks < count:
            raise UsageError(
                f"{ranks} ranks cannot share {total} windows in equally many batches of one, and "
                "would wait for each other. Pass drop_last=True, or a larger batch_size."
            )
        # Shares differ by at most one window. A rank that would be a batch short splits its last.
        share = len(range(rank, total, ranks))
        return np.minimum(np.arange(count + 1) * size, share - np.arange(count, -1, -1))

    def batches(self, total: int, epoch: int, skip: int) -> Iterator[np.ndarray]:
        """The samples' numbers in each batch of `epoch`, after the first `skip` batches."""
        order, (rank, ranks) = np.arange(total), self.rank_and_size()
        if self.shuffle:
            np.random.default_rng([int(self.seed), epoch]).shuffle(order)
        return (order[rank::ranks][first:end] for first, end in pairwise(self.cuts(total)[skip:]))


@dataclass(frozen=True)
class Workers:
    """What reads the batches: threads, unless a multiprocessing `context` is given.

    Processes answer through pipes. So neither needs shared memory, of which a container may have
    less than one batch.
    """

    count: int
    pin_memory: bool
    context: Any

    def __post_init__(self) -> None:
        check_count("num_workers", self.count, 0, MAX_WORKERS)
        if isinstance(self.context, str):
            check_choice("multiprocessing_context", self.context, get_all_start_methods())

    def map(self, read: Read, jobs: Iterable[np.ndarray]) -> Iterator[Any]:
        """`read` of each job, in order."""
        pin = self.pin_memory and torch.accelerator.is_available() and not is_mps()
        if self.pin_memory and not pin:
            warnings.warn("pin_memory needs an accelerator other than MPS.", stacklevel=2)

        def finish(batch: Any) -> Any:
            return batch.pin_memory() if pin else batch

        if not self.count:
            return (finish(read(job)) for job in jobs)
        if self.context is None:
            return _in_threads(lambda job: finish(read(job)), jobs, self.count)
        sent = torch.utils.data.DataLoader(
            cast(Any, list(jobs)),
            batch_size=None,
            collate_fn=partial(_pickled, read),
            generator=torch.Generator(),  # Or it would draw from the caller's random stream.
            num_workers=self.count,
            multiprocessing_context=self.context,
        )
        return (finish(pickle.loads(data)) for data in sent)


def _pickled(read: Read, job: Any) -> bytes:
    return pickle.dumps(read(job))


def _in_threads(read: Read, jobs: Iterable[np.ndarray], count: int) -> Iterator[Any]:
    threads, waiting = ThreadPoolExecutor(count), deque[Future[Any]]()
    try:
        for job in jobs:
            waiting.append(threads.submit(read, job))
            if len(waiting) > count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class Loader(Generic[Made]):
    """An iterable of batches. Each `iter` is one epoch, shuffled by the seed and its number.

    Attributes:
        episode_ids: The games that it covers.
        games: The same games as objects, with the columns that every batch of them has.
        samples: The number of its windows or transitions, over all ranks.
        store: The frame store behind it.
    """

    def __init__(
        self, games: Games, reader: Reader[Made], sampling: Sampling, workers: Workers, **sizes: int
    ) -> None:
        self.store, self.episode_ids, self.samples = reader.store, games.ids, len(reader.index)
        self.batch_size, self.games = int(sampling.batch_size), games.only(usual_columns(games))
        self._reader, self._sampling, self._workers = reader, sampling, workers
        # What a saved state must match.
        self._settings: dict[str, Any] = {
            "data": f"games-{self.games.key}",
            "batch_size": self.batch_size,
            **{name: int(value) for name, value in sizes.items()},
            "shuffle": bool(sampling.shuffle),
            "seed": int(sampling.seed),
        }
        self._epoch, self._taken, self._started = 0, 0, False
        sampling.cuts(self.samples)  # Refuses too few samples now, and not at the first batch.

    def has_data(self, saved: object) -> bool:
        """Whether `saved`, the entry `data` of a state dict, stands for this loader's data.

        If it is a hash of files that were built from the bundled release, and the cache no longer
        has them, they are built again.
        """
        if not isinstance(saved, str) or saved.startswith("games-"):
            return bool(saved == self._settings["data"])
        if cannot_be_compared(saved, self.games):
            say(
                "The data's files are newer than this run, so their hash cannot show whether they "
                "hold the games that it began with. Going on as if they do."
            )
            return True
        columns = {*self.store.columns, *self.store.extra}
        return is_earlier_hash_of(saved, self.games, columns, TASKS, on_disk)

    def __len__(self) -> int:
        return len(self._sampling.cuts(self.samples)) - 1

    def __iter__(self) -> Iterator[Made]:
        # A generator, so that an epoch begins at its first batch: Lightning calls `iter` early.
        if check := CHECK_GAMES.get():
            check(self.games)
        if self._started:
            self._epoch, self._taken = self._epoch + 1, 0
        self._started, epoch = True, self._epoch
        jobs = self._sampling.batches(self.samples, epoch, self._taken)
        for batch in self._workers.map(self._reader, jobs):
            self._taken += epoch == self._epoch
            yield batch

    @property
    def sampler(self) -> Self:
        """The loader itself, for loops that call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` that epoch. A position that was restored within it is kept."""
        check_count("epoch", epoch, 0)
        if self._started or epoch != self._epoch:
            self._epoch, self._taken, self._started = int(epoch), 0, False

    def seek(self, batches: int) -> None:
        """Make the next `iter` continue after this many batches, counted over all epochs."""
        check_count("batches", batches, 0)
        self._epoch, self._taken = divmod(int(batches), len(self))
        self._started = False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as plain JSON types."""
        state = {"batches": self._epoch * len(self) + self._taken, **self._settings}
        state["format_version"] = FORMAT_VERSIONS["loader state"]
        state["world_size"] = self._sampling.rank_and_size()[1]
        return state | ({"drop_last": True} if self._sampling.drop_last else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` give the rest of the saved epoch. `num_workers` may differ.

        With Lightning's `max_steps`, resuming from the end of an epoch cuts the next epoch short.
        """
        check_format_version("loader state", state.get("format_version", 1), "The saved state")
        own = self.state_dict()
        names = [name for name in (*own, "drop_last") if name not in ("batches", "format_version")]
        odd = dict.fromkeys(name for name in names if state.get(name) != own.get(name))
        if odd and not (list(odd) == ["data"] and self.has_data(state.get("data"))):
            hint = " If the same games were built again, use `seek(state['batches'])`."
            raise UsageError(
                f"The saved state is from a loader with another {', '.join(odd)}."
                + hint * (list(odd) == ["data"])
            )
        self.seek(state.get("batches", -1))


def as_names(columns: Iterable[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(() if columns is None else columns)


def make_loader(
    source: Sources = None,
    *,
    config: str | None = None,
    split: str | None = None,
    task: str | None = None,
    batch_size: int,
    window: int,
    frame_stack: int = 1,
    episodes: Iterable[int] | None = None,
    hidden_states: bool = False,
    columns: Iterable[str] = (),
    shuffle: bool = True,
    seed: int = 0,
    num_workers: int = 0,
    burn_in: int = 0,
    stride: int | None = None,
    discount: float = DISCOUNT,
    stop_at_points: bool = False,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    pin_memory: bool = False,
    multiprocessing_context: str | None = None,
    revision: str | None = None,
    cropped: bool = False,
    build_workers: int | None = None,
    root_discount: float | None = None,
    share_frames: bool = False,
) -> Loader[Batch]:
    """Load batches of windows, each of consecutive steps from one game.

    By default, an epoch covers each step once.

    Args:
        source: A dataset folder, a Hub id, an unshuffled `datasets.Dataset`, or `None` for the
            bundled release. A list of sources or of `(source, config)` pairs is read as one
            dataset, and `n` million is added to the episode ids of its entry `n`. A batch has only
            the columns that all entries share.
        config, split: By default, `default` (or else the dataset's first config) and `train`.
        task: A benchmark task's name, for its games and only the columns that it offers. Its
            splits are `train` and `validation`.
        window: The number of labelled steps in a window. A game's last window is padded.
        frame_stack: The number of frames at each step. A game's first frame is repeated.
        episodes: The ids of the games to use; all if left out.
        columns: Extra columns of numbers, including your own, for `batch.columns`.
        num_workers: The number of threads that read ahead. With `multiprocessing_context`, they
            are processes.
        burn_in: Put up to this many earlier steps before each window, without labels, to warm up
            a recurrent state. Then `T = burn_in + window`.
        stride: Steps from one window's start to the next; `window` if left out.
        discount, stop_at_points: For `labels.scores`, which are summed to the end of the game,
            or to the next point. Points are read from the frames, so the rewards may be shaped.
        drop_last: Drop the windows that do not fill a last batch on every rank.
        rank, world_size: Select this process's share. By default, from `torch.distributed`.
            Every rank gets the same number of batches.
        revision: A branch, tag or commit of a Hub id.
        cropped: Give each frame as the uint8 `[72, 96]` crop that the bundled networks read: one
            colour channel of the playing area. It is a quarter of the size, and faster to load.
        build_workers: Processes that replay the bundled release's games on first use; one for
            each core, up to four, if left out.
        root_discount: The discount of the search that gave `root_value`, for `labels.advantages`.
            It is known for the release's rows and for a folder's player. For other rows, it is
            the expert's 0.995 if left out.
        share_frames: Let neighbouring stacks be views of the same frames. That loads faster, but
            writing to one stack then changes others.
    """
    stride = window if stride is None else stride
    for name, size in {"window": window, "stride": stride, "frame_stack": frame_stack}.items():
        check_count(name, size, 1, MAX_WINDOW)
    check_count("burn_in", burn_in, 0, MAX_WINDOW)
    check_build_workers(build_workers)
    returns = Returns(discount, stop_at_points, root_discount)
    sampling = Sampling(batch_size, shuffle, seed, drop_last, rank, world_size)
    workers = Workers(num_workers, pin_memory, multiprocessing_context)
    extra = as_names(columns)
    needed = extra + ["hidden_state"] * bool(hidden_states)
    games = open_games(
        source,
        config=config,
        split=split,
        task=task,
        revision=revision,
        episodes=episodes,
        columns=needed,
    )
    index = WindowIndex([game.length for game in games], window, stride)
    steps = min(int(batch_size), len(index)) * int(burn_in + window)
    size = steps * step_bytes(frame_stack, "hidden_state" in needed, cropped)
    check_batch_bytes(size, "Use a smaller batch_size, window, burn_in or frame_stack.")
    store = FrameStore(games, bool(hidden_states), extra, build_workers)
    derived = _returns_of(games, store, returns)
    reader = _WindowReader(store, index, derived, burn_in, frame_stack, cropped, share_frames)
    return Loader(games, reader, sampling, workers, window=window, stride=stride)
