"""`make_transitions`: shuffled single steps, as Q-learning takes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from torch import Tensor

from pong_mcts.batching.batch import DISCOUNT, TensorMapping, also_from_mapping
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.loader import Loader, LoaderOptions, as_names, check_batch_frames
from pong_mcts.dataset.games import Games, Sources, open_games
from pong_mcts.dataset.schema import from_arrow, to_column, to_frame
from pong_mcts.dataset.source import find_source
from pong_mcts.dataset.tables import LoadedRows
from pong_mcts.errors import DataError, UsageError, check_count, check_fraction
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.spec import COURT, FRAME_STACK, MAX_STEPS

FinalFrames: TypeAlias = StrPath | datasets.Dataset | None


@also_from_mapping
@dataclass(eq=False)
class Transitions(TensorMapping):
    """A batch of `B` transitions. The TD target is `rewards + discounts * next_value`.

    Attributes:
        observations, next_observations: uint8 `[B, frame_stack, 96, 96, 3]`, oldest first, or
            `[B, frame_stack, 72, 96]` if `cropped`. They may share memory: clone before writing.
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


class _StepReader:
    """The steps of a store's games. The arguments are `make_transitions`'s."""

    def __init__(
        self,
        store: FrameStore,
        final_frames: Mapping[int, object],
        *,
        frame_stack: int,
        n_step: int,
        discount: float,
        stop_at_points: bool,
        cropped: bool,
    ) -> None:
        self.store, ids = store, store.episode_ids.tolist()
        self._points = store.points(stop_at_points=True) if stop_at_points else None
        self._stack, self._ahead = frame_stack, np.arange(n_step)
        self._discount, (self._starts, self._ends) = float(discount), store.bounds.T
        self._cropped = cropped
        flags = store.columns.get("terminated")
        self._terminated = np.zeros(len(ids), bool) if flags is None else flags[self._ends - 1]
        # If a game's last rows are missing, its final frame does not follow the rows that remain.
        ended = store.ends_its_game(self._ends - 1).tolist()
        self._finals = [
            final_frames.get(i) if end else None for i, end in zip(ids, ended, strict=True)
        ]
        unknown = np.array([frame is None for frame in self._finals])
        self._stops = self._ends - (unknown & ~self._terminated)  # After the last step to give.
        self._firsts = np.concatenate([[0], (self._stops - self._starts).cumsum()])
        if unknown.any():
            say(
                f"{unknown.sum()} of {len(ids)} games have no final frame (see `final_frames`). "
                "Terminated games get a blank one, and the others lose their last step."
            )

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __call__(self, numbers: np.ndarray) -> Transitions:
        games, columns = self._firsts.searchsorted(numbers, side="right") - 1, self.store.columns
        starts, stops = self._starts[games], self._stops[games]
        rows = starts + numbers - self._firsts[games]

        span = rows[:, None] + self._ahead
        taken, rewards = span < stops[:, None], columns["reward"].take(span, mode="clip")
        points = taken & (self._points is not None and self._points.take(span, mode="clip"))
        taken &= points.cumsum(axis=1) - points == 0
        counts = taken.sum(axis=1)
        over = rows + counts == stops
        terminated = over & self._terminated[games]
        discounts = self._discount**counts * ~(terminated | points.any(axis=1))
        sums = (np.where(taken, rewards, 0) * self._discount**self._ahead).sum(axis=1)

        # One step apart, the two stacks have all but one frame in common.
        later, new = rows + counts, self._stack if len(self._ahead) > 1 else 1
        following = stack_rows(later, later - starts, new)
        shown = np.hstack([stack_rows(rows, rows - starts, self._stack), following])
        final = shown >= self._ends[games, None]
        frames = self.store.frames(np.where(final, -1, shown), self._cropped)
        for b in np.flatnonzero(final[:, -1]):
            if (frame := self._finals[games[b]]) is not None:
                frames[b, -1] = to_frame(frame, "final_frame")[COURT if self._cropped else ...]

        stack, tensor = self._stack, torch.from_numpy
        further = {name: tensor(values[rows]) for name, values in self.store.further.items()}
        self.store.release_memory()
        return Transitions(
            observations=tensor(frames[:, :stack]),
            next_observations=tensor(frames[:, -stack:]),
            actions=tensor(columns["action"][rows]),
            rewards=tensor(sums.astype(np.float32)),
            discounts=tensor(discounts.astype(np.float32)),
            terminated=tensor(terminated),
            truncated=tensor(over & ~terminated),
            episode_ids=tensor(self.store.episode_ids[games]),
            steps=tensor(columns["step"][rows] if "step" in columns else rows - starts),
            columns=further,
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
    options = LoaderOptions(
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        rank=rank,
        world_size=world_size,
        num_workers=num_workers,
        pin_memory=pin_memory,
        multiprocessing_context=multiprocessing_context,
        build_workers=build_workers,
    )
    further = as_names(columns)
    games = open_games(
        source,
        config=config,
        split=split,
        task=task,
        revision=revision,
        episodes=episodes,
        columns=further,
    )
    if "reward" not in games.columns:
        raise DataError(f"Transitions need the column 'reward'; this data has {[*games.columns]}.")
    store = FrameStore(games, further=further, workers=build_workers)
    known = {game.id: game.log.final_frame for game in games if game.log}
    reader = _StepReader(
        store,
        known if final_frames is None else known | _given_final_frames(games, store, final_frames),
        frame_stack=frame_stack,
        n_step=n_step,
        discount=discount,
        stop_at_points=bool(stop_at_points),
        cropped=bool(cropped),
    )
    check_batch_frames(min(batch_size, len(reader)) * 2 * frame_stack)
    return Loader(games, reader, options, transitions=len(reader))


def _given_final_frames(
    games: Games, store: FrameStore, given: FinalFrames | Sequence[FinalFrames]
) -> dict[int, Any]:
    """The frames that the argument `final_frames` names, by episode id."""
    parts = {part.added: part for part in games.parts}.values()  # One for each joined source.
    entries = given if isinstance(given, list | tuple) else [given]
    if len(entries) != len(parts):
        raise UsageError(f"For {len(parts)} sources, final_frames must be a list of as many.")
    bounds, frames = dict(zip(games.ids, store.bounds.tolist(), strict=True)), {}
    for part, entry in zip(parts, entries, strict=True):
        if entry is not None and not isinstance(part.source, LoadedRows):
            name = "The bundled release" if part.source is None else part.source.name
            raise UsageError(f"{name} has its own final frames. Leave it out of `final_frames`.")
        for episode, frame, length, actions in _endings(entry):
            if (episode := episode + part.added) in bounds:
                if not _fits(store, bounds[episode], length, actions):
                    raise DataError(
                        f"Game {episode} of final_frames has other steps than the rows' game of "
                        "that id. Name the dataset that the rows came from."
                    )
                frames[episode] = frame
    return frames


def _endings(where: FinalFrames) -> Iterator[tuple[int, Any, int | None, np.ndarray | None]]:
    """Each game's id and final frame, and its length and actions if they are known."""
    if isinstance(where, datasets.Dataset):
        if not {"episode_id", "final_frame"} <= set(where.column_names):
            raise UsageError("As a Dataset, final_frames needs 'episode_id' and 'final_frame'.")
        if not len(where):
            return
        table = where.with_format("arrow")[:]
        frames, lengths = from_arrow("final_frame", table["final_frame"]), [None] * len(table)
        if "length" in table.column_names:
            lengths = to_column("length", table["length"]).tolist()
        ids = to_column("episode_id", table["episode_id"])
        for episode, frame, length in zip(ids, frames, lengths, strict=True):
            to_frame(frame, "final_frame")  # Refuses a bad one now, and not in mid-epoch.
            yield int(episode), frame, length, None
    elif where is not None:
        for log in find_source(where).logs():
            yield log.plan.episode_id, log.final_frame, len(log), log.actions


def _fits(
    store: FrameStore, bounds: list[int], length: int | None, actions: np.ndarray | None
) -> bool:
    columns, (first, end) = store.columns, bounds
    steps = columns["step"][first:end] if "step" in columns else np.arange(end - first)
    if length is None or not store.ends_its_game(end - 1):
        return True
    return steps[-1] == length - 1 and (
        actions is None or np.array_equal(actions[steps], columns["action"][first:end])
    )
