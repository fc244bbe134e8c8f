"""`Game`, one episode, and the kind of game that is replayed from its log.

Workers that replay games import this module, so it imports neither torch nor `datasets`.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash

from pong_mcts.dataset.configs import CONFIGS, DETAILED_CONFIGS, bundled_players
from pong_mcts.dataset.schema import (
    COLUMNS,
    DETAILED,
    OF_NETWORKS,
    absent_from,
    made_by,
    pad_paths,
    padded_to,
)
from pong_mcts.errors import CheckpointError, DataError
from pong_mcts.game.log import GameLog
from pong_mcts.game.objects import read_ram
from pong_mcts.ops.png import decode_png
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_STACK

if TYPE_CHECKING:
    from pong_mcts.dataset.source import Source
    from pong_mcts.nets.world_model import WorldModel

# The rows of a Parquet row group. The Hub's viewer reads whole groups, and wants them this small.
CHUNK_ROWS = 100

Chunk = dict[str, np.ndarray]


def digest(*parts: object) -> str:
    """The SHA-256 of plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@dataclass(frozen=True, eq=False, kw_only=True)
class Game(ABC):
    """One episode. A kind of game defines `_content` and `_take`.

    Attributes:
        id: Its `episode_id`.
        columns: The columns that it offers. `episode_id` and `step` can be read in any case.
        config: The config that it was opened as, if any.
        task: The task that it was opened from, if any. That task's columns are all it can give.
        source: The folder or Hub repo that holds it, if any.
        offset: What was added to its id when its source was joined to others.
    """

    id: int
    split: str
    length: int
    columns: tuple[str, ...]
    config: str | None = None
    task: str | None = None
    source: "Source | None" = field(default=None, repr=False)
    offset: int = 0

    @abstractmethod
    def _take(self, columns: Sequence[str], size: int, groups: list[np.ndarray]) -> Iterator[Chunk]:
        """A chunk for each group of steps, which lie in one stretch of `size` rows.

        It may have further columns, and lack `episode_id` and `step`.
        """

    @abstractmethod
    def _content(self) -> str:
        """Text that changes if any value in the game's columns does."""

    @property
    def key(self) -> str:
        """A hash of its id and of its columns' content."""
        return digest(self.id, self.length, self.columns, self._content())

    @property
    def log(self) -> GameLog | None:
        """`None` for imported data, and for a `datasets.Dataset`."""
        return None

    @property
    def final_frame(self) -> np.ndarray | None:
        """The frame after its last step, which only a log holds."""
        return None if self.log is None else decode_png(self.log.final_frame)

    @property
    def score(self) -> float:
        """Its return; NaN if it has neither rewards nor a log."""
        if "reward" in self.columns:
            return float(self.read(["reward"])["reward"].sum())
        return math.nan if self.log is None else self.log.score

    @property
    def weights(self) -> Path | None:
        """The file of its player's weights, if there is one."""
        if self.log is None:
            return None
        bundled = bundled_players().get(self.log.agent)
        return self.source.weights(self.log.agent) if self.source and not bundled else bundled

    def chunks(
        self, columns: Iterable[str], size: int = CHUNK_ROWS, steps: np.ndarray | None = None
    ) -> Iterator[Chunk]:
        """Its rows, `size` at a time, with each column as `schema.to_column` gives it.

        Args:
            steps: Give only the rows at these distinct, ascending positions. A chunk then holds
                those that lie in one stretch of `size` rows.
        """
        names = list(columns)
        if absent := [name for name in names if name not in (*self.columns, "episode_id", "step")]:
            raise DataError(
                f"Game {self.id} has no {absent[0]!r} column; it has {list(self.columns)}."
            )
        steps = np.arange(self.length) if steps is None else np.asarray(steps)
        groups = np.split(steps, np.flatnonzero(np.diff(steps // size)) + 1)
        for group, chunk in zip(groups, self._take(names, size, groups), strict=True):
            ids = np.full(len(group), self.id, np.int64)
            chunk = {"step": group} | chunk | {"episode_id": ids}
            yield {name: chunk[name] for name in names}

    def read(self, columns: Iterable[str], steps: np.ndarray | None = None) -> Chunk:
        """As `chunks`, but all at once."""
        chunks = list(self.chunks(columns, steps=steps))
        return {name: _join([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def with_columns(self, names: Sequence[str]) -> Self:
        """The same game with those of `names` too that its config or `details` has."""
        return self


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    """End to end. Only search paths differ in width, and they are padded with -1."""
    if arrays[0].ndim == 2:
        width = max(array.shape[1] for array in arrays)
        arrays = [a if a.shape[1] == width else padded_to(a, width) for a in arrays]
    return np.concatenate(arrays)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplayedGame(Game):
    """A game that is made from its log. The emulator and the network run only if they are needed.

    Attributes:
        weights_file: Its player's weights, if they are neither bundled nor in `source`.
        model: Its player's network, for a machine that cannot read the weights' file.
    """

    replayed: GameLog = field(repr=False)
    weights_file: Path | None = None
    model: "WorldModel | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, log: GameLog, columns: Iterable[str] = COLUMNS, **fields: Any) -> Self:
        """The game of `log`, with those of `columns` that can be made from it."""
        absent, plan = absent_from(log), log.plan
        fields.setdefault("config", plan.config)
        return cls(
            id=plan.episode_id,
            split=plan.split,
            length=len(log),
            columns=tuple(name for name in columns if name not in absent),
            replayed=log,
            **fields,
        )

    @property
    def log(self) -> GameLog:
        return self.replayed

    @property
    def score(self) -> float:
        return self.log.score

    @property
    def weights(self) -> Path | None:
        return self.weights_file or super().weights

    def _content(self) -> str:
        log, labels = self.log, xxhash.xxh3_128()
        search = vars(log.search).values() if log.search else ()
        for array in (log.actions, log.behaviour_logprobs, log.created_at_steps, *search):
            labels.update(b"" if array is None else array.tobytes())
        return digest(log.checksum, log.agent, labels.hexdigest())

    def with_columns(self, names: Sequence[str]) -> Self:
        config = self.config or self.log.plan.config
        offered = {*CONFIGS[config].columns, *(DETAILED if config in DETAILED_CONFIGS else ())}
        found = [name for name in names if name in offered - absent_from(self.log)]
        return replace(self, columns=(*self.columns, *found))

    def _take(self, columns: Sequence[str], size: int, groups: list[np.ndarray]) -> Iterator[Chunk]:
        logged = self._logged(columns)
        needs_replay = not {*columns}.isdisjoint(made_by("emulator", "ram", "network"))
        replayed = enumerate(self._replay(columns, size) if needs_replay else repeat(Chunk()))
        for steps in groups:
            number = int(steps[0]) // size
            chunk = next(chunk for index, chunk in replayed if index == number)
            if len(steps) < min(size, self.length - number * size):
                chunk = {name: values[steps % size] for name, values in chunk.items()}
            chunk = chunk | {name: values[steps] for name, values in logged.items()}
            yield {n: v.astype(COLUMNS[n].dtype, copy=False) for n, v in chunk.items()}

    def _logged(self, columns: Sequence[str]) -> Chunk:
        log = self.log
        found: dict[str, Any] = {
            "action": log.actions,
            "behaviour_logprob": log.behaviour_logprobs,
            "created_at_step": log.created_at_steps,
        }
        if search := log.search:
            found |= {"visit_counts": search.visit_counts, "root_value": search.root_values}
            if "search_path" in columns:
                found["search_path"] = pad_paths(search.path_actions, search.path_lengths)
        return {name: values for name, values in found.items() if name in columns}

    def _replay(self, columns: Sequence[str], size: int) -> Iterator[Chunk]:
        # Imported late: reading a finished folder does not need the emulator.
        from pong_mcts.game.replay import replay_in_chunks

        needs_ram = not {*columns}.isdisjoint(made_by("ram"))
        model = None if {*columns}.isdisjoint(OF_NETWORKS) else self.load_model()
        earlier = np.empty((0, *COURT_SHAPE), np.uint8)  # What the next chunk's stacks begin with.
        for frames, ram, outcomes in replay_in_chunks(self.log, size):
            chunk = dict(zip(outcomes[0]._fields, np.transpose(outcomes), strict=True))
            if needs_ram:
                chunk |= read_ram(ram) | {"ram": ram}
            if model is not None:
                courts = np.concatenate([earlier, frames[COURT]])
                rows, earlier = np.arange(len(earlier), len(courts)), courts[1 - FRAME_STACK :]
                chunk |= self._from_network(model, courts[stack_rows(rows, rows)], columns)
            yield chunk | {"observation": frames}

    def _from_network(
        self, model: "WorldModel", stacks: np.ndarray, columns: Sequence[str]
    ) -> Chunk:
        """Those of `columns` that its player's network gives for some stacks of cropped frames."""
        # Imported late, so that work without hidden states does not wait for torch, or hold it.
        import torch

        from pong_mcts.nets.world_model import to_hidden_states
        from pong_mcts.runtime.torch_state import threads_for

        inputs, found = torch.from_numpy(stacks), {}
        if "hidden_state" in columns:
            with torch.inference_mode(), threads_for([model], len(inputs)):
                found["hidden_state"] = to_hidden_states(model.encoder(inputs)).numpy()
        if "prior" in columns or "action_values" in columns:
            from pong_mcts.agents.expert import Expert  # It imports Numba.
            from pong_mcts.search.mcts import root_action_values

            assert self.log.search is not None
            agent = Expert(model, plain_puct=True)  # As the release was played, to the bit.
            with torch.inference_mode():
                tree, _ = agent.with_simulations(self.log.search.simulations).grow(inputs)
            found |= {"prior": tree.priors[:, 0], "action_values": root_action_values(tree)}
        return found

    def load_model(self) -> "WorldModel":
        """Its player's network. The games of one player share it."""
        if self.model is not None:
            return self.model
        if (weights := self.weights) is None:
            raise DataError(
                f"The weights that played game {self.id} are missing, so it has no hidden states. "
                f"Give the weights whose SHA-256 is {self.log.agent}."
            )
        return _world_model(weights, remembered_sha256(weights), self.log.agent)


@lru_cache(maxsize=4)
def _world_model(weights: Path, sha256: str, agent: str) -> "WorldModel":
    """The model in the file `weights`, whose `sha256` must be `agent`, as the logs say."""
    from pong_mcts.nets.checkpoint import Checkpoint
    from pong_mcts.nets.world_model import WorldModel

    checkpoint = Checkpoint.read(weights)
    if sha256 != agent or not isinstance(model := checkpoint.model(), WorldModel):
        raise CheckpointError(
            f"{weights} is not the expert that played these games, so it cannot give their "
            f"hidden states. Give the weights whose SHA-256 is {agent}."
        )
    return model
