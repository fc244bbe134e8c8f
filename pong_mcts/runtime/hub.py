"""Talking to the Hugging Face Hub, and saying why it refused."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.constants

from pong_mcts.errors import DataError, HubError, PongError, UsageError, summary
from pong_mcts.runtime.cache import writable

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_QUOTA = re.compile(r"quota|storage (limit|space)|limit (reached|exceeded)", re.IGNORECASE)


def could_be_hub_id(source: object) -> bool:
    """`org/name`, unless `org` is a folder here: then it is a mistyped path."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not os.path.isdir(source.split("/")[0])
    )


def download(
    repo: str, name: str | None, revision: str | None = None, kind: str = "dataset"
) -> Path:
    """One file of a repo, or else all of it, in the Hub's cache."""
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
    cache = cache if huggingface_hub.constants.HF_HUB_OFFLINE else writable(cache, "HF_HOME")
    options: dict[str, Any] = {"repo_type": kind, "revision": revision, "cache_dir": cache}
    try:
        if name is None:
            return Path(huggingface_hub.snapshot_download(repo, **options))
        return Path(huggingface_hub.hf_hub_download(repo, name, **options))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        at = f" at revision {revision}" if revision else ""
        reason = _explain(error, f"read {repo}").replace(huggingface_hub.get_token() or "\0", "***")
        raise DataError(
            f"There is no folder {repo}, and {name or 'its files'} could not be fetched from a "
            f"Hub {kind} of that name{at}. {reason}"
        ) from None


def _explain(error: BaseException, wish: str) -> str:
    """Why a request failed, and what to do. The client wraps refusals in other errors.

    Args:
        wish: What was tried, such as `write org/name`.
    """
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    answers = (getattr(getattr(e, "response", None), "status_code", None) for e in chain)
    status = next(filter(None, answers), None)
    said = " ".join(" ".join(str(getattr(e, "server_message", None) or e).split()) for e in chain)
    if status is None and (found := re.search(r"error (\d{3}): ", said)):  # From the LFS batch.
        status = int(found[1])

    if status == 429:
        return "The Hub refused: too many requests. Wait, and run it again."
    if status in (402, 413, 507) or (status and _QUOTA.search(said)):
        return (
            f"The Hub refused: a storage quota or size limit is reached ({said[-200:]}). Free some."
        )
    if status == 401:
        return (
            "The Hub did not accept the token, or the repo is private or does not exist. "
            "Check the id, and run `hf auth login` with a current token."
        )
    if status == 403:
        return f"The token has no permission to {wish}. Use one that has."
    if status == 404:
        return f"The Hub has no such repo, revision or file, or the token may not {wish}."
    if status:
        return f"The Hub answered {status} ({said[-200:]}). Mend that if you can, and run it again."
    if local := next((e for e in chain if isinstance(e, OSError) and e.filename), None):
        return f"A file on this machine cannot be used ({summary(local)})."
    return (
        f"The Hub could not be reached, or the transfer broke off ({summary(error)}). "
        "Check the id and the network, and run it again."
    )


def check_repo_id(repo_id: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(f"{repo_id!r} is not a valid repo id. {error}") from None
    if "/" not in repo_id:
        raise UsageError(f"Give the repo as org/name or user/name, not as {repo_id!r}.")


def find_token() -> str:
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
        raise HubError(_explain(error, f"write {repo_id}").replace(token, "***")) from None


def open_repo(
    api: "huggingface_hub.HfApi", repo_id: str, kind: str, private: bool
) -> tuple[str, str | None, set[str]]:
    """Make the repo if need be. Returns its URL, its newest commit and its files."""
    url = api.create_repo(repo_id, repo_type=kind, private=private or None, exist_ok=True)
    repo = api.model_info(repo_id) if kind == "model" else api.dataset_info(repo_id)
    if private and not repo.private:
        raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first.")
    return str(url), repo.sha, {file.rfilename for file in repo.siblings or []} - {".gitattributes"}
