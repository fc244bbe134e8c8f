"""The errors that a user can cause, and the checks that raise them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

from pong_mcts.spec import FORMAT_VERSIONS


class PongError(Exception):
    """Base of every error whose message is meant for the user, without a traceback."""


class UsageError(PongError, ValueError):
    """An argument is wrong."""


class ShapeError(UsageError, RuntimeError):
    """A tensor or a recurrent state has the wrong shape. Torch calls that a `RuntimeError`."""


class DataError(PongError, ValueError):
    """A dataset, a row or a game log is missing, malformed or damaged."""


class CheckpointError(PongError, ValueError):
    """A checkpoint is missing, damaged or of the wrong kind."""


class WriteError(PongError, OSError):
    """An output cannot be written where it was asked for."""

    def __str__(self) -> str:
        return str(self.strerror)


class TrainingError(PongError, RuntimeError):
    """Training cannot continue."""


class HubError(PongError):
    """The Hub refused a request or could not be reached."""


class ClusterError(PongError):
    """Ray or the record queue refused a request or could not be reached."""


class WorkerDied(PongError):
    """A worker ended before it had answered."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into the command that installs it."""
    try:
        yield
    except ImportError:
        raise UsageError(
            f"{purpose} needs its extra. Run `pip install 'pong-mcts[{extra}]'`."
        ) from None


def summary(error: BaseException) -> str:
    """Another library's error as one short line, to quote in a message."""
    if hasattr(error, "error_count"):  # pydantic's, whose first line says only how many.
        first = error.errors()[0]  # type: ignore[attr-defined]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    """Refuse anything but a whole number in `low..high`."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is not None and low <= number and (high is None or number <= high):
        return
    wanted = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise UsageError(f"{name} must be a whole number {wanted}, got {value!r}.")


def check_fraction(name: str, value: object) -> None:
    """Refuse anything but a number from 0 to 1."""
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise UsageError(f"{name} must be a number from 0 to 1, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def check_format_version(
    kind: str, found: object, where: object, error: type[PongError] = DataError
) -> None:
    """Refuse a stored `kind` whose format version is absent or newer than this release's."""
    if not isinstance(found, int) or found < 1:
        raise error(f"{where} has no valid {kind} format version (found {found!r}).")
    if found > FORMAT_VERSIONS[kind]:
        raise error(
            f"{where} is in {kind} format {found}, but this release reads up to "
            f"{FORMAT_VERSIONS[kind]}. Upgrade pong-mcts."
        )
