"""Running a released version, whose source is taken from git history."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from oracles import ROOT, run_python
from safetensors.torch import load_file

import pong_mcts


def stored_by(commit, script, folder, *args):
    """`folder`, after the release at `commit` has run `script` in it."""
    command = "git", "archive", "-o", folder / "source.tar", commit, "pong_mcts", "dataset_card.md"
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"This checkout's history lacks the release, {commit}.")
    shutil.unpack_archive(folder / "source.tar", folder)
    shutil.copy(ROOT / "tests/support/own_methods.py", folder)
    code = (ROOT / "tests/compat" / script).read_text()
    run_python(code, *args, cwd=folder, PONG_MCTS_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1")
    shutil.rmtree(folder / "pong_mcts")
    return folder


def assert_same_weights(run, other, atol=0):
    found, wanted = (load_file(f"{folder}/model.safetensors") for folder in (run, other))
    torch.testing.assert_close(found, wanted, rtol=0, atol=atol)


def assert_goes_on_from_its_loader_state(**options):
    """The working folder has a loader's state on `data`, and a record of its first batch."""
    saved = json.loads(Path("loader.json").read_text())
    loader = pong_mcts.make_loader("data", **options)
    first = pong_mcts.RecordData.from_batch(next(iter(loader)))[0]
    text = Path("record.json").read_text()
    stored = pong_mcts.RecordData.from_json(text)
    # New records have their advantages on the root value's horizon. Stored ones keep their own.
    assert stored == replace(first, advantages=stored.advantages)
    assert json.loads(stored.to_json())["advantages"] == json.loads(text)["advantages"]
    loader.load_state_dict(saved["state"])
    assert [[batch.episode_ids.tolist(), batch.labels.steps] for batch in loader] == saved["rest"]
