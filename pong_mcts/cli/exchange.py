"""The commands that import, export, view and publish data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, find_policy
from pong_mcts.cli.output import (
    Result,
    dataset_text,
    exported_text,
    prints,
    published_text,
    viewed_text,
)
from pong_mcts.errors import UsageError

app = Typer(rich_markup_mode=None)

Config = Annotated[
    str | None, Option(help="The dataset config to read.", show_default="the dataset's default")
]


@app.command("import")
@prints(dataset_text)
def import_(
    file: Annotated[str, Argument(help="A .safetensors or .npz file, or a Hub id.")],
    out: o.Out,
) -> Result:
    """Make a dataset from a file in OpenDILab's layout.

    Rewards and game boundaries are read from the scoreboard in the frames.
    """
    from pong_mcts.dataset.upstream import import_file

    return import_file(file, out)


@app.command()
@prints(exported_text)
def export(
    data: Annotated[
        str,
        Argument(help="A dataset folder or a Hub id. With --task or --config it may be left out."),
    ],
    out: Annotated[
        Path | None,
        Argument(
            help="A new file for safetensors, or else a new or empty folder.", show_default=False
        ),
    ] = None,
    format: Annotated[str, Option(help="safetensors, minari or dqn-replay.")] = "safetensors",
    config: Config = None,
    task: Annotated[
        str | None, Option(help="Export this benchmark task's games and columns.")
    ] = None,
    split: Annotated[
        str | None, Option(help="Export only this split.", show_default="all; for a task, train")
    ] = None,
    dataset_id: Annotated[
        str | None,
        Option(help="For Minari: the id, as [namespace/]name-v0.", show_default="from OUT"),
    ] = None,
    author: Annotated[str | None, Option(help="For Minari: who made the data.")] = None,
) -> Result:
    """Export a dataset or a task to safetensors, to Minari or to DQN Replay's layout.

    `export DATA OUT` reads a dataset. `export OUT` with --task or --config reads the release.
    """
    from pong_mcts.dataset.write.export import export

    if out is None and task is None and config is None:
        raise UsageError("Give both DATA and OUT, or OUT alone with --task or --config.")
    source, target = (None, Path(data)) if out is None else (data, out)
    return export(
        source,
        target,
        format,
        config=config,
        split=split,
        dataset_id=dataset_id,
        task=task,
        author=author,
    )


@app.command()
@prints(viewed_text)
def view(
    data: o.Data = None,
    episode: Annotated[int | None, Option(help="The game's id.", show_default="the first")] = None,
    config: Config = None,
    out: Annotated[Path | None, Option(help="A new file.", show_default="game-ID.html")] = None,
    agent: Annotated[
        str | None, Option(help=f"Show what this agent would do at each step: {o.POLICY}")
    ] = None,
    method: o.OwnMethod = None,
    simulations: o.Simulations = None,
    temperature: Annotated[
        float | None,
        Option(help="The agent's temperature; 0 is greedy.", show_default="the run's, or 0.25"),
    ] = None,
    frame_stack: o.FrameStack = None,
) -> Result:
    """Write a page that plays a game beside its search, and beside what another agent would do."""
    from pong_mcts.report.view import view

    return view(
        data,
        out,
        episode=episode,
        config=config,
        agent=None if agent is None else find_policy(agent),
        method=None if method is None else find_method_class(method),
        simulations=simulations,
        temperature=temperature,
        frame_stack=frame_stack,
    )


@app.command()
@prints(published_text)
def publish(
    data: Annotated[Path, Argument(help="A dataset folder.")],
    repo_id: Annotated[str, Argument(help="The Hub dataset to write, as org/name.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Verify and list the files; needs no token or network.")
    ] = False,
    private: Annotated[bool, Option("--private", help="Make the repo private.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a different dataset that is in the repo.")
    ] = False,
    workers: o.Workers = None,
) -> Result:
    """Verify a dataset and upload it to the Hugging Face Hub."""
    from pong_mcts.dataset.write.publish import publish

    return publish(
        data, repo_id, dry_run=dry_run, private=private, overwrite=overwrite, workers=workers
    )


@app.command()
@prints(published_text)
def push(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    repo_id: Annotated[str, Argument(help="The Hub model to write, as org/name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the files; needs no token.")] = False,
    private: Annotated[bool, Option("--private", help="Make the repo private.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the repo's policy.")] = False,
    license: Annotated[
        str, Option(help="The licence, by its identifier on the Hub.")
    ] = "apache-2.0",
) -> Result:
    """Upload a trained policy to the Hugging Face Hub, with a card."""
    from pong_mcts.run.push import push_policy

    return push_policy(
        run, repo_id, dry_run=dry_run, private=private, overwrite=overwrite, license=license
    )
