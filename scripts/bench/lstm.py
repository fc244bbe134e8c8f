"""The layer-norm LSTM against the plain per-step formula, forward and backward, on one thread.

python scripts/bench/lstm.py
"""

from collections.abc import Callable

import torch
import typer
from timing import race
from torch import Tensor

from pong_mcts import LSTM


def plain_formula(lstm: LSTM, inputs: Tensor) -> Tensor:
    h = c = inputs.new_zeros(inputs.shape[1], lstm.hidden_size)
    outputs = []
    for x in inputs.unbind():
        gates = lstm.norm[0](x @ lstm.wx[0]) + lstm.norm[1](h @ lstm.wh[0]) + lstm.bias[0]
        write, keep, show, candidate = gates.chunk(4, dim=1)
        c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
        h = show.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs)


def main(steps: int = 64, batch: int = 32, width: int = 256, rounds: int = 30) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    lstm = LSTM(width, width, 1, "LN")
    inputs = torch.randn(steps, batch, width, requires_grad=True)
    torch.testing.assert_close(lstm(inputs)[0], plain_formula(lstm, inputs), atol=1e-3, rtol=0)

    def both_ways(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward().sum(), [inputs, *lstm.parameters()])

    runners = {
        "ours": both_ways(lambda: lstm(inputs, list_next_state=False)[0]),
        "plain": both_ways(lambda: plain_formula(lstm, inputs)),
    }
    ours, plain = race(runners, rounds).values()
    print(f"ours {ours * 1e3:.1f} ms, plain formula {plain * 1e3:.1f} ms: {plain / ours:.2f}x")


if __name__ == "__main__":
    typer.run(main)
