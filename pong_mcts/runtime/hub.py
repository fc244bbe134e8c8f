"""Reading from and writing to the Hugging Face Hub, and telling its ids from other names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from pong_mcts.errors import CheckpointError, DataError, HubError, PongError, UsageError, summary
from pong_mcts.runtime.cache import writable
from pong_mcts.runtime.files import StrPath
from pong_mcts.spec import AGENTS, MODEL_FILE, POLICY_FILES

# The Hub counts a model's downloads by the requests for this file.
MODEL_CONFIG = "config.json"
_BUNDLED = AGENTS | POLICY_FILES
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OFFLINE = "Offline mode is on (HF_HUB_OFFLINE), so the Hub was not contacted."
# The Xet client and the LFS batch API give the HTTP status only in their text.
_STATUS = re.compile(r"(?:HTTP status \w+ error \(|error (?=\d{3}: ))(\d{3})")
_QUOTA = re.compile(r"quota|storage (limit|space)", re.IGNORECASE)
_WAYS_OUT = {
    401: "It did not accept the token, or the repo is private or does not exist. Check the id, "
    "and run `hf auth login` with a current token.",
    402: "The account has reached its {limit}. Raise that limit, or use another account.",
    403: "If the token has no permission to {access} {repo}, use one that has.",
    404: "Check the id and the revision, and that the token may {access} {repo}.",
    429: "It got too many requests. Wait a few minutes, and run it again.",
}


def could_be_hub_id(source: object) -> bool:
    """Whether it looks like `org/name`. If `org` is a local folder, it is a mistyped path."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not os.path.isdir(source.split("/")[0])
    )


def fetch(repo: str, name: str | None, revision: str | None, kind: str) -> Path:
    """Like `download`, but it raises the client's own errors. Use it inside `writing_to`."""
    cache = Path(constants.HF_HUB_CACHE)
    cache = cache if constants.HF_HUB_OFFLINE else writable(cache, "HF_HOME")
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


def weights_path(source: StrPath, revision: str | None = None) -> Path:
    """The checkpoint that a bundled agent, a run's folder, a file's path or a Hub id stands for."""
    path = Path(source).expanduser()
    # `expert` is a default argument, and so always the bundled one.
    if source in (*_BUNDLED, "random") and source != "expert" and (path / MODEL_FILE).is_file():
        raise UsageError(
            f"{source!r} names both a bundled agent and the run in {path.resolve()}. For the run, "
            f"write ./{source}. For the bundled agent, rename that folder or work in another."
        )
    if isinstance(source, str):
        path = _BUNDLED.get(source, path)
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
        reason = _explain(error, repo, "read", huggingface_hub.get_token())
        raise DataError(f"{failure} {reason}") from None


def check_repo_id(repo_id: str) -> None:
    """Refuse anything but `org/name`."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(f"{repo_id!r} is not a valid repo id. {error}") from None
    if "/" not in repo_id:
        raise UsageError(f"Give the repo as org/name or user/name, not as {repo_id!r}.")


def upload_token() -> str:
    """The user's token. An upload that cannot even start is refused here, before any long work."""
    if constants.HF_HUB_OFFLINE:
        raise HubError(f"{_OFFLINE} Unset it to upload, or pass --dry-run.")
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
        raise HubError(_explain(error, repo_id, "write", token)) from None


def open_repo(
    api: "huggingface_hub.HfApi", repo_id: str, kind: str, private: bool
) -> tuple[str, str | None, set[str]]:
    """Create the repo if it is missing, and return its URL, its newest commit and its files."""
    url = api.create_repo(repo_id, repo_type=kind, private=private or None, exist_ok=True)
    repo = api.model_info(repo_id) if kind == "model" else api.dataset_info(repo_id)
    if private and not repo.private:
        raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first.")
    return str(url), repo.sha, {file.rfilename for file in repo.siblings or []} - {".gitattributes"}


def _explain(error: BaseException, repo: str, access: str, token: str | None) -> str:
    """Why a request to `read` or `write` a repo failed, and what to do. It never shows `token`."""
    if constants.HF_HUB_OFFLINE:
        return f"{_OFFLINE} The cache does not have what is needed. Unset it to download that."
    refusal = _refusal_behind(error, token)
    if isinstance(refusal, GatedRepoError):
        return f"{repo} is gated. Request access on its page, and then run `hf auth login`."
    said = (refusal and refusal.server_message) or summary(error)
    said = " ".join(said.replace(token or "\0", "***").split())[:400]
    if refusal:
        status = refusal.response.status_code
    elif found := _STATUS.search(str(error)):
        status = int(found[1])
    elif isinstance(error, OSError) and error.filename:
        return f"A file on this machine cannot be used ({said})."
    else:
        return (
            f"The Hub could not be reached, or the transfer broke off ({said}). "
            "Check the id, the network and the free disk space, and run it again."
        )
    is_egress = refusal and refusal.response.headers.get("X-Error-Code") == "EgressLimitReached"
    is_full = is_egress or status in (413, 507) or (status == 403 and _QUOTA.search(said))
    way_out = _WAYS_OUT.get(402 if is_full else status, "Mend that or wait, and run it again.")
    if status == 403 and not is_full and not (refusal and refusal.server_message):
        way_out += " Otherwise, check that the account is within its {limit}."
    limit = "download limit" if is_egress or access == "read" else "storage quota"
    way_out = way_out.format(limit=limit, access=access, repo=repo)
    return f'The Hub refused with status {status}. {way_out} It said: "{said}"'


def _refusal_behind(error: BaseException, token: str | None) -> HfHubHTTPError | None:
    """The Hub's answer that led to `error`. The client often wraps it in another error."""
    # The Xet client drops the reason why it was refused a storage token, so ask once more.
    pattern = re.escape(constants.ENDPOINT) + r"/api/\S+/xet-(?:read|write)-token/\w+"
    if (url := re.search(pattern, str(error))) and _STATUS.search(str(error)):
        try:
            headers = build_hf_headers(token=token)
            hf_raise_for_status(
                huggingface_hub.get_session().get(url[0], headers=headers, timeout=10)
            )
        except Exception as second:
            error = second
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, HfHubHTTPError):
        cause = cause.__cause__ or cause.__context__
    return cause
