"""`train expert`: a world model that sees pixels learns from a teacher, and then by self-play.

This file has the games that it learns from, their targets, its losses, and the stages in order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.agents.expert import SEARCH, Expert
from pong_mcts.nets.checkpoint import Weights, load_weights, save_model, weights_of
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.optimiser import has_fast_bfloat16
from pong_mcts.nets.world_model import Latent, WorldModel, WorldModelConfig
from pong_mcts.ops.losses import Term
from pong_mcts.ops.returns import discounted_sums
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.processes import Remote
from pong_mcts.runtime.ranks import ALONE
from pong_mcts.runtime.torch_state import at_most_threads, seeded
from pong_mcts.search.mcts import SearchResult, SearchSettings
from pong_mcts.spec import FRAME_STACK, MAX_SEED, MODEL_FILE, NUM_ACTIONS
from pong_mcts.train.actor import EARLIER, SegmentWriter
from pong_mcts.train.loop import train
from pong_mcts.train.method import Method, Training, Update
from pong_mcts.train.methods.muzero import UNROLL, unroll
from pong_mcts.train.settings import (
    BatchSteps,
    Decay,
    NewtonSchulzSteps,
    Rate,
    Settings,
    SparseEncoder,
    Updates,
)
from pong_mcts.train.stage import Stage
from pong_mcts.train.teacher import (
    DISCOUNT,
    FEATURES,
    RamGames,
    Teacher,
    TeacherDrills,
    TeacherGames,
    ram_features,
)

UPDATES = 14_000
TEACHER_STEPS = 6_000_000
REPLAY_FRAGMENTS = 120  # 246,000 frames, 1.7 GB
WEIGHTS = {"policy": 1.0, "value": 4.0, "prefix": 1.0, "consistency": 0.5, "positions": 2.0}

GAMES, FRAGMENT = 16, 128
# A rate of random actions for each game, so that the dynamics also learn what bad moves do.
_EPSILONS = np.linspace(0, 1, GAMES) ** 3 * 0.3
_TEACHER_PLAYS_UNTIL = 0.2  # The teacher's share of the actions falls to 0 by this progress.

SIMULATIONS = 16
LAMBDA = 0.9  # Of the lambda-returns.
# The search's share of each target; the rest is the teacher's. It has seen ten times as many
# steps as self-play will, and visit counts alone would give no weight to actions that a short
# search never tries.
SEARCH_SHARE = 0.5
_ROWS_AT_ONCE = 8


class ExpertSettings(Settings):
    """The expert's settings. Six sevenths of the updates distil the teacher; self-play follows."""

    steps: Updates = Field(
        UPDATES, description="The number of updates, or of game steps with no teacher."
    )
    teacher_steps: int | None = Field(
        None,
        ge=1,
        description="The teacher's game steps. By default 6M, scaled in proportion to --steps.",
    )
    batch: BatchSteps = Field(256, ge=2, le=65_536)
    learning_rate: Rate = Field(
        3e-3, description="The peak learning rate in distillation. Self-play uses a tenth of it."
    )
    weight_decay: Decay = 0.03
    newton_schulz_steps: NewtonSchulzSteps = 5
    sparse_encoder: SparseEncoder = False
    bfloat16: bool | None = Field(
        None, description="Train in bfloat16. By default, only on a CPU with instructions for it."
    )

    def for_device(self, device: torch.device) -> Self:
        """These settings, with those filled in that were left out."""
        teacher_steps = self.teacher_steps or TEACHER_STEPS * self.steps // UPDATES
        bfloat16 = has_fast_bfloat16(device) if self.bfloat16 is None else self.bfloat16
        return self.model_copy(update={"teacher_steps": teacher_steps, "bfloat16": bfloat16})


class Steps(NamedTuple):
    """`[T, B, ...]` arrays. Row `t` is what was seen, then done, then received."""

    courts: np.ndarray  # uint8 [72, 96]
    actions: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray  # true if the next row starts another game
    policies: np.ndarray  # [A], the target
    values: np.ndarray  # the target
    features: np.ndarray  # the teacher's inputs, which the auxiliary head predicts


class Unrolls(NamedTuple):
    """`[K + 1, B, ...]` from `Steps`; `courts` is `[B, K + 4, 72, 96]`, from 3 steps earlier."""

    courts: Tensor
    actions: Tensor
    rewards: Tensor
    policies: Tensor
    values: Tensor
    features: Tensor


