"""Uploading a dataset folder to the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import MANIFEST_FILE
from pong_mcts.dataset.source import find_source
from pong_mcts.dataset.write.card import CARD_FILE, project_file
from pong_mcts.dataset.write.verify import verify
from pong_mcts.errors import HubError, PongError, UsageError, summary
from pong_mcts.runtime.files import StrPath

_SCRIPT = "loading_script.py"


def publish(
    data: StrPath,
    repo_id: str,
    *,
    dry_run: bool = False,
    private: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> dict[str, Any]:
    """Verify the folder `data`, then upload it in one commit.

    A broken upload commits nothing, and a second try skips the files that already arrived.
    Only the manifest's files, the card and the loading script are sent.

    Args:
        dry_run: Verify and list the files, without token or network.
        overwrite: Replace another dataset that the repo already holds.
    """
    _check_repo_id(repo_id)
    source = find_source(Path(data))
    token = "" if dry_run else _token()
    verify(data, workers=workers).raise_problems()
    files = {n: source.path(n) for n in (CARD_FILE, MANIFEST_FILE, *source.manifest["files"])}
    files[_SCRIPT] = project_file(_SCRIPT)
    size = sum(path.stat().st_size for path in files.values())
    result = {"repo_id": repo_id, "dry_run": dry_run, "files": list(files), "bytes": size}
    if dry_run:
        return result
    try:
        return result | _upload(HfApi(token=token), repo_id, files, private, overwrite)
    except PongError:
        raise
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise HubError(_explain(error, repo_id).replace(token, "***")) from None


def _check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise UsageError(f"{repo_id!r} is not a valid repo id. {error}") from None
    if "/" not in repo_id:
        raise UsageError(f"Give the repo as org/name or user/name, not as {repo_id!r}.")
    if repo_id.endswith(f"/{Path(_SCRIPT).stem}"):
        raise UsageError(
            f"`datasets` refuses a repo named after its {_SCRIPT}. Choose another name."
        )


def _token() -> str:
    token = get_token()
    if not token:
        raise HubError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    return token


def _upload(
    api: HfApi, repo_id: str, files: dict[str, Path], private: bool, overwrite: bool
) -> dict[str, str]:
    url = api.create_repo(repo_id, repo_type="dataset", private=private or None, exist_ok=True)
    repo = api.dataset_info(repo_id)
    if private and not repo.private:
        raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first.")
    there = {sibling.rfilename for sibling in repo.siblings or []} - {".gitattributes"}
    if there and not overwrite:
        same = (
            MANIFEST_FILE in there
            and files[MANIFEST_FILE].read_bytes()
            == Path(
                api.hf_hub_download(repo_id, MANIFEST_FILE, repo_type="dataset", revision=repo.sha)
            ).read_bytes()
        )
        if not same:
            raise HubError(
                f"{repo_id} already holds other files. Pass --overwrite to replace them."
            )
        if there >= files.keys():
            return {"url": str(url), "commit": str(repo.sha)}

    # An old shard would match the card's patterns, and be loaded with the new ones.
    stale = [n for n in sorted(there - files.keys()) if os.path.dirname(n) in CONFIGS]
    commit = api.create_commit(
        repo_id,
        [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(CommitOperationDelete(name) for name in stale if name.endswith(".parquet")),
        ],
        commit_message="Publish the dataset with pong-mcts",
        repo_type="dataset",
        parent_commit=repo.sha,
    )
    return {"url": str(url), "commit": commit.oid}


def _explain(error: BaseException, repo_id: str) -> str:
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status == 401:
        return "The Hub did not accept the token. Run `hf auth login` with a current one."
    if status == 403 or isinstance(error, RepositoryNotFoundError):
        return f"The token has no permission to write {repo_id}. Use one with write access to it."
    return (
        f"The Hub could not be reached, or the upload broke off ({summary(error)}). "
        "Check the network and run it again: files that arrived are not sent twice."
    )
