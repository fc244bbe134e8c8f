"""Reading the `run.json` of earlier releases, where some settings were implied or renamed."""

from collections.abc import Collection
from typing import Any, TypeVar

from pong_mcts.batching.loader import Loader
from pong_mcts.migrate_games import BEFORE_FAST_FILES
from pong_mcts.runtime.progress import say
from pong_mcts.train.settings import Settings

Kind = TypeVar("Kind", bound=Settings)

_ONLINE_DEFAULTS_OF_0_1 = {"steps": 1_500_000, "entropy": 0.005}


def _release(record: dict[str, Any]) -> Any:
    return record.get("versions", {}).get("pong-mcts")


def _implied(record: dict[str, Any]) -> dict[str, Any]:
    """The arithmetic that a run of format 1 used without recording it."""
    if record["format_version"] > 1:
        return {}
    if _release(record) in BEFORE_FAST_FILES:
        return {"sparse_encoder": False, "newton_schulz_steps": 5}
    method, has_task = record["settings"].get("method"), "task" in record["settings"]
    steps = 3 if has_task or method == "self-taught" else 5
    return {"sparse_encoder": method != "expert", "newton_schulz_steps": steps}


def current_settings(record: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """A record's settings under their current names. Any that it lacks has its default."""
    defaults = {k: v for k, v in kind.defaults().items() if not kind.model_fields[k].is_required()}
    return defaults | _implied(record) | record["settings"]


def as_started(settings: Kind, record: dict[str, Any], given: Collection[str]) -> Kind:
    """`settings`, with what the release that began the run in `record` chose for the user.

    Args:
        given: The settings that the user named. They are left as they are.
    """
    if not record or record["format_version"] > 1:
        return settings
    stored = record["settings"]
    chosen = {k: v for k, v in _implied(record).items() if k not in stored}
    # Gumbel search was not recognised in a loaded `Dataset`.
    if getattr(settings, "labels", None) == "choice" and stored.get("labels", "search") == "search":
        chosen["labels"] = "search"
    if _release(record) == "0.1.0" and stored.get("method") == "online impala":
        chosen |= {k: old for k, old in _ONLINE_DEFAULTS_OF_0_1.items() if stored.get(k) == old}
    return settings.model_copy(update={k: v for k, v in chosen.items() if k not in given})


def is_same_data(record: dict[str, Any], loader: Loader[Any], manifest: dict[str, Any]) -> bool:
    """Whether the data of `record` is the loader's, although it was hashed in another way."""
    if manifest and _release(record) in BEFORE_FAST_FILES:  # noqa: SIM102
        if manifest.get("pong_mcts") not in BEFORE_FAST_FILES:
            say(
                "The data's files are newer than this run, so their hash cannot show whether they "
                "hold the games that it began with. Going on as if they do."
            )
            return True
    return loader.has_data(record["settings"].get("data"))
