"""`pong-mcts train ...`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.output import run_text, show

app = Typer(help="Train a baseline or the expert.", no_args_is_help=True, rich_markup_mode=None)

Run = Annotated[Path, Option(help="A new or empty folder for the run.")]
Device = Annotated[str, Option(help="A torch device, such as cpu or cuda.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run that is in --out.")]


@app.command()
def bc(
    out: Run,
    data: o.Data = None,
    steps: Annotated[int | None, Option(help="Updates.", show_default="6000")] = None,
    core: Annotated[str, Option(help="A recurrent core: none, normal, pytorch or gru.")] = "none",
    config: Annotated[str | None, Option(help="The config.", show_default="light")] = None,
    labels: Annotated[str, Option(help="search (the visit counts) or action.")] = "search",
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Behaviour cloning, from random weights."""
    from pong_mcts.train.bc import CloningSettings, train_bc

    steps = CloningSettings.steps if steps is None else steps
    settings = CloningSettings(steps=steps, core=core, labels=labels, seed=seed)
    results = train_bc(data, out, settings, config=config, device=device, resume=resume)
    show(results | {"run": str(out)}, as_json, run_text)


@app.command()
def expert(
    out: Run,
    steps: Annotated[
        int | None, Option(help="Updates of the world model.", show_default="14000")
    ] = None,
    teacher_steps: Annotated[
        int | None, Option(help="Game steps for the teacher.", show_default="6M, scaled with --steps")
    ] = None,
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """The search expert, its teacher included.

    It plays its own games and reads no dataset.
    """
    from pong_mcts.train.expert.pipeline import UPDATES, train_expert

    steps = UPDATES if steps is None else steps
    results = train_expert(
        out, steps=steps, teacher_steps=teacher_steps, seed=seed, device=device, resume=resume
    )
    show(results | {"run": str(out)}, as_json, run_text)
