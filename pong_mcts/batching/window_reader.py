"""From window numbers to a `Batch`."""

from functools import partial

import numpy as np
import torch

from pong_mcts.batching.batch import Batch, assemble
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.windows import WindowIndex
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.runtime.progress import say


class WindowReader:
    """The windows of some games of a store. The arguments are `make_loader`'s."""

    def __init__(
        self,
        store: FrameStore,
        bounds: np.ndarray,
        *,
        window: int,
        stride: int | None,
        burn_in: int,
        frame_stack: int,
        discount: float,
        stop_at_points: bool,
        cropped: bool,
    ) -> None:
        self.store, self._index = store, WindowIndex(bounds, window, stride)
        self._burn_in, self._steps, self._stack = burn_in, burn_in + window, frame_stack
        self._frames = partial(store.frames, cropped=cropped)
        self._derived: dict[str, np.ndarray] = {}
        if (rewards := store.columns.get("reward")) is not None:
            scores, rest = np.zeros((2, len(rewards)), np.float32)
            points = store.points(bounds, stop_at_points)
            for first, end in bounds:
                stops = points[first:end] if stop_at_points and points is not None else None
                scores[first:end] = returns_to_go(rewards[first:end], discount, stops)
                rest[first:end] = rewards[first:end][::-1].cumsum()[::-1]
            self._derived = {"score": scores, "return_to_go": rest}
            self._derived |= {} if points is None else {"point": points}
            ended = store.ends_its_game(bounds[:, 1] - 1)
            if {"terminated", "truncated"} <= store.columns.keys() and not ended.all():
                say(f"{(~ended).sum()} game(s) stop short of their end, so returns are partial.")

    def __len__(self) -> int:
        return len(self._index)

    def __call__(self, numbers: np.ndarray) -> Batch:
        starts, firsts, ends = (part[:, None] for part in self._index.locate(numbers))
        begins = np.maximum(firsts - self._burn_in, starts)
        rows = begins + np.arange(self._steps)
        padding = rows >= ends
        reach = np.maximum(begins + np.arange(1 - self._stack, self._steps), starts)
        if padding.any():  # Padded steps are zeros, so their stacks cannot overlap in memory.
            shown = np.lib.stride_tricks.sliding_window_view(reach, self._stack, axis=1)
            stacks = torch.from_numpy(self._frames(np.where(padding[..., None], -1, shown)))
        else:
            frames = torch.from_numpy(self._frames(reach))
            stacks = frames.unfold(1, self._stack, 1).movedim(-1, 2)

        def take(sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            taken = {name: column.take(rows, 0, mode="clip") for name, column in sources.items()}
            for column in taken.values():
                column[padding] = 0
            return taken

        columns = take(self.store.columns | self._derived)
        labelled = (rows >= firsts) & ~padding
        columns.setdefault("step", np.where(padding, 0, rows - starts))
        further = take(self.store.further)
        self.store.release_memory()
        return assemble(stacks, columns, (ends - begins)[:, 0], labelled, further)
