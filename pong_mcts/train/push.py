"""Uploading a trained policy to the Hugging Face Hub."""

import json
from pathlib import Path
from textwrap import indent
from typing import Any

from huggingface_hub import CommitOperationAdd, ModelCardData

from pong_mcts.errors import CheckpointError, HubError
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.nets.tensor_file import read_tensors
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import check_repo_id, find_token, open_repo, writing_to
from pong_mcts.train.run import RUN_FILE, recorded_run

_CARD = """---
{metadata}
---

# A policy for Atari Pong

It was trained with pong-mcts, and reads stacks of four 96x96 RGB frames. To score it:

```python
import pong_mcts

agent = pong_mcts.load_agent("{repo_id}"{network})
print(pong_mcts.evaluate(agent, protocol="sticky").mean_return)
```

Its run's settings and results:

{record}
"""


def push_policy(
    run: StrPath,
    repo_id: str,
    *,
    dry_run: bool = False,
    private: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Upload a finished run's model, its record and a card. `load_agent(repo_id)` then plays it.

    Args:
        dry_run: List the files, without token or network.
        overwrite: Replace those three files in a repo that already holds any.
    """
    check_repo_id(repo_id)
    folder = Path(run).expanduser()
    record = recorded_run(folder)
    if not isinstance(record.get("results"), dict):
        raise CheckpointError(f"{folder} is not a finished run of `pong-mcts train` or `fit`.")
    header = read_tensors(folder / MODEL_FILE)[1]
    record["results"].pop("store", None)  # A private host's name.
    text = json.dumps(record, indent=2)
    card = _CARD.format(
        metadata=ModelCardData(
            pipeline_tag="reinforcement-learning", tags=["pong-mcts", "atari"]
        ).to_yaml(),
        repo_id=repo_id,
        network=", network=network_like_the_trained_one" if "own" in header else "",
        record=indent(text, "    "),  # As code, so that no setting is read as markup.
    )
    files = {"README.md": card.encode(), RUN_FILE: text.encode()}
    files[MODEL_FILE] = (folder / MODEL_FILE).read_bytes()
    size = sum(map(len, files.values()))
    result = {"repo_id": repo_id, "dry_run": dry_run, "files": list(files), "bytes": size}
    if dry_run:
        return result
    with writing_to(repo_id, find_token()) as api:
        url, head, there = open_repo(api, repo_id, "model", private)
        if there and not overwrite:
            raise HubError(f"{repo_id} already holds files. Pass --overwrite to replace them.")
        operations = [CommitOperationAdd(name, data) for name, data in files.items()]
        message = "Push a policy with pong-mcts"
        commit = api.create_commit(repo_id, operations, commit_message=message, parent_commit=head)
    return result | {"url": url, "commit": commit.oid}
