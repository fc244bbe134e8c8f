"""Uploading a trained policy to the Hugging Face Hub."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd

from pong_mcts.benchmark.model_card import LIBRARY, render_model_card
from pong_mcts.benchmark.scores import SCORES, Score, scores_in
from pong_mcts.errors import CheckpointError, HubError, UsageError
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.nets.tensor_file import read_tensors
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import MODEL_CONFIG, check_repo_id, open_repo, upload_token, writing_to
from pong_mcts.runtime.progress import say
from pong_mcts.train.run import RUN_FILE, recorded_run


def push_policy(
    run: StrPath,
    repo_id: str,
    *,
    dry_run: bool = False,
    private: bool = False,
    overwrite: bool = False,
    license: str = "apache-2.0",
) -> dict[str, Any]:
    """Upload a finished run's model, so that `load_agent(repo_id)` plays it.

    The repo also gets `run.json`, a `config.json`, and a card with the run's stored scores.

    Args:
        dry_run: Only list the files. This needs no token and no network.
        private: Create the repo as a private one.
        overwrite: Replace those four files in a repo that is not empty.
        license: The Hub's identifier of the licence that the card states, such as `mit`.
    """
    check_repo_id(repo_id)
    if not (isinstance(license, str) and re.fullmatch(r"[a-z0-9][a-z0-9.-]*", license)):
        raise UsageError(
            f"license must be one of the Hub's identifiers, such as 'mit', got {license!r:.80}."
        )
    files = _repo_files(Path(run).expanduser(), repo_id, license)
    size = sum(map(len, files.values()))
    result = {"repo_id": repo_id, "dry_run": dry_run, "files": list(files), "bytes": size}
    if dry_run:
        return result
    with writing_to(repo_id, upload_token()) as api:
        url, head, existing = open_repo(api, repo_id, "model", private)
        if existing and not overwrite:
            raise HubError(f"{repo_id} already holds files. Pass --overwrite to replace them.")
        operations = [CommitOperationAdd(name, data) for name, data in files.items()]
        message = "Push a policy with pong-mcts"
        commit = api.create_commit(repo_id, operations, commit_message=message, parent_commit=head)
    return result | {"url": url, "commit": commit.oid}


def _repo_files(run: Path, repo_id: str, license: str) -> dict[str, bytes]:
    record = recorded_run(run)
    if not isinstance(record.get("results"), dict):
        raise CheckpointError(f"{run} is not a finished run of `pong-mcts train` or `fit`.")
    header = read_tensors(run / MODEL_FILE)[1]
    record["results"].pop("store", None)  # It names a private host.
    text = json.dumps(record, indent=2)
    card = render_model_card(repo_id, license, header, text, _own_scores(run, record["settings"]))
    return {
        "README.md": card.encode(),
        MODEL_CONFIG: json.dumps({"library_name": LIBRARY} | header, indent=2).encode(),
        RUN_FILE: text.encode(),
        MODEL_FILE: (run / MODEL_FILE).read_bytes(),
    }


def _own_scores(run: Path, settings: Mapping[str, Any]) -> list[Score]:
    """The stored scores, without any that were copied in from a run of another task or seed."""
    own = []
    for score in scores_in(run / SCORES):
        if (score.task_hash, score.seed) == (settings.get("task_hash"), settings.get("seed")):
            own.append(score)
        else:
            say(
                f"The card leaves out a score in {run / SCORES} that belongs to another run "
                f"(task {score.task}, seed {score.seed})."
            )
    return own
