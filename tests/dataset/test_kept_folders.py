"""Folders as people keep them: replaced, copied, saved again."""

import json
import os
import shutil
from dataclasses import replace

import datasets
import pyarrow.parquet as pq
import pytest
from oracles import run_python

import pong_mcts
from pong_mcts.errors import DataError
from pong_mcts.game.log import read_logs, write_logs


def test_another_folder_of_the_same_name_and_age_gives_its_own_rows(tmp_path):
    for seed in (0, 1):
        shutil.rmtree(data := tmp_path / "data", ignore_errors=True)
        pong_mcts.collect(data, 1, agent="random", max_steps=20, seed=seed, workers=1)
        for path in data.rglob("*"):
            os.utime(path, (0, 0))
        stored = pq.read_table(data / "light/train-00000.parquet")["action"].to_pylist()
        assert datasets.load_dataset(str(data), "light", split="train")["action"][:] == stored
        (data / "README.md").unlink()  # `load` must not depend on what a card says.
        assert pong_mcts.load(data, "light")["action"][:] == stored


def resorted(text):
    return json.dumps(json.loads(text), sort_keys=True).encode("utf-16")


def test_saving_it_again_changes_nothing(copy_of_short_games, short_games):
    data = copy_of_short_games
    for name, change in {
        "README.md": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        "manifest.json": resorted,
    }.items():
        (data / name).write_bytes(change((data / name).read_bytes()))
    for litter in ("light/._train-00000.parquet", ".DS_Store", "light/notes.parquet"):
        (data / litter).write_bytes(b"\0\5\x16\7")
    assert pong_mcts.verify(data, workers=1).problems == []
    assert list(pong_mcts.export(data, data / "out").values())[2:] == ["default", 1300]


def test_a_card_of_other_files_and_a_second_copy_of_a_shard_are_problems(tmp_path):
    pong_mcts.collect(tmp_path, 1, agent="random", max_steps=3, workers=1)
    card = tmp_path / "README.md"
    card.write_text(card.read_text().replace("light/train-*", "default/train-*"))
    shutil.copy(tmp_path / "light/train-00000.parquet", tmp_path / "light/train-00000 (1).parquet")
    files = [problem.file for problem in pong_mcts.verify(tmp_path, workers=1).problems]
    assert files == ["light/train-00000 (1).parquet", "README.md"]


def test_a_pointer_an_outer_folder_and_two_games_of_one_id_are_named(copy_of_short_games):
    data = copy_of_short_games
    with pytest.raises(DataError, match=r"Did you mean .*copy\?"):
        pong_mcts.load(data.parent)
    (data / "light/test-00000.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="git lfs pull"):
        pong_mcts.load(data, "light", "test")
    shutil.copy(data / "default/validation-00000.parquet", data / "default/test-00000.parquet")
    with pytest.raises(DataError, match="same id, 8"):
        pong_mcts.export(data, data / "out")
    first, second, *_ = read_logs(data / "logs/games.parquet")
    write_logs(data / "logs/games.parquet", [first, replace(second, plan=first.plan)])
    assert "same id, 0" in str(pong_mcts.verify(data, workers=1).problems[-1])


@pytest.mark.slow
def test_a_script_may_end_in_the_middle_of_a_stream(short_games):
    code = """
import os, sys, pong_mcts
rows = iter(pong_mcts.load(sys.argv[1], streaming=True))
before = len(os.listdir("/proc/self/task"))
print(next(rows)["step"], len(os.listdir("/proc/self/task")) - before)
"""
    assert run_python(code, short_games).split() == ["0", "0"]  # No thread is left reading.


def test_the_files_name_no_feature_that_datasets_3_lacks(short_games):
    metadata = pq.read_schema(short_games / "light/test-00000.parquet").metadata[b"huggingface"]
    assert json.loads(metadata)["info"]["features"]["search_path"]["_type"] == "Sequence"
    features = datasets.load_dataset(str(short_games), "light", split="test").features
    assert pong_mcts.load(short_games, "light", "test").features == features