class ReplayBuffer:
    """A ring of `capacity` fragments of play, each of the same length.

    Sampling is prioritised towards steps just before the value jumps. These are the hits and the
    misses, where an action matters most.
    """

    def __init__(self, capacity: int) -> None:
        self.fragments: list[Steps] = []
        self._weights: list[np.ndarray] = []
        self._capacity = capacity

    def add(self, steps: Steps) -> None:
        self.fragments = [*self.fragments, steps][-self._capacity :]
        self._weights = [*self._weights, _sampling_weights(steps)][-self._capacity :]

    def replace(self, index: int, steps: Steps) -> None:
        self.fragments[index], self._weights[index] = steps, _sampling_weights(steps)

    def sample(self, count: int, rng: np.random.Generator) -> Unrolls:
        span = FRAME_STACK + UNROLL
        columns: list[list[np.ndarray]] = []
        for index in rng.integers(len(self.fragments), size=count):
            steps, cumulative = self.fragments[index], self._weights[index]
            spot = cumulative.searchsorted(rng.random() * cumulative[-1], side="right")
            first, game = divmod(int(spot), steps.actions.shape[1])
            rows = slice(first + FRAME_STACK - 1, first + span)
            labels = [getattr(steps, name)[rows, game] for name in Unrolls._fields[1:]]
            columns.append([steps.courts[first : first + span, game], *labels])
        courts, *rest = zip(*columns, strict=True)
        labelled = (torch.from_numpy(np.stack(column, axis=1)) for column in rest)
        return Unrolls(torch.from_numpy(np.stack(courts)), *labelled)


def _sampling_weights(steps: Steps) -> np.ndarray:
    """Cumulative weights over (first frame, game); zero where a window would cross games."""
    windows = np.lib.stride_tricks.sliding_window_view
    transitions = FRAME_STACK - 1 + UNROLL
    jumps = np.abs(np.diff(steps.values, axis=0)) * (steps.rewards[:-1] == 0)
    ahead = windows(jumps, transitions, axis=0)[..., FRAME_STACK - 1 :].sum(axis=-1)
    crosses = windows(steps.ended[:-1], transitions, axis=0).any(axis=-1)
    return np.cumsum((0.15 + np.minimum(ahead, 0.6)) * ~crosses, dtype=np.float64)


