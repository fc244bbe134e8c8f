"""The replay buffer: segments of play with their frames compressed, in memory and on disk."""

from collections import deque
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.spec import COURT_SHAPE, FRAME_STACK
from pong_mcts.train.muzero import Segments

_CODEC = pa.Codec("zstd", 1)
_FORMAT_1 = {"ages": "timesteps", "sights": "positions", "chances": "behaviour_probs"}


class ReplayBuffer:
    """The segments of the last `capacity` rounds. It restores those of `done` rounds.

    Args:
        folder: Holds a file for each round.
    """

    def __init__(self, folder: Path, capacity: int, done: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._rounds: deque[dict[str, np.ndarray]] = deque(maxlen=capacity)
        for number in range(max(0, done - capacity), done):
            tensors, _ = read_tensors(self._file(number))
            self._rounds.append({_FORMAT_1.get(k, k): v.numpy().copy() for k, v in tensors.items()})

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def add(self, number: int, segments: Segments) -> None:
        """Keep round `number`."""
        packed = [
            np.frombuffer(_CODEC.compress(row, asbytes=True), np.uint8) for row in segments[0]
        ]
        arrays = segments._asdict() | {"courts": np.concatenate(packed)}
        arrays["ends"] = np.cumsum([0, *map(len, packed)])
        self._rounds.append(arrays)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        write_tensors(self._file(number), tensors, {"kind": "segments"})

    def forget(self, done: int) -> None:
        """Delete the files that a run saved after `done` rounds has no use for."""
        for path in self._folder.glob("*.safetensors"):
            if path.stem.isdigit() and int(path.stem) < done - self._capacity:
                path.unlink()

    def sample(self, old: int, rng: np.random.Generator) -> Segments:
        """The last round's segments, and up to `old` others."""
        width, steps = self._rounds[-1]["actions"].shape
        earlier = width * (len(self._rounds) - 1)
        chosen = [*range(earlier, earlier + width), *rng.permutation(earlier)[:old]]
        places = [(self._rounds[number // width], number % width) for number in chosen]
        courts = np.empty((len(chosen), steps + FRAME_STACK, *COURT_SHAPE), np.uint8)
        for out, (arrays, row) in zip(courts, places, strict=True):
            packed = arrays["courts"][slice(*arrays["ends"][row : row + 2])]
            out.ravel()[:] = np.frombuffer(_CODEC.decompress(packed, out.size), np.uint8)
        small = ([arrays[name][row] for arrays, row in places] for name in Segments._fields[1:])
        return Segments(courts, *map(np.stack, small))
