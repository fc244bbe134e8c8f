"""What the commands share: their options, the checks of those, and how a result is printed."""

import gc
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial, wraps
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from pong_mcts.benchmark import MAX_SEEDS
from pong_mcts.errors import UsageError, check_choice, check_count, check_fraction, summary
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.runtime.processes import MAX_WORKERS, default_workers, is_later_rank
from pong_mcts.spec import FRAME_STACK, MAX_GAMES, MAX_SEED, MAX_STEPS

Result = dict[str, Any]
Output = tuple[Result, str]  # What a command prints with `--json`, and without it.

POLICY = (
    "expert, self-taught, medium, random, a run's folder, a checkpoint, a Hub id, or your own code "
    "as FILE.py:NAME."
)
_PROTOCOLS = "; ".join(f"{name}: {protocol.summary}" for name, protocol in PROTOCOLS.items())
_DATASET: Any = {"help": "A dataset folder or a Hub id.", "show_default": "the bundled release"}
_CODE = re.compile(r"(?P<where>.+\.py|[\w.]+):(?P<name>[A-Za-z_]\w*)")
_DEVICES = "cpu", "cuda", "mps", "xpu", "xla", "hpu", "mtia"

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Protocol = Annotated[str, Option(help=f"The emulator's settings. {_PROTOCOLS}.")]
MaxSteps = Annotated[int, Option(help="Truncate each game after this many steps.")]
Data = Annotated[str | None, Argument(**_DATASET)]
Source = Annotated[str | None, Option(**_DATASET)]
Device = Annotated[str | None, Option(help="A torch device, such as cuda.", show_default="cpu")]
Private = Annotated[bool, Option("--private", help="Make the repo private.")]
Workers = Annotated[
    int | None,
    Option(help="The number of worker processes.", show_default="one for each core, up to 4"),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Run the workers on the Ray cluster at HOST:PORT, or on a temporary one with `local`. "
        "By default there is one worker for each of its CPUs, or of its GPUs if they need one.",
    ),
]
Simulations = Annotated[
    int | None,
    Option(
        help="The number of simulations in each search. 0 plays the prior, without search.",
        show_default="50; self-taught, 16",
    ),
]
Temperature = Annotated[
    float | None,
    Option(help="The sampling temperature; 0 is greedy.", show_default="the run's, or 0.25"),
]
FrameStack = Annotated[
    int | None, Option(help="For your own code: the number of frames that it sees, 1 to 4.")
]
BlockSize = Annotated[
    int | None,
    Option(
        help="The number of games that a worker plays at once. Fewer keeps more workers busy.",
        show_default="up to 32, in at least two blocks",
    ),
]
OwnMethod = Annotated[
    str | None, Option(metavar="FILE.py:Class", help="For a run of your own Method: its class.")
]
OwnMethods = Annotated[
    list[str] | None,
    Option(metavar="FILE.py:Class", help="For runs of your own Method: its class. Repeatable."),
]


def command(app: Typer, unchecked: Collection[str] = (), **options: Any) -> Callable[[Any], Any]:
    """Add a function that returns an `Output` to `app`, with the option `--json`.

    Args:
        unchecked: Parameters that `check_arguments` must leave to the function.
        options: For `Typer.command`.
    """

    def add(function: Callable[..., Output]) -> Callable[..., Output]:
        @wraps(function)
        def run(as_json: bool, **arguments: Any) -> None:
            check_arguments(arguments, unchecked)
            with redirect_stdout(sys.stderr):  # A user's code may print.
                result, text = function(**arguments)
            if not is_later_rank():  # Under `torchrun` only the first rank speaks.
                print(json.dumps(result) if as_json else text)

        own = signature(function)
        added = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
        vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), added])
        run.__annotations__ = function.__annotations__ | {"as_json": Json}
        app.command(**options)(run)
        return function

    return add


def players(workers: int | None, device: str | None) -> int:
    """The processes that play. Each would put its own copy of the network on an accelerator."""
    return workers or (default_workers() if device in (None, "cpu") else 1)


