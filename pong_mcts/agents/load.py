"""Finding the weights that a name, a path or a Hub id stands for."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeAlias, TypeGuard

from pong_mcts.errors import CheckpointError, DataError, UsageError
from pong_mcts.game.play import Agent
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.spec import AGENTS, POLICY_FILES

AnyPolicy: TypeAlias = StrPath | Agent | Callable[..., Any]

_BUNDLED = AGENTS | POLICY_FILES


def weights_path(source: StrPath, revision: str | None = None) -> Path:
    """The checkpoint that a bundled agent, a run's folder, a file's path or a Hub id stands for."""
    path = _BUNDLED[source] if _is_bundled(source) else Path(source).expanduser()
    if not path.exists() and could_be_hub_id(source) and path.suffix != ".safetensors":
        try:
            return download(str(source), MODEL_FILE, revision, "model")
        except DataError as error:
            raise CheckpointError(f"There is no run or checkpoint at {path}. {error}") from None
    if not path.exists():
        raise CheckpointError(
            f"There is no run or checkpoint at {path}. "
            f"Give a folder from `pong-mcts train`, a Hub id, `random` or one of {[*AGENTS]}."
        )
    if revision is not None:
        raise UsageError(f"{source} is not a Hub id. Leave out `revision`.")
    return path / MODEL_FILE if path.is_dir() else path


def _is_bundled(source: StrPath) -> TypeGuard[str]:
    """Release 0.2.0 took every name but `expert` for a path, so a run by that name comes first."""
    known = isinstance(source, str) and source in _BUNDLED
    return known and (source == "expert" or not Path(source, MODEL_FILE).is_file())


def load_agent(source: AnyPolicy = "expert", **options: Any) -> Agent:
    """Replaced by `run.load.open_agent` and `as_agent`."""
    return resolve_name("pong_mcts.run.load:open_agent")(source, **options)
