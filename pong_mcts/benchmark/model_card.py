"""The `README.md` of a policy on the Hugging Face Hub."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from textwrap import indent
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from pong_mcts.benchmark.scores import Score

LIBRARY = "pong-mcts"
_PIPELINE = "reinforcement-learning"
_CARD = """---
{metadata}
---

# A policy for Atari Pong

This policy was trained with pong-mcts, and plays Pong from 96x96 RGB frames.

## Usage

```python
import pong_mcts

agent = pong_mcts.load_agent("{repo_id}"{arguments})
print(pong_mcts.evaluate(agent, protocol="sticky").mean_return)
```
{code_note}
## Scores

{scores}

## Training

These are the settings and results in `run.json`:

{record}
"""
_CODE_NOTE = "\nThis repo holds weights and no code, so you need the author's definition of {}.\n"
_SCORES = """A return is the points won minus the points lost in one game, from -21 to 21. \
The standard error is over games, for this one training run.

| Trained on the task | Games | Mean return | Standard error |
| --- | --- | ---: | ---: |
"""
_NO_SCORES = "No score was stored with this run. The code above measures one."


def render_model_card(
    repo_id: str, license: str, header: Mapping[str, Any], record: str, scores: Sequence[Score]
) -> str:
    """The card, with the scores both as a table and as the Hub's `model-index`.

    Args:
        header: The checkpoint's header, which names the user's classes.
        record: The text of `run.json`.
    """
    metadata = ModelCardData(
        license=license,
        library_name=LIBRARY,
        pipeline_tag=_PIPELINE,
        tags=[LIBRARY, "atari", "pong"],
        model_name=repo_id.partition("/")[2] if scores else None,
        eval_results=[*map(_eval_result, scores)] or None,
    )
    classes, arguments = [], ""
    if "method" in header:
        classes.append(_class_name(header["method"], "TheMethod"))
        arguments += f", method={classes[-1]}"
    if "own" in header:
        classes.append(_class_name(header["own"], "TheNetwork"))
        arguments += f", network={classes[-1]}(...)"
    return _CARD.format(
        metadata=metadata.to_yaml(),
        repo_id=repo_id,
        arguments=arguments,
        code_note=_CODE_NOTE.format(" and ".join(f"`{c}`" for c in classes)) if classes else "",
        scores=_SCORES + "\n".join(map(_table_row, scores)) if scores else _NO_SCORES,
        record=indent(record, "    "),  # As a code block, so that no setting is read as markup.
    )


def _class_name(qualified: object, fallback: str) -> str:
    name = str(qualified).rpartition(".")[2]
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


def _table_row(score: Score) -> str:
    games = len(score.returns)
    error = f"{stdev(score.returns) / games**0.5:.2f}" if games > 1 else "unknown"
    cells = _as_text(score.task), _as_text(str(score.trial)), f"{fmean(score.returns):.2f}", error
    return f"| {' | '.join(cells)} |"


def _as_text(text: str) -> str:
    """One line that Markdown shows literally."""
    return re.sub(r"[\\`*_\[\]<>|&~$:@]", r"\\\g<0>", " ".join(text.split()))
