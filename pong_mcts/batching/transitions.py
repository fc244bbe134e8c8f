"""`make_transitions`: shuffled single steps, as Q-learning takes them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from torch import Tensor

from pong_mcts.batching.batch import (
    DISCOUNT,
    TensorMapping,
    also_from_mapping,
    check_batch_bytes,
    step_bytes,
)
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.loader import Loader, Sampling, WindowIndex, Workers, as_names
from pong_mcts.dataset.games import Games, Sources, open_games
from pong_mcts.dataset.load import check_build_workers
from pong_mcts.dataset.schema import from_arrow, to_column, to_frame
from pong_mcts.dataset.source import find_source
from pong_mcts.errors import DataError, UsageError, check_count, check_fraction
from pong_mcts.ops.losses import is_sequence
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.spec import COURT, FRAME_STACK, MAX_STEPS

_SUM_BYTES = 32  # What each of a transition's `n_step` steps takes while its rewards are summed.

FinalFrames: TypeAlias = StrPath | datasets.Dataset | None


@also_from_mapping
@dataclass(eq=False)
class Transitions(TensorMapping):
    """A batch of `B` transitions. The TD target is `rewards + discounts * next_value`.

    Attributes:
        observations, next_observations: uint8 `[B, frame_stack, 96, 96, 3]`, oldest first, or
            `[B, frame_stack, 72, 96]` if `cropped`.
        actions: int64 `[B]`.
        rewards: float32 `[B]`, the discounted sum over the steps taken: `n_step`, or fewer at the
            game's end and, with `stop_at_points`, at a point.
        discounts: float32 `[B]`. It is 0 after termination and after such a point, and not after
            truncation.
        terminated, truncated: bool `[B]`, whether the game ended that way within those steps.
        episode_ids, steps: int64 `[B]`, the game and the step of `observations`.
        columns: The extra columns that were asked for, each `[B, ...]`, of that first step.
    """

    observations: Tensor
    next_observations: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    terminated: Tensor
    truncated: Tensor
    episode_ids: Tensor
    steps: Tensor
    columns: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.actions.shape[0]


@dataclass
class _StepReader:
    """Reads numbered steps of a store's games. The fields are `make_transitions`'s arguments.

    Attributes:
        final_frames: For each game, the frame after its last row, or `None` if it is unknown.
    """

    store: FrameStore
    final_frames: list[Any]
    frame_stack: int
    n_step: int
    discount: float
    stop_at_points: bool
    cropped: bool
    share_frames: bool

    def __post_init__(self) -> None:
        store, (starts, self._ends) = self.store, self.store.bounds.T
        self._points = store.all_points(stop_at_points=True) if self.stop_at_points else None
        flags = store.columns.get("terminated")
        self._terminated = np.zeros(len(starts), bool) if flags is None else flags[self._ends - 1]
        unknown = np.array([frame is None for frame in self.final_frames])
        self._stops = self._ends - (unknown & ~self._terminated)  # After the last step to give.
        self.index = WindowIndex(self._stops - starts, window=1, stride=1)
        if unknown.any():
            say(
                f"{unknown.sum()} of {len(starts)} games have no final frame (see `final_frames`). "
                "Terminated games get a blank one, and the others lose their last step."
            )

    def __call__(self, numbers: np.ndarray) -> Transitions:
        games, steps, _ = self.index.locate(numbers)
        columns, stops, ahead = self.store.columns, self._stops[games], np.arange(self.n_step)
        rows = self.store.bounds[games, 0] + steps

        span = rows[:, None] + ahead
        taken, rewards = span < stops[:, None], columns["reward"].take(span, mode="clip")
        points = taken & (self._points is not None and self._points.take(span, mode="clip"))
        taken &= points.cumsum(axis=1) - points == 0
        counts = taken.sum(axis=1)
        over = rows + counts == stops
        terminated = over & self._terminated[games]
        discounts = self.discount**counts * ~(terminated | points.any(axis=1))
        sums = (np.where(taken, rewards, 0) * self.discount**ahead).sum(axis=1)

        stack, tensor = self.frame_stack, torch.from_numpy
        now, later = (
            stack_rows(rows, steps, stack),
            stack_rows(rows + counts, steps + counts, stack),
        )
        is_final = later[:, -1] == self._ends[games]
        later[is_final, -1] = -1
        if self.share_frames and self.n_step == 1:  # The stacks have all but one frame in common.
            both = self.store.frames(np.hstack([now, later[:, -1:]]), self.cropped)
            frames, following = both[:, :-1], both[:, 1:]
        else:  # The allocator reuses one large block, but hands two back to the system.
            frames, following = self.store.frames(np.stack([now, later]), self.cropped)
        for b in np.flatnonzero(is_final):
            if (frame := self.final_frames[games[b]]) is not None:
                following[b, -1] = to_frame(frame, "final_frame")[COURT if self.cropped else ...]

        extra = {name: tensor(values[rows]) for name, values in self.store.extra.items()}
        self.store.release_memory()
        return Transitions(
            observations=tensor(frames),
            next_observations=tensor(following),
            actions=tensor(columns["action"][rows]),
            rewards=tensor(sums.astype(np.float32)),
            discounts=tensor(discounts.astype(np.float32)),
            terminated=tensor(terminated),
            truncated=tensor(over & ~terminated),
            episode_ids=tensor(self.store.episode_ids[games]),
            steps=tensor(columns["step"][rows] if "step" in columns else steps),
            columns=extra,
        )


def make_transitions(
    source: Sources = None,
    *,
    config: str | None = None,
    split: str | None = None,
    task: str | None = None,
    batch_size: int,
    frame_stack: int = FRAME_STACK,
    n_step: int = 1,
    discount: float = DISCOUNT,
    stop_at_points: bool = False,
    episodes: Iterable[int] | None = None,
    columns: Iterable[str] = (),
    final_frames: FinalFrames | Sequence[FinalFrames] = None,
    shuffle: bool = True,
    seed: int = 0,
    num_workers: int = 0,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    pin_memory: bool = False,
    multiprocessing_context: str | None = None,
    revision: str | None = None,
    cropped: bool = False,
    build_workers: int | None = None,
    share_frames: bool = False,
) -> Loader[Transitions]:
    """Load batches of `Transitions`. An epoch gives each step once, including a game's last.

    The arguments that `make_loader` also has mean the same here.

    Args:
        n_step: The number of steps between `observations` and `next_observations`.
        stop_at_points: Treat a point as the end of an episode, as the expert's values do.
            Points are read from the frames, so the rewards may be shaped.
        final_frames: For a `datasets.Dataset`, whose rows lack the frame after a game's last
            step: the folder or Hub id that it came from, or its config `episodes`. For a list of
            sources, a list with an entry each.
    """
    check_count("frame_stack", frame_stack, 1, MAX_STEPS)
    check_count("n_step", n_step, 1, MAX_STEPS)
    check_fraction("discount", discount)
    check_build_workers(build_workers)
    sampling = Sampling(batch_size, shuffle, seed, drop_last, rank, world_size)
    workers = Workers(num_workers, pin_memory, multiprocessing_context)
    extra = as_names(columns)
    games = open_games(
        source,
        config=config,
        split=split,
        task=task,
        revision=revision,
        episodes=episodes,
        columns=extra,
    )
    if "reward" not in games.columns:
        raise DataError(f"Transitions need the column 'reward'; this data has {[*games.columns]}.")
    size = step_bytes(2 * frame_stack, "hidden_state" in extra, cropped) + _SUM_BYTES * int(n_step)
    way_out = "Use a smaller batch_size, frame_stack or n_step."
    check_batch_bytes(min(int(batch_size), games.steps) * size, way_out)
    store = FrameStore(games, extra=extra, workers=build_workers)
    finals = _final_frames(games, store, final_frames)
    reader = _StepReader(
        store, finals, frame_stack, n_step, float(discount), stop_at_points, cropped, share_frames
    )
    return Loader(games, reader, sampling, workers, transitions=len(reader.index))


def _final_frames(games: Games, store: FrameStore, given: Any) -> list[Any]:
    """Each game's final frame or `None`, from its log or from the argument `final_frames`."""
    samples = {game.offset: game for game in games.whole}.values()  # A game of each joined source.
    entries = [None] * len(samples) if given is None else given if is_sequence(given) else [given]
    if len(entries) != len(samples):
        raise UsageError(f"For {len(samples)} sources, final_frames must be a list of as many.")
    # If a game's last rows are missing, its final frame does not follow the rows that remain.
    ended = dict(compress(zip(games.ids, store.bounds, strict=True), store.ended))
    frames = {game.id: game.log.final_frame for game in games if game.log and game.id in ended}
    for sample, entry in zip(samples, entries, strict=True):
        if entry is not None and sample.config is not None:  # A loaded `Dataset` has no config.
            name = sample.source.name if sample.source else "The bundled release"
            raise UsageError(f"{name} has its own final frames. Leave it out of `final_frames`.")
        for episode, frame, length, actions in _endings(entry):
            if (episode := episode + sample.offset) not in ended:
                continue
            rows = {name: column[slice(*ended[episode])] for name, column in store.columns.items()}
            steps = rows.get("step", np.arange(len(rows["action"])))
            if length not in (None, steps[-1] + 1) or not (
                actions is None or np.array_equal(actions[steps], rows["action"])
            ):
                raise DataError(
                    f"Game {episode} of final_frames has other steps than the rows' game of "
                    "that id. Name the dataset that the rows came from."
                )
            frames[episode] = frame
    return [frames.get(game.id) for game in games]


def _endings(where: FinalFrames) -> Iterator[tuple[int, Any, int | None, np.ndarray | None]]:
    """Each game's id and final frame, and its length and actions if they are known."""
    if isinstance(where, datasets.Dataset):
        if not {"episode_id", "final_frame"} <= set(where.column_names):
            raise UsageError("As a Dataset, final_frames needs 'episode_id' and 'final_frame'.")
        for row in where.with_format("arrow"):
            frame = to_frame(from_arrow("final_frame", row["final_frame"])[0], "final_frame")
            length = to_column("length", row["length"])[0] if "length" in row.column_names else None
            yield int(to_column("episode_id", row["episode_id"])[0]), frame, length, None
    elif where is not None:
        for log in find_source(where).logs():
            yield log.plan.episode_id, log.final_frame, len(log), log.actions
