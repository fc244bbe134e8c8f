"""The games that an offline run trains on, and the ones that it is measured on."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.transitions import make_transitions
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import Games
from pong_mcts.errors import PongError, check_count, summary
from pong_mcts.nets.modules import can_pin, device_of, scratch_copy
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.runtime.torch_state import seed_everything
from pong_mcts.search.gumbel import halving_schedule
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.method import Method
from pong_mcts.train.model import played_part

_VALIDATION_BATCHES = 20


class TrainingData:
    """A method's loaders on some games.

    Neighbouring rows are nearly the same, so only whole games are held out: `validation`, or else
    the last training game. A task trains on all of its games, and reports its validation losses.

    Args:
        kept: Settings that the data must not change, because a resumed run began with them.
        cropped: Whether the batches hold cropped frames.

    Attributes:
        method: With the settings that depend on the games filled in.
        loader: This rank's part of its batches.
    """

    def __init__(
        self,
        method: Method,
        games: Games,
        validation: Games | None,
        ranks: Ranks,
        device: torch.device,
        *,
        kept: Mapping[str, Any],
        cropped: bool,
    ) -> None:
        self._ranks, self._task, self.config = ranks, games.task, games.config
        self._options: dict[str, Any] = {"cropped": True} if cropped else {}
        method = method.adapted(games.columns).model_copy(update=kept)
        method.loader()  # Refuses sizes that do not fit, before anything is read.
        if any(map(_is_by_gumbel, games)):
            method = method.for_gumbel()
        ids = games.ids
        if self._task is None and validation is None and len(ids) > 1:
            ids, validation = ids[:-1], games.select(ids[-1:])
        method, ids = method.for_games({i: games.get(i).score for i in _choose(games, ids, method)})
        self.method, self._validation = method.model_copy(update=kept), validation
        self.loader = self._training_loader(games, ids, device)
        self._held_out = self._windows(validation) if validation and self._task is None else None

    def validation_losses(self, network: nn.Module, step: int) -> dict[str, float]:
        """The loss terms on a task's validation games, after `step` updates."""
        if self._task is None or not self._validation:
            return {}
        try:
            return _mean_losses(self.method, network, self._validation_loader, step - 1)
        # A loss that needs gradients, or data without those games, must not cost the run.
        except (LookupError, PongError, RuntimeError, TypeError) as error:
            say(f"The validation losses could not be computed ({summary(error)}).")
            return {}

    def results(self, network: nn.Module) -> dict[str, Any]:
        """The games that were used, and how the trained network does on the others."""
        held_out = self._held_out
        results: dict[str, Any] = {
            "accuracy": None if held_out is None else _accuracy(self.method, network, held_out),
            "train_games": self.loader.episode_ids,
            "held_out_games": [] if held_out is None else held_out.episode_ids,
        }
        if self._task is not None:
            losses = partial(self.validation_losses, network, self.method.steps)
            results["validation_games"] = self._validation.ids if self._validation else []
            results["validation_losses"] = self._ranks.first_does(losses)
        return results

    def _training_loader(self, games: Games, ids: list[int], device: torch.device) -> Loader[Any]:
        ranks, own = self._ranks, self.method.loader()
        size = ranks.share("windows in a batch", own.keywords["batch_size"])
        options = {"batch_size": size, "rank": ranks.rank, "world_size": ranks.size}
        make = self._loader(games, episodes=ids, **options, **_read_ahead(own, device))
        loader = make()
        full, rest = divmod(loader.samples, size * ranks.size)
        # Batch norm, for one, cannot train on a last batch of a single sample.
        is_too_small = size > 1 and rest < 2 * ranks.size
        if full and rest and (own.keywords.get("drop_last") or is_too_small):
            return make(drop_last=True)
        return loader

    @cached_property
    def _validation_loader(self) -> Loader[Any]:
        """The method's own kind of batches."""
        return self._loader(self._validation, seed=0)()

    def _windows(self, games: Games) -> Loader[Batch]:
        """Windows that label each held-out step once."""
        burn_in = self.method.loader().keywords.get("burn_in", 0)
        sizes = {"batch_size": 32, "window": 8, "burn_in": burn_in, "frame_stack": FRAME_STACK}
        return make_loader(games, shuffle=False, rank=0, world_size=1, **sizes)

    def _loader(self, games: Games | None, **options: Any) -> partial[Loader[Any]]:
        fixed = {"frame_stack": FRAME_STACK, "seed": self.method.seed, "rank": 0, "world_size": 1}
        make = partial(self.method.loader(), games, **fixed | self._options | options)
        make.keywords.pop("drop_last", None)
        return make


def _mean_losses(
    method: Method, network: nn.Module, loader: Loader[Any], step: int
) -> dict[str, float]:
    """Each of the method's loss terms, averaged over the loader's first batches."""
    sums: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    loader.seek(0)
    with scratch_copy(network) as copy:
        seed_everything(0, device := device_of(copy))
        for batch in islice(loader, max(1, _VALIDATION_BATCHES // method.ROUND)):
            batch = method.prepare(copy, method.to_device(batch, device))
            for name, term in method.losses(copy, batch, step).items():
                sums[name] += float(term.mean) * float(term.size)
                sizes[name] += float(term.size)
    return {name: total / sizes[name] for name, total in sums.items() if sizes[name]}


def _accuracy(method: Method, network: nn.Module, loader: Loader[Batch]) -> float | None:
    """The share of steps at which the player's most likely action is the target's."""
    right = steps = 0
    with scratch_copy(network) as copy:
        if (player := played_part(method, copy)) is None:
            player = method.player(copy)
        for batch in loader:
            batch = batch.to(device_of(copy))
            if (logits := method.logits(player, batch)) is None:
                return None
            mask = batch.labels.assistant_mask.bool()
            right += int(((logits.argmax(-1) == method.targets(batch).argmax(-1)) & mask).sum())
            steps += int(mask.sum())
    return right / steps


def _read_ahead(loader: partial[Any], device: torch.device) -> dict[str, Any]:
    """Loader options that keep an accelerator fed. The method's own choices come first."""
    if device.type == "cpu" or loader.func not in (make_loader, make_transitions):
        return {}
    options = {"num_workers": 1, "pin_memory": can_pin(device)}
    return {name: value for name, value in options.items() if name not in loader.keywords}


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


def _choose(games: Games, ids: list[int], method: Method) -> list[int]:
    """Those of `ids` that the settings `games` and `spread` ask for."""
    if method.games is None:
        method.refuse_changed("spread", because="all games are used")
        return ids
    check_count("games", method.games, 1, len(ids))
    if method.spread:
        return [ids[(2 * i + 1) * len(ids) // (2 * method.games)] for i in range(method.games)]
    if (first := ids[: method.games]) != ids:
        note = f"Training on the first {len(first)} of {len(ids)} games, not a random sample."
        noise = _noise_note(games.select(ids), len(first))
        say(f"{note}{noise} `--spread` takes games from all over.")
    return first


def _noise_note(games: Games, first: int) -> str:
    if (column := "behaviour_logprob") not in games.columns:
        return ""
    probabilities = [np.exp(game.read([column])[column]).mean() for game in games]
    some, every = np.mean(probabilities[:first]), np.mean(probabilities)
    if not abs(some - every) > 0.05:
        return ""
    return (
        f" They have {'less' if some > every else 'more'} noise (epsilon): their actions' mean "
        f"probability is {some:.2f}, against {every:.2f} in all."
    )
