"""`pong-mcts`. Each command imports what it needs when it runs, so `--help` is instant."""

import io
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pong_mcts.cli import benchmark, cache, exchange, rank, train
from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, find_policy
from pong_mcts.cli.output import (
    Result,
    acted_text,
    dataset_text,
    prints,
    score_text,
    show,
    verified_text,
)
from pong_mcts.errors import PongError
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS, VERSION

app = Typer(
    help="Atari Pong played by a search expert: build the dataset, train on it, score the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(exchange.app)
app.add_typer(benchmark.app)
app.add_typer(rank.app)
app.add_typer(cache.app)
app.add_typer(train.app, name="train")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pong-mcts {VERSION}")
        raise Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


@app.callback()
def _before_any_command(version: Annotated[bool, _VERSION] = False) -> None:
    pass


@app.command()
@prints(score_text)
def quickstart(
    out: Annotated[
        Path | None, Option(help="A new or empty folder.", show_default="./quickstart")
    ] = None,
    seed: o.Seed = 0,
) -> Result:
    """Build some games, train a clone of the expert, and score it."""
    from pong_mcts.cli.quickstart import quickstart

    return quickstart(out, seed=seed)


@app.command()
@prints(dataset_text)
def build(
    out: o.Out,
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
) -> Result:
    """Build the dataset by replaying the bundled game logs."""
    from pong_mcts.dataset.write.build import build

    return build(out, episodes=episodes, configs=config, workers=workers, ray=ray)


@app.command()
@prints(dataset_text)
def collect(
    out: o.Out,
    episodes: Annotated[int, Option(help="The number of games to play.")],
    protocol: o.Protocol = "sticky",
    epsilon: Annotated[
        float, Option(help="The probability of a random action at each step.")
    ] = 0.01,
    simulations: o.Simulations = None,
    agent: Annotated[str, Option(help=o.POLICY)] = "expert",
    method: o.OwnMethod = None,
    frame_stack: o.FrameStack = None,
    block_size: o.BlockSize = None,
    max_steps: o.MaxSteps = MAX_STEPS,
    workers: o.Workers = None,
    ray: o.Ray = None,
    seed: o.Seed = 0,
) -> Result:
    """Play new games and write them as a dataset."""
    from pong_mcts.run.collect import collect
    from pong_mcts.run.load import open_agent

    policy = find_policy(agent)
    if method is not None:
        policy = open_agent(policy, method=find_method_class(method))
    return collect(
        out,
        episodes,
        protocol=protocol,
        epsilon=epsilon,
        simulations=simulations,
        agent=policy,
        frame_stack=frame_stack,
        seed=seed,
        workers=workers,
        block_size=block_size,
        max_steps=max_steps,
        ray=ray,
    )


@app.command()
@prints(dataset_text)
def info(data: o.Data = None) -> Result:
    """Show a dataset's configs, splits, columns and origin."""
    from pong_mcts.dataset.load import info

    return info(data)


@app.command()
def verify(data: o.Data = None, workers: o.Workers = None, as_json: o.Json = False) -> None:
    """Check a dataset by replaying it.

    It checks hashes, schema and counts, replays every game, and recomputes hidden states.
    """
    from pong_mcts.dataset.write.verify import verify

    report = verify(data, workers=workers)
    if as_json or report.ok:
        show(report.to_dict(), as_json, verified_text)
    report.raise_problems()


@app.command("eval")
@prints(score_text)
def evaluate(
    run: Annotated[str, Argument(help=o.POLICY)],
    episodes: Annotated[
        int, Option(help="The number of games. 30 games use each start once.")
    ] = MAX_NOOPS,
    protocol: o.Protocol = "sticky",
    simulations: o.Simulations = None,
    temperature: Annotated[
        float | None,
        Option(help="The sampling temperature; 0 is greedy.", show_default="the run's, or 0.25"),
    ] = None,
    method: o.OwnMethod = None,
    frame_stack: o.FrameStack = None,
    block_size: o.BlockSize = None,
    video: Annotated[Path | None, Option(help="Write the first game to this new GIF.")] = None,
    max_steps: o.MaxSteps = MAX_STEPS,
    workers: o.Workers = None,
    seed: o.Seed = 0,
) -> Result:
    """Score an agent by playing Pong.

    If it is a run that was trained on a task, the score is also saved in its folder.
    """
    from pong_mcts.game.replay import check_gif_path, write_gif
    from pong_mcts.run.load import evaluate, open_agent
    from pong_mcts.run.run import Run
    from pong_mcts.run.scores import AS_TRAINED, Trial
    from pong_mcts.runtime.processes import default_workers
    from pong_mcts.runtime.progress import say

    if video:
        check_gif_path(video)
    kind = None if method is None else find_method_class(method)
    agent = open_agent(
        find_policy(run),
        simulations=simulations,
        temperature=temperature,
        frame_stack=frame_stack,
        method=kind,
    )
    workers = default_workers() if workers is None else workers
    played = evaluate(
        agent,
        episodes,
        protocol,
        seed,
        max_steps=max_steps,
        workers=workers,
        block_size=block_size,
    )
    result = played.to_dict()
    as_trained = {simulations, temperature, frame_stack, block_size} == {None}
    trained = None if run in ("expert", "random") else Run.find(Path(run).expanduser())
    if trained and trained.is_comparable and as_trained:
        if trained.player(kind) == AS_TRAINED:
            kept = trained.keep(Trial(protocol, episodes, seed, max_steps), played)
            result |= {"task": kept.task, "task_hash": kept.task_hash}
        else:
            say(f"The score is not kept in {run}, because that run was trained by other code.")
    if video:
        write_gif(video, played.logs[0])
        result["video"] = str(video)
    return result


@app.command()
@prints(acted_text)
def act(
    store: Annotated[str, Option(metavar="URL", help="The learner's MongoDB URL.")],
    steps: Annotated[
        int | None, Option(help="Game steps to play.", show_default="until the run has finished")
    ] = None,
    num_envs: Annotated[
        int, Option("--num-envs", "--parallel-games", help="The number of parallel games.")
    ] = 32,
    workers: o.Workers = None,
    ray: o.Ray = None,
    seed: Annotated[
        int | None, Option(help="The seed of its games.", show_default="random")
    ] = None,
) -> Result:
    """Run actors for an IMPALA learner that uses --store."""
    from pong_mcts.train.impala_actors import act

    return act(store, steps=steps, num_envs=num_envs, workers=workers, ray=ray, seed=seed)


def _report_thread_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer raises a full disk's error again in the main thread, which words it."""
    writer = type(failure.thread).__module__.startswith("tensorboard")
    if not (writer and isinstance(failure.exc_value, OSError)):
        threading.__excepthook__(failure)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # On Windows a pipe or a file uses the code page, which may lack a path's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    threading.excepthook = _report_thread_error
    # Unwind on a plain `kill` as on Ctrl-C, so that scratch files and workers are cleared away.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="pong-mcts")
    except (PongError, OSError) as error:
        # A store's URL that was given in the wrong place may be quoted, password and all.
        sys.exit(re.sub(r"(mongodb(\+srv)?:/+)\S*@", r"\1", f"Error: {error}"))