class DaggerActor:
    """Plays sticky games with drills, and labels them with the teacher's outputs (DAgger)."""

    def __init__(self, teacher: Weights, config: WorldModelConfig, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = RamGames(GAMES, self._rng, pixels=True, drills=True, delay=UNROLL)
        self._teacher, self._model = Teacher(), WorldModel(config)
        load_weights(self._teacher, teacher)
        self._timesteps = np.zeros(GAMES, np.int64)  # Since a game began, or was rewound.
        self._frames = [[game.observation()] * FRAME_STACK for game in self._games.games]

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        """Play a fragment with `weights`, when `progress` of the stage is done, and renew `old`."""
        load_weights(self._model, weights)

        def policy(stacks: Tensor, teacher_logits: Tensor) -> np.ndarray:
            if self._rng.random() >= progress / _TEACHER_PLAYS_UNTIL:
                return teacher_logits.numpy()
            return self._model.predict(self._model.represent(stacks))[0].numpy()

        return self._play(policy), old  # The teacher's targets do not go stale.

    def _play(self, policy: Callable[[Tensor, Tensor], np.ndarray]) -> Steps:
        """`policy` gives the logits to sample from, given the stacks and the teacher's logits."""
        writer, labels = SegmentWriter(self._frames, FRAGMENT), []
        stacks = self._observe(writer)
        for _ in range(FRAGMENT):
            features = ram_features(self._games.positions)
            teacher_logits, values = self._teacher(features)
            labels.append((teacher_logits.softmax(1), values, features))
            logits = policy(stacks, teacher_logits)
            sampled = (logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1)
            noise = self._rng.integers(NUM_ACTIONS, size=GAMES)
            actions = np.where(self._rng.random(GAMES) < _EPSILONS, noise, sampled)
            rewards, ended = self._games.step(actions)
            self._timesteps = np.where(ended, 0, self._timesteps + 1)
            writer.record(actions, np.nan, rewards)  # No target needs the probabilities.
            stacks = self._observe(writer)
        self._frames, (courts, timesteps, actions, _, rewards, _) = writer.frames, writer.segments
        by_game = courts[:, EARLIER:-1], actions, rewards, timesteps[:, 1:] == 0
        return Steps(
            *(array.swapaxes(0, 1) for array in by_game),
            *(torch.stack(column).numpy() for column in zip(*labels, strict=True)),
        )

    def _observe(self, writer: SegmentWriter) -> Tensor:
        frames = (game.observation() for game in self._games.games)
        return writer.observe(zip(frames, self._timesteps, strict=True))


class SelfPlayer(DaggerActor):
    """Draws its actions from the search's visit counts, and mixes the search into the targets."""

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        load_weights(self._model, weights)
        settings = SearchSettings(SIMULATIONS, min_value_range=SEARCH.min_value_range)
        think, searches = Expert(self._model, settings, plain_puct=True).think, []

        def policy(stacks: Tensor, teacher_logits: Tensor) -> np.ndarray:
            searches.append(think(stacks))
            return 2 * np.log(searches[-1].visit_counts + 1e-3)  # A temperature of 0.5.

        played = self._label(self._play(policy), searches)
        if old is None:
            return played, None
        # A stack that reaches before the fragment or its game is wrong, and is never a target.
        stacks = (
            torch.from_numpy(old.courts[stack_rows(rows, rows)].swapaxes(1, 2)).flatten(0, 1)
            for rows in np.split(np.arange(FRAGMENT), range(_ROWS_AT_ONCE, FRAGMENT, _ROWS_AT_ONCE))
        )
        return played, self._label(old, [*map(think, stacks)])

    def _label(self, steps: Steps, searches: Sequence[SearchResult]) -> Steps:
        shape = steps.actions.shape
        counts = np.concatenate([found.visit_counts for found in searches]).reshape(*shape, -1)
        root_values = np.concatenate([found.root_values for found in searches]).reshape(shape)
        visits = counts / SIMULATIONS
        values = value_targets(steps, visits, root_values, self._model.config.discount)
        logits, teacher_values = self._teacher(torch.from_numpy(steps.features).flatten(0, 1))

        def blend(teachers: torch.Tensor, own: np.ndarray) -> np.ndarray:
            kept = (1 - SEARCH_SHARE) * teachers.view(own.shape).numpy()
            return (kept + SEARCH_SHARE * own).astype(np.float32)

        policies = blend(logits.softmax(1), visits)
        return steps._replace(policies=policies, values=blend(teacher_values, values))


def value_targets(
    steps: Steps, visits: np.ndarray, root_values: np.ndarray, discount: float
) -> np.ndarray:
    """`[T, B]` lambda-returns over the search's `root_values` `[T, B]`.

    A return stops at a point. It falls back on the root value at a restart, at the fragment's
    end, and at an action that has no share in the search's `visits` `[T, B, A]`.
    """
    rewards = steps.rewards[:-1]
    tried = np.take_along_axis(visits, steps.actions[..., None], axis=2)[:-1, :, 0] > 0
    followed = tried & ((rewards != 0) | ~steps.ended[:-1])
    discounts = discount * (rewards == 0)
    errors = rewards + discounts * root_values[1:] - root_values[:-1]
    advantages = discounted_sums(errors * followed, discounts * LAMBDA * followed)
    return root_values + np.pad(advantages, ((0, 1), (0, 0)))


class WorldModelLearner(nn.Module):
    """A world model with the consistency predictor and an auxiliary head for positions."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model = model
        self.predictor = nn.Linear(model.config.width, model.config.width)
        self.position_head = nn.Linear(model.config.width, FEATURES)

    def errors(self, latent: Latent, batch: Unrolls, at: tuple[slice, ...]) -> dict[str, Tensor]:
        """The heads' errors `[n]`, against the `n` targets at the depths and rows `at`."""
        logits, values = self.model.predict(latent)
        policies, returns, features = (
            part[at].flatten(0, 1) for part in (batch.policies, batch.values, batch.features)
        )
        positions = self.position_head(latent.features)
        return {
            "policy": F.kl_div(logits.log_softmax(1), policies, reduction="none").sum(1),
            "value": (values - returns).square(),
            "positions": F.smooth_l1_loss(positions, features, beta=0.1, reduction="none").mean(1),
        }


class Distillation(Method):
    """The world model learns the teacher's outputs. One process plays while this one learns.

    Attributes:
        ACTOR: Plays the fragments and gives them their targets.
        REANALYSES: Whether it also renews the targets of an old fragment for each one it plays.
        teacher: The teacher's weights.
    """

    CONFIG = None
    ACTOR: ClassVar[type[DaggerActor]] = DaggerActor
    REANALYSES: ClassVar[bool] = False
    UPDATES_PER_FRAGMENT: ClassVar[int] = 12

    bfloat16: bool
    teacher: dict[str, Any] = Field(exclude=True, repr=False)

    def save_interval(self) -> int:
        return 200

    def batches(self, training: Training) -> Iterator[Unrolls]:
        model, first = training.network.model, training.step
        if first >= self.steps:
            return
        rng, replay = np.random.default_rng([self.seed, first]), ReplayBuffer(REPLAY_FRAGMENTS)
        with Remote(self.ACTOR, self.teacher, model.config, [self.seed, first, 1]) as actor:
            old: int | None = None
            actor.submit(weights_of(model), first / self.steps, None)
            for step in range(first, self.steps):
                if (step - first) % self.UPDATES_PER_FRAGMENT == 0:
                    fragment, renewed = actor.result()
                    if old is not None:
                        replay.replace(old, renewed)
                    replay.add(fragment)
                    old = int(rng.integers(len(replay.fragments))) if self.REANALYSES else None
                    stale = None if old is None else replay.fragments[old]
                    actor.submit(weights_of(model), step / self.steps, stale)
                yield Unrolls(
                    *(part.to(training.device) for part in replay.sample(self.batch, rng))
                )

    def updater(self, training: Training) -> Update:
        # Cached casts would go stale when the optimiser steps.
        cast = torch.autocast(training.device.type, torch.bfloat16, self.bfloat16, False)
        update: Update = cast(super().updater(training))
        return update

    def losses(self, network: WorldModelLearner, batch: Unrolls, step: int) -> dict[str, Term]:
        model = network.model
        root = model.represent(batch.courts[:, :FRAME_STACK])
        # Half of the batch is enough for the dynamics, which see each sample five times.
        half = slice(len(batch.courts) // 2)
        prefixes = batch.rewards[:UNROLL, half].cumsum(0).clamp(-1, 1)
        start = Latent(*(part[half] for part in root))
        features, prefix = unroll(model, start, batch.actions[:UNROLL, half], prefixes)

        at_root = network.errors(root, batch, np.s_[:1, :])
        later = start._replace(features=features[1:].flatten(0, 1))
        unrolled = network.errors(later, batch, np.s_[1:, half])
        # Search stops counting at a point, so a value has to assume that none was scored.
        unrolled["value"] = unrolled["value"] * (prefixes == 0).flatten()
        # The root weighs as much as all unrolled steps together.
        losses = {name: at_root[name].mean() + unrolled[name].mean() for name in at_root}

        depth = 1 + step % UNROLL  # Only one: encoding real frames is most of an update's work.
        with torch.no_grad():
            real = model.represent(batch.courts[half, depth : depth + FRAME_STACK])
        similarity = F.cosine_similarity(network.predictor(features[depth]), real.features)
        losses |= {"prefix": prefix.mean(), "consistency": 1 - similarity.mean()}
        return {name: Term(losses[name], self.batch, weight) for name, weight in WEIGHTS.items()}


class SelfPlay(Distillation):
    """The model's own search plays, and makes half of each target."""

    ACTOR = SelfPlayer
    REANALYSES = True
    UPDATES_PER_FRAGMENT = 16


def train_expert(settings: ExpertSettings, run: Stage, device: torch.device) -> dict[str, Any]:
    """Train a teacher and then an expert. Games and the teacher stay on the CPU.

    Args:
        settings: As `for_device` gives them.
    """
    steps, teacher_steps, seed = settings.steps, settings.teacher_steps, settings.seed
    assert teacher_steps is not None
    next_seed = (seed + 1) % MAX_SEED  # For the second stage of each network.
    with seeded(seed):
        teacher = Teacher()
    with seeded(seed):
        config = WorldModelConfig(discount=DISCOUNT, sparse_encoder=settings.sparse_encoder)
        learner = WorldModelLearner(WorldModel(config)).to(device)

    def train_stage(name: str, method: Method, network: nn.Module) -> None:
        optimiser, where = method.optimiser(network), device_of(network)
        training = Training(network, optimiser, run.stage(name), ALONE, where)
        train(method, training, f"Expert, {name}", save=lambda folder: None)

    with at_most_threads(max(1, torch.get_num_threads() - 1)):  # The actor needs a core.
        in_games, in_drills = -(-teacher_steps // 3), -(-teacher_steps * 2 // 3)
        train_stage("teacher-games", TeacherGames(steps=in_games, seed=seed), teacher)
        train_stage("teacher-drills", TeacherDrills(steps=in_drills, seed=next_seed), teacher)

        shared = settings.model_dump(include={*Distillation.model_fields} - {"steps", "seed"})
        shared["teacher"], self_play = weights_of(teacher), -(-steps // 7)
        if steps > self_play:
            distillation = Distillation(steps=steps - self_play, seed=seed, **shared)
            train_stage("distillation", distillation, learner)
        shared["learning_rate"] /= 10
        train_stage("self-play", SelfPlay(steps=self_play, seed=next_seed, **shared), learner)
    save_model(run.folder / MODEL_FILE, learner.model)
    return {"steps": steps}
