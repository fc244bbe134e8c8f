"""What `test_ranks.py` runs under `torchrun`, and also alone for comparison."""

import json
import sys
from pathlib import Path

import torch

from pong_mcts import ImpalaLearner, ImpalaLearnerHyperparameters, Rollouts, join_ranks
from pong_mcts.errors import PongError
from pong_mcts.train import bc, journal, optimiser, pc
from pong_mcts.train.expert.pipeline import train_expert
from pong_mcts.train.impala import learner, offline, online

# Windows end with their games, so the ranks' masks differ. The passes' last batches are uneven.
METHODS = {
    "bc": (bc.train_bc, bc.CloningSettings(steps=4, games=1, batch=58)),
    "lstm": (bc.train_bc, bc.CloningSettings(steps=4, games=1, core="normal", batch=80)),
    "pc": (pc.train_pc, pc.ProcedureSettings(steps=3, games=1, batch=58)),
    "future": (
        pc.train_pc,
        pc.ProcedureSettings(steps=3, games=1, batch=58, procedure="future", depth=3),
    ),
    "impala": (offline.train_offline, offline.OfflineSettings(steps=4, games=1, rollouts=10)),
}


class Linear(torch.nn.Linear):
    def forward(self, observations, state, resets):
        outputs = super().forward(observations)
        return outputs[..., :6], outputs[..., 6]


def learner_update(ranks, sum_losses):
    """The first rank has two rollouts that are all padding, and the second has three."""
    torch.manual_seed(0)
    module, mask = Linear(3, 7), torch.arange(9)[:, None] < torch.tensor([0, 0, 9, 4, 1])
    parts = (
        torch.randn(10, 5, 3),
        torch.randint(6, (9, 5)),
        torch.rand(9, 5).log(),
        torch.randn(9, 5),
        torch.rand(9, 5) < 0.1,
    )
    mine = slice(None) if ranks.size == 1 else (slice(2), slice(2, 5))[ranks.rank]
    hps = ImpalaLearnerHyperparameters(sum_losses=sum_losses, cloning_coeff=0.3, grad_clip=1e9)
    results = ImpalaLearner(module, hps, ranks=ranks).update(
        Rollouts(*(part[:, mine] for part in parts), mask=mask[:, mine])
    )
    return results, module.weight.grad.flatten().tolist()


def compared(data, out):
    """Each method's gradients at each update."""
    found = {}

    def descend(chosen, *args):
        optimiser.descend(chosen, *args)
        weights = chosen.param_groups[0]["params"]
        found.setdefault(name, []).append(torch.cat([w.grad.flatten() for w in weights]))

    bc.descend = pc.descend = learner.descend = descend
    try:
        for name, (train, settings) in METHODS.items():
            train(data, out / name, settings)
    finally:
        bc.descend = pc.descend = learner.descend = optimiser.descend
    return found


def refusal(work):
    try:
        work()
    except PongError as error:
        return str(error)


def resumed(data, out):
    """Stop after two updates, and go on. Only the first rank sees the folder."""
    train, settings = METHODS["bc"]
    scales = iter([1, 1, float("nan")])
    journal._SAVE_EVERY = 1
    bc.descend = lambda chosen, loss, rate: optimiser.descend(chosen, loss * next(scales), rate)
    stopped = refusal(lambda: train(data, out, settings))
    bc.descend = optimiser.descend
    train(data, out, settings, resume=True)
    return stopped


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    ranks = join_ranks()
    runs = out / f"rank-{ranks.rank}"
    torch.save(compared(data, runs), out / f"{ranks.rank}.pt")
    settings = online.OnlineSettings(steps=128, tables=4, rollouts=2)
    report = {
        "learner": [learner_update(ranks, sum_losses) for sum_losses in (False, True)],
        "stopped": resumed(data, runs / "resumed"),
        "online": online.train_online(runs / "online", settings, workers=1),
        "refusals": [
            refusal(lambda: bc.train_bc(data, runs / "bc", bc.CloningSettings())),
            refusal(lambda: bc.train_bc(data, runs / "no", bc.CloningSettings(batch=9))),
            refusal(lambda: bc.train_bc(data, runs / "no", bc.CloningSettings(seed=ranks.rank))),
            refusal(lambda: train_expert(runs / "no")),
        ],
    }
    (out / f"{ranks.rank}.json").write_text(json.dumps(report))
