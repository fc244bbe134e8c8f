"""Behaviour cloning: from pixels, predict what the expert chose."""

import time
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.dataset.source import info
from pong_mcts.errors import check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig
from pong_mcts.ops.losses import cloning_loss
from pong_mcts.progress import progress_bar, say
from pong_mcts.spec import FRAME_STACK, MAX_SEED, NUM_ACTIONS
from pong_mcts.train.optimiser import Muon, descend, learning_rate
from pong_mcts.train.run import MAX_UPDATES, check_run_folder, open_run, pick_device
from pong_mcts.train.state import restore_state, save_state

STATE_FILE = "state.safetensors"
_SAVE_EVERY = 500


@dataclass(frozen=True)
class CloningSettings:
    """
    Attributes:
        steps: Updates.
        core: `none`, or the recurrent encoder's type.
        labels: `search` learns the visit counts, which ignore the recorded noise, wherever the
            data has them; `action` learns the action that was taken.
        batch: Labelled steps in an update.
        window, burn_in: For a recurrent core. Without one, steps are drawn singly.
    """

    steps: int = 6_000
    core: str = "none"
    labels: str = "search"
    seed: int = 0
    batch: int = 192
    window: int = 8
    burn_in: int = 2
    learning_rate: float = 4e-3
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1, MAX_UPDATES)
        check_choice("core", self.core, CORES)
        check_choice("labels", self.labels, ("search", "action"))
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("window", self.window)
        check_count("batch", self.batch, self.window)


def train_bc(
    source: StrPath | datasets.DatasetDict | None,
    out: StrPath,
    settings: CloningSettings,
    *,
    config: str | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """Clone `source`'s train split from random weights into the folder `out`.

    Args:
        source: A dataset folder, a Hub id, the splits from `load_dataset`, or `None` for the
            bundled release.
        config: If left out, `light`, or else the dataset's first.

    Returns:
        The results that `run.json` also keeps.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    check_run_folder(out, resume)
    train, held_out = make_loaders(source, config, settings)
    recorded = {"method": "bc", **asdict(settings), "data": train.state_dict()["data"]}

    with open_run(out, recorded, resume) as results:
        began = time.monotonic()
        torch.manual_seed(settings.seed)
        policy = Policy(PolicyConfig(core=settings.core)).to(where)
        optimiser = Muon(policy, settings.weight_decay)
        done = restore_state(out / STATE_FILE, policy, optimiser)
        train.seek(done)
        batches = islice(chain.from_iterable(repeat(train)), settings.steps - done)

        with progress_bar("Cloning", settings.steps, "update", initial=done) as bar:
            for step, batch in enumerate(batches, start=done + 1):
                loss = loss_of(policy, batch.to(where), settings.labels)
                rate = learning_rate(settings.learning_rate, step - 1, settings.steps)
                descend(optimiser, loss, rate)
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
                if step % _SAVE_EVERY == 0 or step == settings.steps:
                    save_state(out / STATE_FILE, policy, optimiser, step)
                    save_model(out / MODEL_FILE, policy)
        if done == settings.steps:  # The run may have been killed between its two last writes.
            save_model(out / MODEL_FILE, policy)

        results |= {
            "steps": settings.steps,
            "accuracy": accuracy(policy, held_out, settings.labels, where) if held_out else None,
            "train_games": train.episode_ids,
            "held_out_games": held_out.episode_ids if held_out else [],
            "seconds": round(time.monotonic() - began, 1),
        }
    return results


def make_loaders(
    source: Any, config: str | None, settings: CloningSettings
) -> tuple[Loader, Loader | None]:
    """Loaders of games to train on and of other games to measure on.

    Neighbouring rows are nearly the same, so only whole games are held out: the validation
    split, or else the last training game.
    """
    if isinstance(source, datasets.DatasetDict):
        splits = dict(source)
    else:
        configs = info(source)["configs"]
        config = config or ("light" if "light" in configs else next(iter(configs)))
        check_choice("config", config, configs)
        splits = dict.fromkeys(configs[config]["splits"], source)
    window, burn_in = (1, 0) if settings.core == "none" else (settings.window, settings.burn_in)
    loader = partial(
        make_loader,
        config=config or "default",
        batch_size=settings.batch // window,
        window=window,
        burn_in=burn_in,
        frame_stack=FRAME_STACK,
        seed=settings.seed,
    )
    check_choice("split", "train", splits)
    train = loader(splits["train"])
    if "validation" in splits:
        return train, loader(splits["validation"], split="validation")
    *games, last = train.episode_ids
    if not games:
        say("The data has one game, so none is held out and there is no accuracy to report.")
        return train, None
    return loader(splits["train"], episodes=games), loader(splits["train"], episodes=[last])


def targets_of(batch: Batch, labels: str) -> Tensor:
    """`[B, T, A]` probabilities: the search's visit shares, or the action where it has none."""
    taken = torch.nn.functional.one_hot(batch.actions, NUM_ACTIONS).float()
    if labels == "action" or batch.visit_counts is None:
        return taken
    visits = batch.visit_counts.sum(dim=-1, keepdim=True)
    return torch.where(visits > 0, batch.visit_counts / visits.clamp(min=1), taken)


def loss_of(policy: Policy, batch: Batch, labels: str) -> Tensor:
    logits, _ = policy(batch.observations, batch.lengths)
    return cloning_loss(logits, targets_of(batch, labels), batch.labels.assistant_mask.bool())


@torch.inference_mode()
def accuracy(policy: Policy, loader: Loader, labels: str, device: torch.device) -> float:
    """The share of steps at which the policy's favourite action is the label's."""
    right = steps = 0
    for batch in loader:
        batch = batch.to(device)
        logits, _ = policy(batch.observations, batch.lengths)
        mask = batch.labels.assistant_mask.bool()
        right += int((logits.argmax(-1) == targets_of(batch, labels).argmax(-1))[mask].sum())
        steps += int(mask.sum())
    return right / steps
