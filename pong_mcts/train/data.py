"""The games that an offline run trains on, and the ones that it is measured on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from statistics import fmean
from typing import Any, TypeAlias

import datasets
import numpy as np
import torch
from torch import nn

from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.transitions import make_transitions
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import CHECK_GAMES, Games, Sources, open_games, open_training_games
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import DataError, ShapeError, UsageError, check_count
from pong_mcts.migrations import training_games
from pong_mcts.nets.modules import can_pin, device_of
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.search.mcts import MAX_SIMULATIONS, halving_schedule
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.attributes import scratch
from pong_mcts.train.method import Method, checked_terms, following_data, hook_of, returned
from pong_mcts.train.methods import builtin_name
from pong_mcts.train.model import played_part, plays_with_player

# Arguments of a loader that say which games it reads, or which share of them.
_CHOSEN_BY_FIT = "source", "config", "split", "task", "episodes", "revision", "rank", "world_size"
_EXPERT_RETURN = 15  # Games with a higher mean return have too few lost points to learn values.

Data: TypeAlias = "Sources | datasets.DatasetDict"
Splits: TypeAlias = tuple[Games, Games | None]  # To train on, and to validate on.


def open_splits(
    method: Method,
    name: str,
    source: Data,
    config: str | None,
    task: str | None,
    record: Mapping[str, Any],
) -> Splits:
    """The games that `fit`'s arguments name, with the columns that the method `name` needs.

    Args:
        record: The `run.json` of the run that is resumed, or else nothing.
    """
    assert method.CONFIG is not None
    if config is None and isinstance(record.get("config"), str) and not isinstance(source, tuple):
        config = record["config"]
    if task is not None:
        find_task(task, method.needs(), f"The method {name}")
        method.refuse_changed("games", "spread", because="a task's games are fixed")
        if isinstance(source, list) and source:
            source, task = [(open_games(task=task, columns=method.needs()), None), *source], None
    games, validation = open_training_games(
        source, config=config, task=task, prefer=method.CONFIG, columns=method.COLUMNS
    )
    if missing := [column for column in method.COLUMNS if column not in games.columns]:
        where = f"the config {games.config!r} of this data" if games.config else "this data"
        raise DataError(
            f"The method {name} needs the columns {missing}, which {where} lacks. "
            "Use another config, or `train bc`."
        )
    return training_games(record, games, validation)


class TrainingData:
    """A method's loaders on the games to train on, and on the validation games, if any.

    A task reports the losses on its validation games, and any other data the accuracy.

    Args:
        kept: Settings that the data must not change, because a resumed run began with them.
        is_own: Whether the batches go to a network that was passed to `fit`.

    Attributes:
        method: With the settings that depend on the games filled in.
        loader: This rank's part of its batches.
        of_task: What a run on a task records of it.
    """

    def __init__(
        self,
        method: Method,
        splits: Splits,
        ranks: Ranks,
        device: torch.device,
        *,
        kept: Mapping[str, Any],
        is_own: bool,
    ) -> None:
        games, self._validation = splits
        self._games, self._ranks, self._is_own = games, ranks, is_own
        self.task, self.config = games.task, games.config
        self.of_task = {"task": self.task, "task_hash": TASKS[self.task].hash} if self.task else {}
        if method.games is not None and "spread" not in method.model_fields_set:
            method = method.model_copy(update={"spread": True})
        method = returned(method, "adapted", Method, games.columns).model_copy(update=kept)
        if not following_data(type(method)):
            _loader_of(method)  # Refuses sizes that do not fit, before anything is read.
        if any(map(_is_by_gumbel, games)):
            method = method.for_gumbel()
        if "behaviour_logprob" in method.needs() and _is_exploring(games):
            method = method.with_defaults(method.EXPLORING_DEFAULTS)
        method, ids = _choose(method, games)
        if fmean(games.get(i).score for i in ids) > _EXPERT_RETURN:
            method = method.with_defaults(method.EXPERT_DEFAULTS)
        self.method = method.model_copy(update=kept)
        self.loader = self._training_loader(games.select(ids), device)

    def check_games(self, games: Games) -> None:
        """Refuse any but the task's training games, because the run will carry its hash."""
        ids = set(self._games.ids)
        for game in games:
            if (game.task, game.split) != (self.task, self._games[0].split) or game.id not in ids:
                raise UsageError(
                    f"{type(self.method).__name__} reads the game {game.id}, which is not one of "
                    f"the training games of the task {self.task}. Read only those, or give a "
                    "dataset in place of the task."
                )

    def check(self, network: nn.Module) -> None:
        """Refuse now what would go wrong in measuring the trained network, or in its play."""
        frames = _loader_of(self.method).keywords.get("frame_stack", FRAME_STACK)
        if frames != FRAME_STACK and plays_with_player(self.method, network):
            raise UsageError(
                f"`loader` asks for frame_stack={frames}, but the default agent is shown "
                f"{FRAME_STACK} frames. Return `load_agent(network, frame_stack=...)` from `agent`."
            )
        try:
            self._ranks.first_does(lambda: self.validation_losses(network, 1, batches=1))
        except Exception as error:
            error.add_note(
                "This was a trial of `losses` on the task's validation games. If it cannot take "
                "the loader's batches, override `validation_batches`."
            )
            raise
        self._accuracy(network, batches=1)

    def validation_losses(
        self, network: nn.Module, step: int, batches: int | None = None
    ) -> dict[str, float]:
        """The mean of each loss term on a task's validation games, after `step` updates."""
        if self.task is None or not self._validation:
            return {}
        sums: dict[str, float] = defaultdict(float)
        sizes: dict[str, float] = defaultdict(float)
        self._validation_loader.seek(0)
        with scratch(self.method, network) as (method, copy), seeded(0, device_of(copy)):
            every = hook_of(method, "validation_batches")(copy, self._validation_loader)
            for batch in islice(every, batches):
                try:
                    terms = method.losses(copy, batch, step - 1)
                except RuntimeError:  # It may need gradients, as a gradient penalty does.
                    with torch.enable_grad():
                        terms = method.losses(copy, batch, step - 1)
                for name, term in checked_terms(terms).items():
                    sums[name] += term.mean.item() * float(term.size)
                    sizes[name] += float(term.size)
        return {name: total / sizes[name] for name, total in sums.items() if sizes[name]}

    def results(self, network: nn.Module) -> dict[str, Any]:
        """The games that were used, and how the trained network does on the others."""
        ids = self._validation.ids if self._validation else []
        results: dict[str, Any] = self.of_task | {
            "accuracy": self._accuracy(network),
            "train_games": self.loader.episode_ids,
            "held_out_games": ids if self.task is None else [],
        }
        if self.task is not None:
            losses = partial(self.validation_losses, network, self.method.steps)
            results["validation_games"] = ids
            results["validation_losses"] = self._ranks.first_does(losses)
        return results

    def _accuracy(self, network: nn.Module, batches: int | None = None) -> float | None:
        """The share of held-out steps at which the player's most likely action is the target's."""
        keywords = _loader_of(self.method).keywords
        frames, burn_in = keywords.get("frame_stack", FRAME_STACK), keywords.get("burn_in", 0)
        if self.task is not None or not self._validation:
            return None
        sizes = {"batch_size": 32, "window": 8, "burn_in": burn_in, "frame_stack": frames}
        loader = make_loader(self._validation, shuffle=False, rank=0, world_size=1, **sizes)
        right = steps = 0
        with scratch(self.method, network) as (method, copy):
            if (player := played_part(method, copy)) is None:
                player = method.player(copy)
            for batch in islice(loader, batches):
                batch = batch.to(device_of(copy))
                if (logits := method.logits(player, batch)) is None:
                    return None
                mask, targets = batch.labels.assistant_mask.bool(), method.targets(batch)
                for hook, scores in {"logits": logits, "targets": targets}.items():
                    if (shape := [*getattr(scores, "shape", ())])[:-1] != [*mask.shape]:
                        wanted = [*mask.shape, NUM_ACTIONS]
                        raise ShapeError(f"`{hook}` must return the shape {wanted}, got {shape}.")
                right += int(((logits.argmax(-1) == targets.argmax(-1)) & mask).sum())
                steps += int(mask.sum())
        return right / steps

    def _training_loader(self, games: Games, device: torch.device) -> Loader[Any]:
        ranks, own = self._ranks, _loader_of(self.method)
        size = ranks.share("windows in a batch", own.keywords["batch_size"])
        options = {"batch_size": size, "rank": ranks.rank, "world_size": ranks.size}
        make = self._loader(games, **options, **_read_ahead(own, device))
        if not isinstance(loader := make(), Loader) or loader.episode_ids != games.ids:
            raise UsageError("`loader` must make a `Loader` of the games that it is called with.")
        full, rest = divmod(loader.samples, size * ranks.size)
        # Batch norm, for one, cannot train on a last batch of a single sample.
        is_too_small = size > 1 and rest < 2 * ranks.size
        if full and rest and own.keywords.get("drop_last", is_too_small):
            return make(drop_last=True)
        return loader

    @cached_property
    def _validation_loader(self) -> Loader[Any]:
        """The method's own kind of batches."""
        return self._loader(self._validation, seed=0, rank=0, world_size=1)()

    def _loader(self, games: Games | None, **options: Any) -> partial[Loader[Any]]:
        method, own = self.method, _loader_of(self.method)
        defaults: dict[str, Any] = {"frame_stack": FRAME_STACK, "seed": method.seed}
        if method.CROPPED and not self._is_own:
            defaults["cropped"] = True
            if builtin_name(type(method)):  # Nobody's code will change these batches in place.
                defaults["share_frames"] = True
        make = partial(own, games, **defaults | own.keywords | options)
        make.keywords.pop("drop_last", None)
        return make


