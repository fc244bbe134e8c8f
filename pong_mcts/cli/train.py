"""`pong-mcts train ...`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.output import run_text, show
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.processes import is_later_rank

app = Typer(help="Train a baseline or the expert.", no_args_is_help=True, rich_markup_mode=None)

Run = Annotated[Path, Option(help="A new or empty folder for the run.")]
Device = Annotated[str, Option(help="A torch device, such as cpu or cuda.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run that is in --out.")]
Updates = Annotated[int | None, Option(help="Updates.", show_default="4000")]
Games = Annotated[int | None, Option(help="Train on the first N games.", show_default="all")]
Labels = Annotated[str, Option(help="search (the visit counts) or action.")]
NoCore = Annotated[str, Option(help="Only none: this network is feed-forward.")]
_CORE = "A recurrent core: none, normal, pytorch or gru."


def _given(**options: Any) -> dict[str, Any]:
    """The options that were not left out. The settings classes hold the defaults."""
    return {name: value for name, value in options.items() if value is not None}


def _report(results: dict[str, Any], out: Path, as_json: bool) -> None:
    """Under `torchrun` only the first rank speaks."""
    if not is_later_rank():
        show(results | {"run": str(out)}, as_json, run_text)


@app.command()
def bc(
    out: Run,
    data: o.Data = None,
    steps: Updates = None,
    core: Annotated[str, Option(help=_CORE)] = "none",
    config: Annotated[str | None, Option(help="The config.", show_default="light")] = None,
    games: Games = None,
    labels: Labels = "search",
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Behaviour cloning, from random weights."""
    from pong_mcts.train.bc import CloningSettings, train_bc

    settings = CloningSettings(
        **_given(steps=steps), core=core, games=games, labels=labels, seed=seed
    )
    results = train_bc(data, out, settings, config=config, device=device, resume=resume)
    _report(results, out, as_json)


@app.command()
def pc(
    out: Run,
    data: o.Data = None,
    steps: Updates = None,
    procedure: Annotated[
        str | None,
        Option(
            help="search (its root and line) or future (the next rows' hidden states).",
            show_default="search, if the data has it",
        ),
    ] = None,
    core: NoCore = "none",
    depth: Annotated[int, Option(help="Steps in the procedure.")] = 4,
    config: Annotated[str | None, Option(help="The config.", show_default="default")] = None,
    games: Games = None,
    labels: Labels = "search",
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Procedure cloning: predict the search, then act."""
    from pong_mcts.train.pc import ProcedureSettings, train_pc

    check_choice("core for procedure cloning", core, ["none"])
    settings = ProcedureSettings(
        **_given(steps=steps),
        procedure=procedure,
        depth=depth,
        games=games,
        labels=labels,
        seed=seed,
    )
    results = train_pc(data, out, settings, config=config, device=device, resume=resume)
    _report(results, out, as_json)


@app.command()
def impala(
    out: Run,
    data: o.Data = None,
    online: Annotated[bool, Option("--online", help="Learn from its own play.")] = False,
    init: Annotated[str | None, Option(help="A cloned policy's run, to start from.")] = None,
    steps: Annotated[
        int | None,
        Option(help="Updates; online, game steps.", show_default="4000; online, 2,500,000"),
    ] = None,
    core: Annotated[str | None, Option(help=_CORE, show_default="as --init, or none")] = None,
    config: Annotated[str | None, Option(help="The config.", show_default="mixed")] = None,
    games: Games = None,
    entropy: Annotated[
        str | None, Option(help="Entropy's weight: a number, or [[0, value], [step, value], ...].")
    ] = None,
    cloning: Annotated[float | None, Option(help="The cloning term's weight.")] = None,
    workers: Annotated[
        int | None, Option(help="Online: actor processes.", show_default="one a core")
    ] = None,
    tables: Annotated[
        int | None, Option(help="Online: games played side by side.", show_default="32")
    ] = None,
    ray: o.Ray = None,
    store: Annotated[
        str | None,
        Option(metavar="URL", help="Online: pass rollouts through this MongoDB; see `act`."),
    ] = None,
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """IMPALA, on a dataset or on its own play."""
    from pong_mcts.train.impala.offline import OfflineSettings, train_offline
    from pong_mcts.train.impala.online import FINE_TUNING, OnlineSettings, train_online

    shared = _given(steps=steps, core=core, entropy=_schedule(entropy), cloning=cloning, seed=seed)
    if online and (odd := _given(**{"DATA": data, "--config": config, "--games": games})):
        raise UsageError(f"With --online it plays its own games: drop {', '.join(odd)}.")
    for_actors = _given(workers=workers, tables=tables, ray=ray, store=store)
    if for_actors and not online:
        raise UsageError(
            f"--{next(iter(for_actors))} needs --online: an offline run has no actors."
        )
    if online:
        shared |= _given(tables=tables)
        chosen = OnlineSettings(**(shared if init is None else FINE_TUNING | shared))
        results = train_online(
            out,
            chosen,
            init=init,
            workers=workers,
            device=device,
            resume=resume,
            ray=ray,
            store=store,
        )
    else:
        settings = OfflineSettings(**shared, games=games)
        results = train_offline(
            data, out, settings, config=config, init=init, device=device, resume=resume
        )
    _report(results, out, as_json)


def _schedule(text: str | None) -> Any:
    """Text that is neither a number nor JSON is left for the settings to refuse."""
    if text is None:
        return None
    for parse in (float, json.loads):
        with suppress(RecursionError, ValueError):
            return parse(text)
    return text


@app.command()
def expert(
    out: Run,
    steps: Annotated[
        int | None, Option(help="Updates of the world model.", show_default="14000")
    ] = None,
    teacher_steps: Annotated[
        int | None,
        Option(help="Game steps for the teacher.", show_default="6M, scaled with --steps"),
    ] = None,
    core: NoCore = "none",
    device: Device = "cpu",
    resume: Resume = False,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """The search expert, its teacher included.

    It plays its own games and reads no dataset.
    """
    from pong_mcts.train.expert.pipeline import UPDATES, train_expert

    check_choice("core for the expert", core, ["none"])
    steps = UPDATES if steps is None else steps
    results = train_expert(
        out, steps=steps, teacher_steps=teacher_steps, seed=seed, device=device, resume=resume
    )
    _report(results, out, as_json)
