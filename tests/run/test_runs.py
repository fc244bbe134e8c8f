"""What every offline baseline promises about its run."""

import json
import math
from functools import partial

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pong_mcts
from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.nets import optimiser
from pong_mcts.train.methods import METHODS, find_method


@pytest.mark.parametrize("method", METHODS)
def test_a_run_stopped_by_a_bad_loss_resumes_to_the_same_weights(
    short_games, tmp_path, monkeypatch, method
):
    def train(out, steps=8, **options):  # It takes several passes.
        pong_mcts.fit(method, short_games, out=tmp_path / out, steps=steps, games=4, **options)

    if method in ("muzero", "dyna"):  # Their usual batches and rounds are too large for this.
        train = partial(train, batch=16)
        monkeypatch.setattr(find_method(method), "ROUND", 3)
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 3)
    train("unbroken")

    scales = iter([1, 1, 1, 1, math.nan])
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="nan"):
        patch.setattr(
            "pong_mcts.train.method.descend",
            lambda o, loss, *a: optimiser.descend(o, loss * next(scales), *a),
        )
        train("broken")
    halfway = pong_mcts.load_agent(tmp_path / "broken").sha256

    with pytest.raises(UsageError, match="--resume"):
        train("broken")
    with pytest.raises(UsageError, match="started with steps=8"):
        train("broken", steps=9, resume=True)
    train("broken", resume=True)
    hashes = [pong_mcts.load_agent(tmp_path / run).sha256 for run in ("unbroken", "broken")]
    assert hashes[0] == hashes[1] != halfway
    curves = [(tmp_path / run / "curve.json").read_text() for run in ("unbroken", "broken")]
    assert curves[0] == curves[1]


@pytest.mark.parametrize(("method", "loss"), [("bc", "loss"), ("pc", "pv"), ("impala", "vf_loss")])
@pytest.mark.draws_curve
def test_a_run_records_what_it_did(cli, short_games, tmp_path, method, loss):
    options = "--out", tmp_path, "--steps", 3, "--games", 2, "--no-spread", "--seed", 7
    assert cli("train", method, short_games, *options)[0] == 0
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["settings"]["seed"], record["device"]) == (7, "cpu")
    assert record["settings"]["data"] and record["versions"]["pong-mcts"] == pong_mcts.__version__
    assert record["results"]["train_games"] == [0, 1]

    events = EventAccumulator(str(tmp_path / "tensorboard" / "curve")).Reload().Scalars(loss)
    curve = json.loads((tmp_path / "curve.json").read_text())
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx([point[loss] for point in curve])
    assert Image.open(tmp_path / "curve.png").format == "PNG"


def test_more_games_than_the_data_has_are_refused(cli, short_games, tmp_path):
    code, _, error = cli("train", "bc", short_games, "--out", tmp_path / "run", "--games", 9)
    assert code == 1 and "games" in error and "8" in error
