"""An agent that learns by search from its own games, with no teacher.

It is given some knowledge of Pong: an auxiliary loss on object positions from a hand-written
detector, a cropped green channel without the background, and values that stop at each point.
"""

import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field
from torch import nn

from pong_mcts import migrations
from pong_mcts.agents.expert import Planner
from pong_mcts.dataset.configs import REPLAY
from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.objects import object_positions
from pong_mcts.game.play import Recorder
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import read_tensors, write_tensors
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.files import write_atomically
from pong_mcts.runtime.torch_state import at_most_threads
from pong_mcts.search.mcts import MAX_SIMULATIONS, GumbelSettings, result_of
from pong_mcts.spec import COURT_SHAPE, FRAME_STACK, MAX_NOOPS, MAX_SEED, MAX_STEPS, MODEL_FILE
from pong_mcts.train.actor import (
    DATA_HOOKS,
    MAX_PARALLEL_GAMES,
    Round,
    Segments,
    SegmentWriter,
    over_rounds,
)
from pong_mcts.train.method import Training, Update
from pong_mcts.train.methods.muzero import (
    MuZero,
    MuZeroLearner,
    improved_policy,
    reanalyse,
    sample_steps,
)
from pong_mcts.train.settings import Updates

GAMES_FILE, POINTS = "games.parquet", "points"
EPSILON = 0.02
_WORK = "work"  # The folder of what only a resumed run needs.
_MAX_HELD = 65_536  # Steps in a round. With their frames, a little over 2 GB.
_STREAM = 4  # Apart from the streams that `collect` and `eval` draw their games from.
_CODEC = pa.Codec("zstd", 1)


