"""What `test_frameworks.py` runs under `torchrun`: the steps that each rank is given."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import pong_mcts

data, out = sys.argv[1:]
report = {"lightning": []}


class Listener(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        report["lightning"] += batch.steps.tolist()
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader = pong_mcts.make_transitions(data, split="test", batch_size=16)  # Before there are ranks.
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(
    Listener(), loader
)

rows = pong_mcts.load(data, "light", "test", streaming=True)
batches = DataLoader(rows, batch_size=13, collate_fn=pong_mcts.collate_steps)
report["accelerate"] = [s for b in Accelerator(cpu=True).prepare(batches) for s in b.labels.steps]
Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(report))
torch.distributed.destroy_process_group()
