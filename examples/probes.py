"""What do hidden states know? Linear probes to the positions in the config `details`.

    pong-mcts build data --config default --config details --episodes 5
    python examples/probes.py data --plot probes.png

Probes are scored on the last two games and fitted on the others. An imagined state follows the
actions that were played, and is read by a probe of its own depth.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from matplotlib.figure import Figure

import pong_mcts

POSITIONS = "ball_x", "ball_y", "player_y", "enemy_y"
DEPTH = 5
Samples = dict[str, tuple[torch.Tensor, torch.Tensor]]  # States and positions, by the states' kind.


@torch.no_grad()
def samples(data: Path, episodes: list[int], stride: int) -> Samples:
    model: pong_mcts.WorldModel = pong_mcts.load_agent("expert").world_model
    torch.manual_seed(0)
    untrained = pong_mcts.WorldModel(model.config)
    found: dict[str, list[tuple[torch.Tensor, ...]]] = {}
    for batch in pong_mcts.make_loader(
        data,
        episodes=episodes,
        batch_size=256,
        window=DEPTH + 1,
        stride=stride,
        frame_stack=4,
        hidden_states=True,
        columns=[*POSITIONS, "ball_off_court"],
    ):
        assert batch.hidden_states is not None
        on = (batch.mask & ~batch.columns["ball_off_court"]).all(1)
        positions = torch.stack([batch.columns[name][on] for name in POSITIONS], dim=2)
        latent = model.from_hidden_states(batch.hidden_states[on, 0])
        blind = untrained.represent(batch.observations[on, 0]).cells
        found.setdefault("untrained", []).append((blind.flatten(1), positions[:, 0]))
        for depth in range(DEPTH + 1):
            kind = f"imagined {depth}" if depth else "hidden state"
            found.setdefault(kind, []).append((latent.cells.flatten(1), positions[:, depth]))
            latent = model.dynamics(latent, batch.actions[on, depth])
    return {
        kind: (torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts]).float())
        for kind, parts in found.items()
    }


def probe_errors(train: tuple[torch.Tensor, ...], test: tuple[torch.Tensor, ...]) -> np.ndarray:
    """The mean absolute error of ridge regression, for each position."""
    centre, middle = (part.mean(0) for part in train)
    x, y = train[0] - centre, train[1] - middle
    gram = (x.T @ x).double()
    gram += 0.01 * gram.diagonal().mean() * torch.eye(len(gram))
    weights = torch.linalg.solve(gram, (x.T @ y).double()).float()
    return ((test[0] - centre) @ weights + middle - test[1]).abs().mean(0).numpy()


def main(
    data: Path,
    plot: Annotated[Path | None, typer.Option(help="A new picture.")] = None,
    stride: Annotated[int, typer.Option(help="Steps between samples.")] = 2,
) -> None:
    games = pong_mcts.make_loader(data, batch_size=1, window=1).episode_ids
    cut = max(1, len(games) - 2)
    train, test = samples(data, games[:cut], stride), samples(data, games[cut:], stride)
    errors = {kind: probe_errors(train[kind], test[kind]) for kind in train}
    print(f"{'error in console pixels':<24}", *(f"{name:>9}" for name in POSITIONS))
    for kind, row in errors.items():
        print(f"{kind:<24}", *(f"{error:>9.1f}" for error in row))
    if plot:
        figure = Figure((7, 3), layout="constrained")
        axes, table = figure.subplots(), np.array(list(errors.values()))
        for column, name in enumerate(POSITIONS):
            axes.plot(range(1, len(table)), table[1:, column], f"C{column}o-", label=name)
            axes.plot(0, table[0, column], f"C{column}o")
        axes.set_xticks(range(len(table)), [kind.replace(" ", "\n") for kind in errors])
        axes.set(ylabel="mean error, console pixels", ylim=(0, None))
        figure.legend(loc="outside right upper")
        with open(plot, "xb") as file:
            figure.savefig(file, format=plot.suffix[1:])


if __name__ == "__main__":
    typer.run(main)