@contextmanager
def reading_only(data: TrainingData | None) -> Iterator[None]:
    """Inside the block, `load` and any loader refuse games that are not the task's."""
    token = CHECK_GAMES.set(data.check_games if data and data.task else None)
    try:
        yield
    finally:
        CHECK_GAMES.reset(token)


def _loader_of(method: Method) -> partial[Loader[Any]]:
    loader: partial[Loader[Any]] = returned(method, "loader", partial)
    if "batch_size" not in loader.keywords:
        raise UsageError("`loader` must set `batch_size`, as a keyword of its `partial`.")
    chosen = [name for name in _CHOSEN_BY_FIT if loader.keywords.get(name) is not None]
    if loader.args and loader.func in (make_loader, make_transitions):
        chosen.append("source")
    if chosen:
        raise UsageError(
            f"`loader` sets `{chosen[0]}`, but `fit` chooses the games and shares them out. Give "
            "the data to `fit`, and choose among its games in `for_games`."
        )
    return loader


def _read_ahead(loader: partial[Any], device: torch.device) -> dict[str, Any]:
    """Loader options that keep an accelerator fed. The method's own choices come first."""
    if device.type == "cpu" or loader.func not in (make_loader, make_transitions):
        return {}
    options = {"num_workers": 1, "pin_memory": can_pin(device)}
    return {name: value for name, value in options.items() if name not in loader.keywords}


