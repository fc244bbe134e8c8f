"""Reading from and writing to the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import huggingface_hub
import huggingface_hub.constants

from pong_mcts.errors import DataError, HubError, PongError, UsageError
from pong_mcts.runtime.cache import writable
from pong_mcts.runtime.hub_errors import OFFLINE, explain

# The Hub counts a model's downloads by the requests for this file.
MODEL_CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def could_be_hub_id(source: object) -> bool:
    """Whether it looks like `org/name`. If `org` is a local folder, it is a mistyped path."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not os.path.isdir(source.split("/")[0])
    )


def fetch(repo: str, name: str | None, revision: str | None, kind: str) -> Path:
    """Like `download`, but it raises the client's own errors. Use it inside `writing_to`."""
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    cache = cache if huggingface_hub.constants.HF_HUB_OFFLINE else writable(cache, "HF_HOME")
    options: dict[str, Any] = {"repo_type": kind, "revision": revision, "cache_dir": cache}
    if name is None:
        return Path(huggingface_hub.snapshot_download(repo, **options))
    return Path(huggingface_hub.hf_hub_download(repo, name, **options))


def download(
    repo: str, name: str | None, revision: str | None = None, kind: str = "dataset"
) -> Path:
    """Download the file `name` of a repo into the Hub's cache, or all files if `name` is `None`."""
    at = f" at revision {revision}" if revision else ""
    failure = (
        f"There is no folder {repo}, and {name or 'its files'} could not be fetched from a "
        f"Hub {kind} of that name{at}."
    )
    with _reading(repo, failure):
        path = fetch(repo, name, revision, kind)
    if kind == "model":
        with suppress(Exception):  # Loading does not need it, and older repos do not have it.
            fetch(repo, MODEL_CONFIG, revision, kind)
    return path


def open_stream(url: str) -> IO[bytes]:
    """Open `hf://datasets/ORG/NAME@REVISION/FILE`, to read it without a download to the cache."""
    repo = url.removeprefix("hf://datasets/").partition("@")[0]
    failure = f"{url} could not be streamed."
    with _reading(repo, failure):
        file = huggingface_hub.HfFileSystem().open(url)
    file.read = _reading(repo, failure)(file.read)  # The Hub may refuse any later request too.
    return file


@contextmanager
def _reading(repo: str, failure: str) -> Iterator[None]:
    """Turn the client's errors into a `DataError` that starts with the sentence `failure`."""
    try:
        yield
    except PongError:
        raise
    except Exception as error:  # The client lets the errors of its HTTP library and of Xet through.
        reason = explain(error, repo, "read", huggingface_hub.get_token())
        raise DataError(f"{failure} {reason}") from None


def check_repo_id(repo_id: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(f"{repo_id!r} is not a valid repo id. {error}") from None
    if "/" not in repo_id:
        raise UsageError(f"Give the repo as org/name or user/name, not as {repo_id!r}.")


def upload_token() -> str:
    """The user's token. An upload that cannot even start is refused here, before any long work."""
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise HubError(f"{OFFLINE} Unset it to upload, or pass --dry-run.")
    if not (token := huggingface_hub.get_token()):
        raise HubError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    return token


@contextmanager
def writing_to(repo_id: str, token: str) -> Iterator["huggingface_hub.HfApi"]:
    """A client whose failures become a `HubError` that never shows the token."""
    try:
        yield huggingface_hub.HfApi(token=token)
    except PongError:
        raise
    except Exception as error:
        raise HubError(explain(error, repo_id, "write", token)) from None


def open_repo(
    api: "huggingface_hub.HfApi", repo_id: str, kind: str, private: bool
) -> tuple[str, str | None, set[str]]:
    """Create the repo if it is missing, and return its URL, its newest commit and its files."""
    url = api.create_repo(repo_id, repo_type=kind, private=private or None, exist_ok=True)
    repo = api.model_info(repo_id) if kind == "model" else api.dataset_info(repo_id)
    if private and not repo.private:
        raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first.")
    return str(url), repo.sha, {file.rfilename for file in repo.siblings or []} - {".gitattributes"}
