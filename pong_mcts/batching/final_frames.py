"""The frame after each game's last step, which no row holds."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import datasets
import numpy as np

from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.rows import episode_ids, from_arrow, to_frame, to_numbers
from pong_mcts.batching.sources import OpenRows
from pong_mcts.batching.tables import LoggedGames
from pong_mcts.dataset.source import Source, find_source
from pong_mcts.errors import DataError, UsageError
from pong_mcts.runtime.files import StrPath

FinalFrames: TypeAlias = StrPath | datasets.Dataset | None


def final_frames_of(
    store: FrameStore, rows: OpenRows, given: FinalFrames | Sequence[FinalFrames]
) -> dict[int, object]:
    """The final frames that are known, by episode id.

    Args:
        given: The argument `final_frames`, for sources that are a loaded `Dataset`.
    """
    origins = rows.origins
    named = (
        given
        if isinstance(given, list | tuple)
        else [given] * (len(origins) if given is None else 1)
    )
    if len(named) != len(origins):
        raise UsageError(f"For {len(origins)} sources, final_frames must be a list of as many.")
    bounds = dict(zip(store.episode_ids.tolist(), store.bounds.tolist(), strict=True))
    frames = {}
    for number, (origin, entry) in enumerate(zip(origins, named, strict=True)):
        if origin is not None and entry is not None:
            raise UsageError(
                f"{origin.name} has its own final frames. Leave it out of `final_frames`."
            )
        for episode, frame, length, actions in _games(origin or entry):
            if (episode := episode + number * rows.ids_apart) in bounds:
                if entry is not None and not _fits(store, bounds[episode], length, actions):
                    raise DataError(
                        f"Game {episode} of final_frames has other steps than the rows' game of "
                        "that id. Name the dataset that the rows came from."
                    )
                frames[episode] = frame
    return frames


def _games(where: object) -> Iterator[tuple[int, object, int | None, np.ndarray | None]]:
    """Each game's id and final frame, and its length and actions if they are known."""
    if isinstance(where, datasets.Dataset):
        if not {"episode_id", "final_frame"} <= set(where.column_names):
            raise UsageError("As a Dataset, final_frames needs 'episode_id' and 'final_frame'.")
        if not len(where):
            return
        table = where.with_format("arrow")[:]
        frames, lengths = from_arrow("final_frame", table["final_frame"]), [None] * len(table)
        if "length" in table.column_names:
            lengths = to_numbers("length", from_arrow("length", table["length"])).tolist()
        for episode, frame, length in zip(episode_ids(table), frames, lengths, strict=True):
            to_frame(frame, "final_frame")  # Refuses a bad one now, and not in mid-epoch.
            yield int(episode), frame, length, None
    elif where is not None:
        found = where if isinstance(where, Source | LoggedGames) else find_source(where)  # type: ignore[arg-type]
        for log in found.logs():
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
