"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pong_mcts.game.protocols import PROTOCOLS

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
_PROTOCOLS = "; ".join(f"{name}: {protocol.summary}" for name, protocol in PROTOCOLS.items())
Protocol = Annotated[str, Option(help=f"{_PROTOCOLS}.")]
Workers = Annotated[
    int | None, Option(help="Processes.", show_default="one for each core, up to 4")
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Run the workers on Ray, by default one for each of its CPUs: HOST:PORT, or local.",
    ),
]
Simulations = Annotated[
    int | None,
    Option(help="The search's size; 0 plays its prior alone.", show_default="50; self-taught, 16"),
]
POLICY = (
    "expert, self-taught, medium, random, a run, a checkpoint, a Hub id, or your own code as "
    "FILE.py:NAME."
)
FrameStack = Annotated[int | None, Option(help="Give your own code the last 1 to 4 frames.")]
BlockSize = Annotated[
    int | None,
    Option(
        help="Games that a worker plays side by side. Smaller blocks keep more workers busy.",
        show_default="up to 32, in at least two blocks",
    ),
]
MaxSteps = Annotated[int, Option(help="Truncate each game after this many steps.")]
Data = Annotated[
    str | None, Argument(help="A dataset folder or a Hub id.", show_default="the bundled release")
]
Out = Annotated[Path, Argument(help="A new or empty folder.")]