@contextmanager
def importing() -> Iterator[None]:
    """Import without collecting garbage, and leave the new objects out of later collections.

    Torch and `datasets` make about a million objects that live to the end. Walking them again and
    again would take a third of a short command's time.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()


# The functions behind the commands refuse these mistakes too, but only after importing torch.


def check_arguments(arguments: Mapping[str, Any], unchecked: Collection[str] = ()) -> None:
    """Refuse a wrong value of any parameter that has one of the names in `_CHECKS`."""
    if arguments.get("data") is not None:  # A dataset may have configs that the release lacks.
        unchecked = [*unchecked, "config"]
    for name, given in arguments.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, str | Path) and str(value).startswith("--"):
                # The parser takes the next option for a missing value, as in `--out --json`.
                raise UsageError(f"--{name.replace('_', '-')} needs a value, but got {value}.")
            if value is not None and name in _CHECKS and name not in unchecked:
                _CHECKS[name](name, value)


def _check_data(_: str, source: str | Path) -> None:
    from pong_mcts.runtime.hub import could_be_hub_id

    if not (Path(source, "manifest.json").expanduser().is_file() or could_be_hub_id(source)):
        from pong_mcts.dataset.source import find_source

        find_source(source)


def _check_run(_: str, run: str | Path) -> None:
    from pong_mcts.runtime.hub import could_be_hub_id, weights_path

    if isinstance(run, Path):
        if not run.expanduser().exists():
            raise UsageError(f"{run} does not exist.")
    elif not (run == "random" or names_code(run) or could_be_hub_id(run)):
        weights_path(run)


def _check_task(_: str, task: str) -> None:
    from pong_mcts.dataset.tasks import find_task

    find_task(task)


def _check_config(name: str, config: str) -> None:
    from pong_mcts.dataset.configs import CONFIGS

    check_choice(name, config, CONFIGS)


def _check_device(_: str, device: str) -> None:
    """A plug-in or a user's code may add a kind of device, and then only torch can tell."""
    from importlib.metadata import entry_points

    is_known = re.fullmatch(rf"({'|'.join(_DEVICES)})(:\d+)?", device)
    if not (is_known or "torch" in sys.modules or entry_points(group="torch.backends")):
        raise UsageError(f"Unknown device {device!r}. Use one such as cpu, cuda, cuda:1 or mps.")


def _check_ray(_: str, address: str) -> None:
    from pong_mcts.runtime.ray_cluster import check_address

    check_address(address)


def _check_temperature(name: str, value: float) -> None:
    if not 0 <= value <= 100:
        raise UsageError(f"{name} must be from 0 to 100, got {value!r}.")


_CHECKS: dict[str, Callable[[str, Any], None]] = {
    **dict.fromkeys(("data", "source"), _check_data),
    **dict.fromkeys(("run", "runs", "agent", "init"), _check_run),
    **dict.fromkeys(("episodes", "eval_episodes"), partial(check_count, high=MAX_GAMES)),
    **dict.fromkeys(("max_steps", "eval_max_steps"), partial(check_count, high=MAX_STEPS)),
    **dict.fromkeys(("steps", "eval_every", "checkpoint_every"), check_count),
    **dict.fromkeys(("block_size", "num_envs"), check_count),
    "seeds": partial(check_count, high=MAX_SEEDS),
    "teacher": partial(check_choice, choices=("ram", "none")),
    "config": _check_config,
    "seed": partial(check_count, low=0, high=MAX_SEED),
    "simulations": partial(check_count, low=0),
    "workers": partial(check_count, high=MAX_WORKERS),
    "frame_stack": partial(check_count, high=FRAME_STACK),
    "protocol": partial(check_choice, choices=PROTOCOLS),
    "epsilon": check_fraction,
    "temperature": _check_temperature,
    "task": _check_task,
    "device": _check_device,
    "ray": _check_ray,
}


# A user's code, named as `FILE.py:NAME` or `MODULE:NAME`.


def names_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text))


def find_code(text: str) -> Any:
    """What `text` defines, or else `text` itself, which may be a name, a run or a Hub id."""
    if os.path.exists(text) or not (found := _CODE.fullmatch(text)):
        return text
    where = found["where"]
    is_file = where.endswith(".py")
    path = Path(where if is_file else "").expanduser().resolve()
    if is_file and not path.is_file():
        raise UsageError(f"{text} cannot be loaded, because there is no file {path}.")
    sys.path.insert(0, str(path.parent if is_file else path))
    try:
        module = import_module(path.stem if is_file else where)
        if is_file and Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"the name {path.stem} belongs to another module")
        return getattr(module, found["name"])
    except (AttributeError, ImportError) as error:
        raise UsageError(f"{text} cannot be loaded ({summary(error)}).") from None


def find_policy(text: str | None) -> Any:
    """As `find_code`, but an instance if that is a class."""
    policy = text and find_code(text)
    return policy() if isinstance(policy, type) else policy


def find_method_class(text: str | None) -> Any:
    """The subclass of `Method` that `text` defines, if it is given."""
    if text is None:
        return None
    if isinstance(kind := find_code(text), type):
        from pong_mcts.train.method import Method

        if issubclass(kind, Method):
            return kind
    raise UsageError(f"{text} is not a subclass of `Method`, given as FILE.py:Class.")
