"""The commands that make, check, convert, view and publish datasets."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import Output, Result, command, find_method_class, find_policy, importing
from pong_mcts.errors import UsageError
from pong_mcts.runtime.files import check_new_file
from pong_mcts.runtime.progress import aligned
from pong_mcts.spec import MAX_STEPS

app = Typer(rich_markup_mode=None)

Out = Annotated[Path, Argument(help="A new or empty folder.")]
Config = Annotated[
    str | None, Option(help="The dataset config to read.", show_default="the dataset's default")
]


def _described(manifest: Result) -> Output:
    lines = [["config", "split", "games", "rows", "mean return"]]
    for name, config in manifest["configs"].items():
        for split, facts in config["splits"].items():
            mean = "?" if facts["mean_return"] is None else f"{facts['mean_return']:.2f}"
            lines.append([name, split, str(facts["games"] or "?"), f"{facts['rows']:,}", mean])
    columns = [f"{name}: {', '.join(c['columns'])}" for name, c in manifest["configs"].items()]
    made = [f"{key}: {value}" for key, value in manifest.items() if key not in ("configs", "files")]
    return manifest, "\n".join([aligned(lines, right=range(2, 5)), "", *columns, "", *made])


def published(result: Result) -> Output:
    amount = f"{len(result['files'])} files, {result['bytes'] / 1e6:,.1f} MB"
    if not result["dry_run"]:
        return result, f"Published {amount}, at {result['url']}"
    return result, "\n".join([*result["files"], f"Would upload {amount}, to {result['repo_id']}."])


@command(app, unchecked=["episodes", "config"])
def build(
    out: Out,
    episodes: Annotated[
        int | None, Option(help="Build only each player's first N games.", show_default="all")
    ] = None,
    config: Annotated[
        list[str] | None,
        Option(
            help="The config to build, or all. Repeat the option for several.",
            show_default="all but medium, replay and details",
        ),
    ] = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
) -> Output:
    """Build the dataset by replaying the bundled game logs."""
    with importing():
        from pong_mcts.dataset.write.build import build
    return _described(build(out, episodes=episodes, configs=config, workers=workers, ray=ray))


@command(app)
def collect(
    out: Out,
    episodes: Annotated[int, Option(help="The number of games to play.")],
    protocol: o.Protocol = "sticky",
    epsilon: Annotated[float, Option(help="The probability of a random action.")] = 0.01,
    simulations: o.Simulations = None,
    agent: Annotated[str, Option(help=f"Who plays: {o.POLICY}")] = "expert",
    method: o.OwnMethod = None,
    frame_stack: o.FrameStack = None,
    block_size: o.BlockSize = None,
    max_steps: o.MaxSteps = MAX_STEPS,
    workers: o.Workers = None,
    ray: o.Ray = None,
    seed: o.Seed = 0,
) -> Output:
    """Play new games and write them as a dataset."""
    options = locals() | {"agent": find_policy(agent)}
    kind = find_method_class(options.pop("method"))
    with importing():
        from pong_mcts.dataset.write.build import Draft

        if not (draft := Draft(out.expanduser())).folder.exists():
            draft.check_free()
        from pong_mcts.run.collect import collect
        from pong_mcts.run.load import open_agent
    if kind is not None:
        options["agent"] = open_agent(options["agent"], method=kind)
    return _described(collect(**options))


@command(app)
def info(data: o.Data = None) -> Output:
    """Show a dataset's configs, splits, columns and origin."""
    with importing():
        from pong_mcts.dataset.load import info
    return _described(info(data))


@app.command()
def verify(data: o.Data = None, workers: o.Workers = None, as_json: o.Json = False) -> None:
    """Check a dataset by replaying it.

    It checks hashes, schema and counts, replays every game, and recomputes hidden states.
    """
    o.check_arguments(locals())
    with importing():
        from pong_mcts.dataset.write.verify import verify
    report = verify(data, workers=workers)
    if as_json:  # With problems too, which is why this is no ordinary `command`.
        print(json.dumps(report.to_dict()))
    elif report.ok:
        print(f"Verified {report.files} files, {report.games} games, {report.rows:,} rows.")
    report.raise_problems()


@command(app, name="import")
def import_(
    file: Annotated[str, Argument(help="A .safetensors or .npz file, or a Hub id.")], out: Out
) -> Output:
    """Make a dataset from a file in OpenDILab's layout.

    Rewards and game boundaries are read from the scoreboard in the frames.
    """
    with importing():
        from pong_mcts.dataset.upstream import import_file
    return _described(import_file(file, out))


@command(app, unchecked=["data"])
def export(
    data: Annotated[
        str,
        Argument(help="A dataset folder or a Hub id. With --task or --config it may be left out."),
    ],
    out: Annotated[
        Path | None, Argument(help="A new file for safetensors, or else a new or empty folder.")
    ] = None,
    format: Annotated[str, Option(help="safetensors, minari or dqn-replay.")] = "safetensors",
    config: Config = None,
    task: Annotated[str | None, Option(help="Export this task's games and columns.")] = None,
    split: Annotated[
        str | None, Option(help="Export only this split.", show_default="all; for a task, train")
    ] = None,
    dataset_id: Annotated[
        str | None,
        Option(help="For Minari: the id, as [namespace/]name-v0.", show_default="from OUT"),
    ] = None,
    author: Annotated[str | None, Option(help="For Minari: who made the data.")] = None,
) -> Output:
    """Export a dataset or a task to safetensors, to Minari or to DQN Replay's layout.

    `export DATA OUT` reads a dataset. `export OUT` with --task or --config reads the release.
    """
    if out is None and task is None and config is None:
        raise UsageError("Give both DATA and OUT, or OUT alone with --task or --config.")
    with importing():
        from pong_mcts.dataset.write.export import export
    source, target = (None, Path(data)) if out is None else (data, out)
    options = {"config": config, "task": task, "split": split, "author": author}
    result = export(source, target, format, dataset_id=dataset_id, **options)
    return result, "Exported {rows:,} rows of {config} to {out}".format(**result)


@command(app)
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
    temperature: o.Temperature = None,
    frame_stack: o.FrameStack = None,
) -> Output:
    """Write a page that plays a game beside its search, and beside what another agent would do."""
    options = locals() | {"agent": find_policy(agent), "method": find_method_class(method)}
    if out:
        check_new_file(out.expanduser())
    with importing():
        from pong_mcts.report.view import view
    result = view(options.pop("data"), **options)
    text = "Wrote game {episode_id} to {page}. Open it in a browser."
    if "agent" in result:
        text += "\n{agent} would have moved the paddle differently at {disagreements:,} of "
        text += "{steps:,} steps."
    return result, text.format(**result)


@command(app)
def publish(
    data: Annotated[Path, Argument(help="A dataset folder.")],
    repo_id: Annotated[str, Argument(help="The Hub dataset to write, as org/name.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Verify and list the files; needs no token or network.")
    ] = False,
    private: o.Private = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the repo's dataset.")] = False,
    workers: o.Workers = None,
) -> Output:
    """Verify a dataset and upload it to the Hugging Face Hub."""
    options = dict(locals())
    with importing():
        from pong_mcts.dataset.write.publish import publish
    return published(publish(**options))
