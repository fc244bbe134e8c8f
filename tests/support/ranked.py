"""What `test_ranks.py` runs under `torchrun`, and also alone for comparison."""

import json
import sys
from pathlib import Path

import torch

from pong_mcts import ImpalaLearner, ImpalaLearnerHyperparameters, Rollouts, fit, join_ranks
from pong_mcts.errors import PongError
from pong_mcts.nets import optimiser
from pong_mcts.train import method

# Windows end with their games, so the ranks' masks differ. The passes' last batches are uneven.
METHODS = {
    "bc": {"method": "bc", "steps": 4, "batch": 58},
    "lstm": {"method": "bc", "steps": 4, "core": "normal", "batch": 80},
    "pc": {"method": "pc", "steps": 3, "batch": 58},
    "future": {"method": "pc", "steps": 3, "batch": 58, "procedure": "future", "depth": 3},
    "impala": {"method": "impala", "steps": 4, "batch": 80},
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

    method.descend = descend
    try:
        for name, settings in METHODS.items():
            fit(source=data, out=out / name, games=1, **settings)
    finally:
        method.descend = optimiser.descend
    return found


def refusal(work):
    try:
        work()
    except PongError as error:
        return str(error)


def resumed(data, out):
    """Stop after two updates, and go on. Only the first rank sees the folder."""
    settings = METHODS["bc"] | {"source": data, "out": out, "games": 1}
    scales = iter([1, 1, float("nan")])
    method._SAVE_EVERY = 1
    method.descend = lambda chosen, loss, *rest: optimiser.descend(
        chosen, loss * next(scales), *rest
    )
    stopped = refusal(lambda: fit(**settings))
    method.descend = optimiser.descend
    fit(**settings, resume=True)
    return stopped


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    ranks = join_ranks()
    runs = out / f"rank-{ranks.rank}"
    torch.save(compared(data, runs), out / f"{ranks.rank}.pt")
    settings = {"online": True, "steps": 128, "parallel_games": 4, "batch": 32, "workers": 1}
    report = {
        "learner": [learner_update(ranks, sum_losses) for sum_losses in (False, True)],
        "stopped": resumed(data, runs / "resumed"),
        "online": fit("impala", out=runs / "online", **settings),
        "refusals": [
            refusal(lambda: fit("bc", data, out=runs / "bc")),
            refusal(lambda: fit("bc", data, out=runs / "no", batch=9)),
            refusal(lambda: fit("bc", data, out=runs / "no", seed=ranks.rank)),
            refusal(lambda: fit("expert", out=runs / "no")),
        ],
    }
    (out / f"{ranks.rank}.json").write_text(json.dumps(report))
