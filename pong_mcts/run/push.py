"""Uploading a trained policy to the Hugging Face Hub, with its model card."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from textwrap import indent
from typing import Any

from huggingface_hub import CommitOperationAdd, EvalResult, ModelCard, ModelCardData

from pong_mcts.errors import CheckpointError, DataError, HubError, UsageError
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.run.run import Run
from pong_mcts.run.scores import SCORES, Score, score_files
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import MODEL_CONFIG, check_repo_id, open_repo, upload_token, writing_to
from pong_mcts.runtime.progress import say
from pong_mcts.spec import MODEL_FILE, RUN_FILE

_LIBRARY, _PIPELINE = "pong-mcts", "reinforcement-learning"
_CARD = """---
{{ card_data }}
---

# A policy for Atari Pong

This policy was trained with pong-mcts, and plays Pong from 96x96 RGB frames.

## Usage

```python
import pong_mcts

agent = pong_mcts.load_agent("{{ repo_id }}"
{%- if method %}, method={{ method }}{% endif %}
{%- if network %}, network={{ network }}(...){% endif %})
print(pong_mcts.evaluate(agent, protocol="sticky").mean_return)
```
{% if method or network %}
This repo holds weights and no code, so you need the author's definition of \
`{{ [method, network] | select | join("` and `") }}`.
{% endif %}
## Scores
{% if rows %}
A return is the points won minus the points lost in one game, from -21 to 21. \
The standard error is over games, for this one training run.

| Trained on the task | Games | Mean return | Standard error |
| --- | --- | ---: | ---: |
{%- for row in rows %}
| {{ row | join(" | ") }} |
{%- endfor %}
{% else %}
No score was stored with this run. The code above measures one.
{% endif %}
## Training

These are the settings and results in `run.json`:

{{ record }}

"""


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


def _repo_files(folder: Path, repo_id: str, license: str) -> dict[str, bytes]:
    run = Run.find(folder)
    if run is None or run.results is None:
        raise CheckpointError(f"{folder} is not a finished run of `pong-mcts train` or `fit`.")
    model = Checkpoint.read(folder / MODEL_FILE)
    run.results.pop("store", None)  # It names a private host.
    record = json.dumps(run.record, indent=2)
    card = model_card(repo_id, license, model, record, _own_scores(run, model))
    config = {"library_name": _LIBRARY} | model.model_dump()
    return {
        "README.md": card.encode(),
        MODEL_CONFIG: json.dumps(config, indent=2).encode(),
        RUN_FILE: record.encode(),
        MODEL_FILE: model.path.read_bytes(),
    }


def _own_scores(run: Run, model: Checkpoint) -> list[Score]:
    """The scores that are known to be of the agent that the card's code loads."""
    scores = []
    for path in score_files(run.folder / SCORES):
        try:
            score = run.own_score(path)
        except DataError as error:
            say(f"The card leaves out a score. {error}")
            continue
        if score.player.changes:
            continue
        if score.player.weights == run.weights:
            scores.append(score)
        else:
            words = ["pong-mcts", "eval", str(run.folder.absolute())]
            for name, value in score.trial._asdict().items():
                words += [f"--{name.replace('_', '-')}", str(value)]
            # A run does not record where the user's classes are, so there is no command for those.
            way_out = f" To play those games again, run: {shlex.join(words)}"
            if model.network or (model.method and not model.is_builtin):
                way_out = " To include it, delete that file and score the run again."
            say(f"The card leaves out {path}, which may be of other weights.{way_out}")
    return scores


def model_card(
    repo_id: str, license: str, model: Checkpoint, record: str, scores: Sequence[Score]
) -> str:
    """The card, with the scores both as a table and as the Hub's `model-index`.

    Args:
        record: The text of `run.json`.
    """
    metadata = ModelCardData(
        license=license,
        library_name=_LIBRARY,
        pipeline_tag=_PIPELINE,
        tags=[_LIBRARY, "atari", "pong"],
        model_name=repo_id.partition("/")[2] if scores else None,
        eval_results=[*map(_eval_result, scores)] or None,
    )
    method = None if model.is_builtin else model.method
    card = ModelCard.from_template(
        metadata,
        template_str=_CARD,
        repo_id=repo_id,
        method=method and _class_name(method, "TheMethod"),
        network=model.network and _class_name(model.network, "TheNetwork"),
        rows=[*map(_table_row, scores)],
        record=indent(record, "    "),  # As a code block, so that no setting is read as markup.
    )
    return str(card)


def _class_name(qualified: str, fallback: str) -> str:
    name = qualified.rpartition(".")[2]
    return name if name.isidentifier() else fallback


def _eval_result(score: Score) -> EvalResult:
    return EvalResult(
        task_type=_PIPELINE,
        dataset_type="atari-pong",
        dataset_name="Atari Pong",
        dataset_config=score.trial.protocol,
        metric_type="mean_reward",  # The name that the Hub's other RL libraries use.
        metric_name=f"Mean return over {score.trial}",
        metric_value=round(fmean(score.returns), 2),
    )


def _table_row(score: Score) -> tuple[str, ...]:
    games = len(score.returns)
    error = f"{stdev(score.returns) / games**0.5:.2f}" if games > 1 else "unknown"
    return _as_text(score.task), _as_text(str(score.trial)), f"{fmean(score.returns):.2f}", error


def _as_text(text: str) -> str:
    """One line that Markdown shows literally."""
    return re.sub(r"[\\`*_\[\]<>|&~$:@]", r"\\\g<0>", " ".join(text.split()))
