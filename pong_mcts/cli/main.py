"""`pong-mcts`, and the commands that take an agent.

A command imports what it needs only after its arguments have been checked, so that `--help` and
refusals are instant.
"""

import io
import re
import signal
import sys
import threading
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from pong_mcts.cli import benchmark, cache, data, train
from pong_mcts.cli import options as o
from pong_mcts.cli.options import Output, Result, command, find_method_class, find_policy, importing
from pong_mcts.errors import PongError
from pong_mcts.runtime.files import check_free
from pong_mcts.runtime.processes import default_workers
from pong_mcts.runtime.progress import say
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS, VERSION

QUICKSTART = 29, 2_000, MAX_NOOPS  # The games that it builds, its updates and the games it plays.

app = Typer(
    help="Atari Pong played by a search expert: build the dataset, train on it, score the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _group in (data, benchmark, cache):
    app.add_typer(_group.app)
app.add_typer(train.app, name="train")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pong-mcts {VERSION}")
        raise Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


@app.callback()
def _before_any_command(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def _scored(result: Result) -> Output:
    returns, error, score = result["returns"], result["standard_error"], result["normalised_score"]
    lines = [
        f"Mean return {result['mean_return']:+.2f} under {result['protocol']} "
        + ("in 1 game" if error is None else f"over {len(returns)} games (s.e. {error:.2f})"),
        "There is no normalised score, because --max-steps cut games short."
        if score is None
        else f"Normalised score: {score:.1f} (0 is random play, 100 the expert)",
        "Returns: " + " ".join(f"{score:+.0f}" for score in returns),
        f"Mean length: {sum(result['lengths']) / len(returns):,.0f} steps",
    ]
    return result, "\n".join(lines + train.details(result))


@command(app)
def quickstart(
    out: Annotated[
        Path | None, Option(help="A new or empty folder.", show_default="./quickstart")
    ] = None,
    seed: o.Seed = 0,
) -> Output:
    """Build some games, train a clone of the expert, and score it."""
    names = (Path("quickstart" + f"-{n}" * (n > 1)) for n in count(1))
    out = (out or next(path for path in names if not path.exists())).expanduser().resolve()
    check_free(out)
    with importing():
        import datasets

        from pong_mcts.dataset.write.build import build
        from pong_mcts.game.replay import write_gif
        from pong_mcts.run.fit import fit
        from pong_mcts.run.load import evaluate
        from pong_mcts.runtime.cache import writable

    games, steps, episodes = QUICKSTART
    folder, run, video = out / "data", out / "run", out / "game.gif"
    say(f"[1/4] Replaying {games} of the expert's games into {folder}")
    build(folder, episodes=games, configs=["light", "episodes"])
    say("[2/4] Loading them with datasets.load_dataset")
    cache_dir = writable(Path(datasets.config.HF_DATASETS_CACHE), "HF_HOME")
    splits = datasets.load_dataset(str(folder), "light", cache_dir=str(cache_dir))
    say(f"[3/4] Cloning {len(splits['train']):,} steps, from random weights")
    accuracy = fit("bc", splits, out=run, steps=steps, seed=seed)["accuracy"]
    say(f"[4/4] Playing {episodes} games of Pong")
    played = evaluate(run, episodes, seed=seed, workers=default_workers())
    write_gif(video, played.logs[0])
    paths = {"data": str(folder), "run": str(run), "video": str(video)}
    return _scored(played.to_dict() | {"accuracy": accuracy} | paths)


@command(app, name="eval")
def evaluate(
    run: Annotated[str, Argument(help=f"Who plays: {o.POLICY}")],
    episodes: Annotated[
        int, Option(help="The number of games. 30 games use each start once.")
    ] = MAX_NOOPS,
    protocol: o.Protocol = "sticky",
    simulations: o.Simulations = None,
    temperature: o.Temperature = None,
    method: o.OwnMethod = None,
    frame_stack: o.FrameStack = None,
    block_size: o.BlockSize = None,
    video: Annotated[
        Path | None, Option(help="Write the first game, up to 4,500 steps, to this new GIF.")
    ] = None,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: o.Device = None,
    workers: o.Workers = None,
    seed: o.Seed = 0,
) -> Output:
    """Score an agent by playing Pong.

    If it is a run that was trained on a task, the score is also saved in its folder, unless an
    option changes how it plays.
    """
    policy, kind = find_policy(run), find_method_class(method)
    with importing():
        from pong_mcts.game.replay import check_gif_path, write_gif

        if video:
            check_gif_path(video)
        from pong_mcts.run.load import evaluate, open_agent
        from pong_mcts.run.run import Run
        from pong_mcts.run.scores import AS_TRAINED, Trial

    changes: Result = {"simulations": simulations, "temperature": temperature}
    changes["frame_stack"] = frame_stack
    agent = open_agent(policy, method=kind, device=device, **changes)
    trial = Trial(protocol, episodes, seed, max_steps)
    workers = o.players(workers, device)
    played = evaluate(agent, **trial._asdict(), workers=workers, block_size=block_size)
    result = played.to_dict()
    trained = None if run in ("expert", "random") else Run.find(Path(run).expanduser())
    if trained and trained.is_comparable and {block_size, *changes.values()} == {None}:
        if trained.player(kind) == AS_TRAINED:
            kept = trained.keep(trial, played)
            result |= {"task": kept.task, "task_hash": kept.task_hash}
        else:
            say(f"The score is not kept in {run}, because that run was trained by other code.")
    if video:
        write_gif(video, played.logs[0])
        result["video"] = str(video)
    return _scored(result)


@command(app)
def push(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    repo_id: Annotated[str, Argument(help="The Hub model to write, as org/name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the files; needs no token.")] = False,
    private: o.Private = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the repo's policy.")] = False,
    license: Annotated[str, Option(help="The Hub's identifier of its licence.")] = "apache-2.0",
) -> Output:
    """Upload a trained policy to the Hugging Face Hub, with a card."""
    options = dict(locals())
    with importing():
        from pong_mcts.runtime.hub import check_repo_id

        check_repo_id(repo_id)
        from pong_mcts.run.push import push_policy
    return data.published(push_policy(**options))


@command(app)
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
    seed: Annotated[int | None, Option(help="Its games' seed.", show_default="random")] = None,
) -> Output:
    """Run actors for an IMPALA learner that uses --store."""
    with importing():
        from pong_mcts.train.impala_actors import act
    result = act(store, steps=steps, num_envs=num_envs, workers=workers, ray=ray, seed=seed)
    return result, "Played {steps:,} game steps for {store}".format(**result)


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
