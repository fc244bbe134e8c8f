"""Our loaders and batches in the real Lightning, Accelerate and `Trainer`."""

import json

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import concatenate, recursively_apply, slice_tensors
from oracles import ROOT
from running import started, torchrun
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import pong_mcts
from pong_mcts import collate_sequences, collate_steps, make_loader


class Listener(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.labels.steps))
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [8, 6])
def test_lightning_resumes_to_the_batches_of_an_unbroken_fit(short_games, tmp_path, stop):
    def fit(checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, every_n_train_steps=None if stop == 8 else 6
        )
        model, trainer = Listener(), lightning.Trainer(max_epochs=4, callbacks=[saver], **quiet)
        loader = make_loader(short_games, split="test", batch_size=4, window=10)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return model.seen

    unbroken = fit()
    assert len({str(steps) for _, steps in unbroken}) == 16
    assert fit(tmp_path / f"step={stop}.ckpt") == unbroken[stop:]


def test_accelerate_hands_on_a_streams_batches_whole(short_games):
    def batches():
        rows = pong_mcts.load(short_games, "light", "test", streaming=True)
        return DataLoader(rows, batch_size=50, collate_fn=collate_steps)

    assert list(Accelerator(cpu=True).prepare(batches())) == list(batches())


def test_batches_can_be_joined_and_cut_with_their_labels(short_games):
    rows = pong_mcts.load(short_games, "light", "test")
    parts = [rows[60:64], rows[70:72], rows[80:84]]
    joined = concatenate([collate_sequences(parts[:2]), collate_sequences(parts[2:])])
    assert joined == collate_sequences(parts)
    assert slice_tensors(joined, slice(1, 3)) == collate_sequences(parts[1:])
    assert len(joined) == 3 and "hidden_states" not in joined and len(joined.keys()) > 3


def test_a_batchs_keys_do_not_depend_on_what_its_tensors_hold(short_games):
    batch = collate_steps([*pong_mcts.load(short_games, "light", "test").select(range(3))])
    blank = recursively_apply(torch.zeros_like, batch)  # As the other ranks may first have it.
    assert "scores" in batch["labels"] and list(blank["labels"]) == list(batch["labels"])
    assert list(blank.to("cpu")["labels"]) == list(batch["labels"])


@pytest.mark.slow
def test_two_processes_share_the_rows_under_accelerate_and_lightning(short_games, tmp_path):
    command = *torchrun(), ROOT / "tests/support/in_frameworks.py", short_games, tmp_path
    with started(*command, log=tmp_path / "log") as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()[-3000:]
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for framework in ("accelerate", "lightning"):
        assert sorted(reports[0][framework] + reports[1][framework]) == list(range(130))


def test_the_trainer_takes_collated_windows(short_games, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, observations, labels, **_):
            seen.append(labels.target_ids.shape)
            logits = self.bias.expand(*observations.shape[:2], 6)
            return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels["target_ids"])}

    seen, rows = [], pong_mcts.load(short_games, "light", "test")
    options = {"per_device_train_batch_size": 3, "remove_unused_columns": False, "use_cpu": True}
    arguments = TrainingArguments(
        tmp_path, max_steps=2, save_strategy="no", report_to=[], **options
    )
    model = Model(1, 6)
    before = model.bias.clone()
    Trainer(model, arguments, collate_sequences, pong_mcts.windows(rows, 10)).train()
    assert seen == [(3, 10)] * 2 and not torch.equal(model.bias, before)
