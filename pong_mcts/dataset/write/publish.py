"""Uploading a dataset folder to the Hugging Face Hub."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoCard,
)

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.source import MANIFEST_FILE, Manifest, find_source
from pong_mcts.dataset.write.card import CARD_FILE, project_file, read_card
from pong_mcts.dataset.write.verify import verify
from pong_mcts.errors import HubError, UsageError
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import check_repo_id, fetch, open_repo, upload_token, writing_to

_SCRIPT = "loading_script.py"
_PER_COMMIT = 90  # The Hub advises fewer than 100 files in a commit.
# Unfinished uploads are known by this exact text, those of earlier releases too.
_NOTICE = """---
configs:
- config_name: default
  data_files: upload-is-unfinished.parquet
---

This dataset is being uploaded. If that has stopped, run `pong-mcts publish` again. ({})
"""


def publish(
    data: StrPath,
    repo_id: str,
    *,
    dry_run: bool = False,
    private: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> dict[str, Any]:
    """Verify the folder `data`, then upload it.

    Nothing is committed until every large file has been uploaded. Only the files in the manifest,
    the card and the loading script are sent. If only the card has changed, only it is replaced.
    After an interruption, the same call sends only the missing files. A large dataset takes several
    commits, and does not load until the last.

    Args:
        dry_run: Only verify and list the files. This needs no token and no network.
        private: Create the repo as a private one.
        overwrite: Replace another dataset that the repo already holds.
    """
    check_repo_id(repo_id)
    if repo_id.endswith(f"/{Path(_SCRIPT).stem}"):
        raise UsageError(
            f"`datasets` refuses a repo named after its {_SCRIPT}. Choose another name."
        )
    source = find_source(Path(data))
    token = "" if dry_run else upload_token()
    verify(data, workers=workers).raise_problems()
    files = {n: source.path(n) for n in (CARD_FILE, MANIFEST_FILE, *source.manifest["files"])}
    files[_SCRIPT] = project_file(_SCRIPT)
    size = sum(path.stat().st_size for path in files.values())
    result = {"repo_id": repo_id, "dry_run": dry_run, "files": list(files), "bytes": size}
    if dry_run:
        return result
    # `datasets` cannot read a card that an editor has saved with a byte order mark.
    card = read_card(source.folder())
    contents: dict[str, Path | bytes] = {**files, CARD_FILE: card.encode()}
    with writing_to(repo_id, token) as api:
        # The card is committed last. If the Hub refused it only then, the old data would be gone.
        RepoCard(card).validate("dataset")
        return result | _upload(api, repo_id, contents, source.manifest, private, overwrite)


def _upload(
    api: HfApi,
    repo_id: str,
    files: Mapping[str, Path | bytes],
    manifest: Manifest,
    private: bool,
    overwrite: bool,
) -> dict[str, str]:
    url, head, existing = open_repo(api, repo_id, "dataset", private)
    stale = sorted(name for name in existing - files.keys() if _would_interfere(name, repo_id))
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    notice = _NOTICE.format(digest).encode()

    if existing and not overwrite:
        same = unfinished = False
        if MANIFEST_FILE in existing:
            published = fetch(repo_id, MANIFEST_FILE, head, "dataset").read_bytes()
            with suppress(ValueError):
                same = json.loads(published) == manifest
        elif CARD_FILE in existing:
            unfinished = fetch(repo_id, CARD_FILE, head, "dataset").read_bytes() == notice
        if not unfinished and (stale or not same):
            raise HubError(
                f"{repo_id} already holds other files. Pass --overwrite to replace them."
            )
        if same and existing >= files.keys():
            if fetch(repo_id, CARD_FILE, head, "dataset").read_bytes() == files[CARD_FILE]:
                return {"url": url, "commit": str(head)}
            files = {name: files[name] for name in (CARD_FILE, MANIFEST_FILE)}

    *adds, card, listing = (
        CommitOperationAdd(name, files[name])
        for name in sorted(files, key=lambda name: (name == MANIFEST_FILE, name == CARD_FILE))
    )
    changes: list[CommitOperation] = [*map(CommitOperationDelete, stale), *adds]
    firsts = range(0, len(changes) or 1, _PER_COMMIT)
    commits = [changes[first : first + _PER_COMMIT] for first in firsts]
    commits[-1] += [card, listing]
    if len(commits) > 1:  # Between the commits, the repo must not load as a complete dataset.
        commits[0].append(CommitOperationAdd(CARD_FILE, notice))
        commits[0] += [CommitOperationDelete(MANIFEST_FILE)] * (MANIFEST_FILE in existing)
        api.preupload_lfs_files(repo_id, adds, repo_type="dataset")
    for number, operations in enumerate(commits, 1):
        part = f" ({number} of {len(commits)})" * (len(commits) > 1)
        message = f"Publish the dataset with pong-mcts{part}"
        head = api.create_commit(
            repo_id, operations, commit_message=message, repo_type="dataset", parent_commit=head
        ).oid
    return {"url": url, "commit": str(head)}


def _would_interfere(name: str, repo_id: str) -> bool:
    """Old shards would be loaded with ours, and an old script or info file breaks `datasets`."""
    is_shard = os.path.dirname(name) in CONFIGS and name.endswith(".parquet")
    return is_shard or name in (f"{repo_id.partition('/')[2]}.py", "dataset_infos.json")