class SelfTaught(MuZero):
    """A round plays one segment of each game, then learns from those and from older segments.

    Only the updates run on the device: games and searches stay on the CPU. A resumed run goes on
    with the same games and the same buffer, so it ends as an unbroken one does.
    """

    CONFIG = None
    UNIT = "step"
    UNUSED_HOOKS = DATA_HOOKS

    steps: Updates = Field(1_000_000, description="Game steps, rounded up to whole rounds.")
    simulations: int = Field(
        16, ge=0, le=MAX_SIMULATIONS, description="Simulations in a search; 0 uses the prior alone."
    )
    num_envs: int = Field(
        16, ge=1, le=MAX_PARALLEL_GAMES, description="The number of games played in parallel."
    )
    segment: int = Field(
        128, ge=1, le=MAX_STEPS, description="The steps played in each game in each round."
    )
    reanalysed: int = Field(
        64, ge=0, le=1024, description="The number of old segments reanalysed in each round."
    )
    updates: int = Field(48, ge=1, description="Updates in each round.")
    buffer: int = Field(300_000, ge=1, description="The replay buffer's size, in steps.")
    save_every: int = Field(5, ge=1, description="Rounds between checkpoints.")

    def model_post_init(self, context: object) -> None:
        check_count("batch", self.batch, 1, _MAX_HELD)
        if (held := (self.num_envs + self.reanalysed) * self.segment) > _MAX_HELD:
            raise UsageError(
                f"A round would hold {held:,} steps, past the limit of {_MAX_HELD:,}. "
                "Use fewer games, or fewer or shorter segments."
            )

    def steps_per_batch(self) -> int:
        return self.num_envs * self.segment

    def save_interval(self) -> int:
        return self.save_every

    @property
    def rounds(self) -> int:
        return -(-self.steps // self.steps_per_batch())

    def network(self, own: nn.Module | None) -> MuZeroLearner:
        config = WorldModelConfig(width=128, search="gumbel", sparse_encoder=self.sparse_encoder)
        return MuZeroLearner(WorldModel(config))

    def rate(self, step: int) -> float:
        """A rise over three rounds, then a plateau, then a fall over the last 60% of the run."""
        done = step // self.steps_per_batch()
        return self.learning_rate * min(1, (done + 1) / 3, (1 - done / self.rounds) / 0.6 + 0.02)

    def discount_at(self, step: int) -> float:
        """A short horizon learns sooner to return the ball; a longer one then learns to aim.

        At 0.99 it pays to risk a miss for a quicker point, so the last is longer still.
        """
        steps, discounts = [100_000, 400_000, 770_000, 810_000], [0.98, 0.99, 0.99, 0.997]
        return float(np.interp(step, steps, discounts))

    def search_at(self, step: int) -> GumbelSettings:
        """As the values' noise falls, smaller gaps between actions are trusted."""
        floor = np.exp(np.interp(step, [100_000, 600_000], np.log([0.2, 0.05])))
        return GumbelSettings(self.simulations, min_value_range=float(floor))

    def updater(self, training: Training) -> Update:
        return over_rounds(super().updater(training))

    def batches(self, training: Training) -> Iterator[Round]:
        if training.ranks.size > 1:
            raise UsageError("The expert trains in one process. Start it without `torchrun`.")
        if not (training.step or self.reanalysed):
            self.refuse_changed("buffer", because="no old segments are reanalysed")
        folder = training.run.folder
        if training.step:  # The run may have been killed right after its checkpoint.
            _keep_point(folder, training.step)
        if training.step < self.steps:
            with at_most_threads(1):
                yield from self._rounds(training.network.ema.cpu(), folder, training.step)
        shutil.rmtree(folder / _WORK, ignore_errors=True)
        training.results["games"] = len(read_logs(folder / GAMES_FILE))

    def _rounds(self, player: WorldModel, folder: Path, first: int) -> Iterator[Round]:
        """The rounds from step `first` on, with the files that each checkpoint needs."""
        work, size = folder / _WORK, self.steps_per_batch()
        buffer = ReplayBuffer(work / "buffer", -(-self.buffer // size), first // size)
        earlier = read_logs(work / f"games-{first // size}.parquet") if first else []
        actor = SearchActor(self.num_envs, self.seed, earlier)

        for number in range(first // size, self.rounds):
            done, rng = number + 1, np.random.default_rng([self.seed, number])
            player.config = replace(player.config, discount=self.discount_at(number * size))
            planner, search = Planner(player), self.search_at(number * size)
            played = actor.play(planner, search, self.segment, number * self.updates)
            buffer.add(number, played)

            # The games are written first: a checkpoint must never stand without them.
            kept, is_saved = work / f"games-{done}.parquet", done % self.save_every == 0
            if done == self.rounds:  # Those under way count as cut off.
                by_id = sorted(actor.logs(), key=lambda log: log.plan.episode_id)
                write_logs(folder / GAMES_FILE, by_id)
            elif is_saved:
                write_logs(kept, actor.logs(), level=1)

            segments = buffer.sample(self.reanalysed, rng)
            targets = reanalyse(planner, segments, search)
            places = [sample_steps(targets, self.batch, rng) for _ in range(self.updates)]
            points = {"won": (played.rewards > 0).sum(), "lost": (played.rewards < 0).sum()}
            returns = [log.score for log in actor.finished[-self.num_envs :]]
            yield Round(
                [(segments, targets, *place) for place in places],
                ({"return": fmean(returns)} if returns else {}) | points,
            )

            if is_saved or done == self.rounds:
                _keep_point(folder, done * size)
                buffer.forget(done)
                for path in set(work.glob("games-*.parquet")) - {kept}:
                    path.unlink()


def _keep_point(folder: Path, step: int) -> None:
    """Copy the model that the run saved at `step`, which its next checkpoint replaces."""
    if not (point := folder / POINTS / f"{step}.safetensors").exists():
        write_atomically(point, (folder / MODEL_FILE).read_bytes())


class SearchActor:
    """Plays `num_envs` sticky games by search, and logs them. They are numbered as they begin.

    Args:
        earlier: The `logs` of a run that is being resumed.

    Attributes:
        finished: The logs of the games that have ended.
    """

    def __init__(self, num_envs: int, seed: int, earlier: Sequence[GameLog] = ()) -> None:
        self._seed, self._begun, self.finished = seed, len(earlier), [*earlier[:-num_envs]]
        # Each game under way, and for each of its steps the updates that the weights had had.
        self._games = [
            (Recorder.resume(log), np.asarray(log.created_at_steps).tolist())
            for log in earlier[-num_envs:]
        ] or [self._begin() for _ in range(num_envs)]

    def _begin(self) -> tuple[Recorder, list[int]]:
        rng = np.random.default_rng([self._seed, _STREAM, self._begun])
        start = Start(int(rng.integers(MAX_SEED)), int(rng.integers(MAX_NOOPS)) + 1, "sticky")
        self._begun += 1
        return Recorder(Plan(self._begun - 1, start, EPSILON, REPLAY)), []

    def logs(self) -> list[GameLog]:
        """The games that have ended, and then those under way."""
        return [*self.finished, *starmap(_log, self._games)]

    @torch.inference_mode()
    def play(self, planner: Planner, search: GumbelSettings, steps: int, updates: int) -> Segments:
        """`steps` of each game, drawn from the search's policy. The weights have had `updates`."""
        games = self._games
        writer = SegmentWriter((game.frames for game, _ in games), steps)
        for _ in range(steps):
            for row, (game, created_at) in enumerate(games):
                if game.game.over:
                    self.finished.append(_log(game, created_at))
                    games[row] = self._begin()
            stacks = writer.observe((game.frames[-1], game.game.steps) for game, _ in games)
            tree, chosen = planner.grow(planner.represent(stacks), search)
            found, (policies, _) = result_of(tree, chosen), improved_policy(tree, search)
            outcomes = []
            for row, (game, created_at) in enumerate(games):
                action, reward = game.advance(policies[row], found, row)
                outcomes.append((action, game.behaviour_probs[-1], reward))
                created_at.append(updates)
            writer.record(*zip(*outcomes, strict=True))
        writer.observe((game.frames[-1], game.game.steps) for game, _ in games)
        return writer.segments._replace(
            positions=np.stack([object_positions(np.stack(own[2:])) for own in writer.frames]),
            behaviour_probs=writer.segments.behaviour_probs.astype(np.float32),
        )


def _log(game: Recorder, created_at: list[int]) -> GameLog:
    return replace(game.log(), created_at_steps=np.array(created_at, np.int32))


class ReplayBuffer:
    """The segments of the last `capacity` rounds, with their frames compressed.

    Args:
        folder: Holds a file for each round.
        done: The rounds that a resumed run has played, whose files are read.
    """

    def __init__(self, folder: Path, capacity: int, done: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._rounds: deque[dict[str, np.ndarray]] = deque(maxlen=capacity)
        for number in range(max(0, done - capacity), done):
            tensors, _ = read_tensors(self._file(number))
            self._rounds.append({k: v.numpy() for k, v in migrations.segments(tensors).items()})

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def add(self, number: int, segments: Segments) -> None:
        """Keep round `number`."""
        packed = [
            np.frombuffer(_CODEC.compress(row, asbytes=True), np.uint8) for row in segments.courts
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