def _is_exploring(games: Games) -> bool:
    """Whether the median probability of the action taken is below a half."""
    logprobs = [game.read(["behaviour_logprob"])["behaviour_logprob"] for game in games]
    return bool(np.median(np.concatenate(logprobs)) < np.log(0.5))


def _is_by_gumbel(game: Game) -> bool:
    """Whether it was played by Gumbel search, whose sorted visit counts are alike at each step."""
    if not {"visit_counts", "search_path"} <= {*game.columns}:
        return False
    chunks = game.chunks(["visit_counts"])
    return all(_is_sequential_halving(chunk["visit_counts"]) for chunk in chunks)


def _is_sequential_halving(visit_counts: np.ndarray) -> bool:
    simulations = int(visit_counts[0].sum())
    if not 1 < simulations <= MAX_SIMULATIONS:
        return False
    considered = np.bincount(halving_schedule(NUM_ACTIONS, simulations))
    pattern = (considered > np.arange(NUM_ACTIONS)[::-1, None]).sum(1)
    return bool((np.sort(visit_counts, axis=1) == pattern).all())


def _choose(method: Method, games: Games) -> tuple[Method, list[int]]:
    """What `for_games` makes of the games that the settings `games` and `spread` ask for."""
    ids, count = games.ids, method.games
    if count is None:
        method.refuse_changed("spread", because="all games are used")
    else:
        check_count("games", count, 1, len(ids))
        spread = [ids[(2 * i + 1) * len(ids) // (2 * count)] for i in range(count)]
        ids = spread if method.spread else ids[:count]
    match method.for_games({i: games.get(i).score for i in ids}):
        case (Method() as adapted, Iterable() as found) if (chosen := [*found]) and {*chosen} <= {
            *ids
        }:
            return adapted, chosen
    raise UsageError("`for_games` must return the method, and one or more of the ids it was given.")
