"""Two ranks under the real `torchrun`, against one process on the joined batches."""

import json

import pytest
import ranked
import torch
from running import alive, family, started, torchrun, wait_for

from pong_mcts.runtime.ranks import ALONE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two(short_games, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    with started(*torchrun(), ranked.__file__, short_games, out, log=out / "log") as process:
        assert process.wait(400) == 0, (out / "log").read_text()[-5000:]
    return out


@pytest.fixture(scope="module")
def reports(two):
    return [json.loads((two / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_two_ranks_make_the_updates_that_one_makes_on_the_joined_batches(
    two, short_games, tmp_path
):
    alone = ranked.compared(short_games, tmp_path)
    first, second = (torch.load(two / f"{rank}.pt") for rank in (0, 1))
    for name, gradients in alone.items():
        assert len(gradients) == len(first[name]) == len(second[name]) >= 3
        for wanted, found, other in zip(gradients, first[name], second[name], strict=True):
            assert torch.equal(found, other)
            assert (found - wanted).norm() < 2e-3 * wanted.norm(), name
        curves = (folder / name / "curve.json" for folder in (tmp_path, two / "rank-0"))
        for wanted, found in zip(*(json.loads(c.read_text()) for c in curves), strict=True):
            assert found == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("sum_losses", [False, True])
def test_the_learner_weighs_ranks_by_their_real_steps(reports, sum_losses):
    wanted, gradient = ranked.learner_update(ALONE, sum_losses)
    for report in reports:
        results, found = report["learner"][sum_losses]
        assert found == pytest.approx(gradient, rel=1e-4, abs=1e-6)
        assert results["default_policy"] == pytest.approx(wanted["default_policy"], rel=1e-4)
        assert results["__all__"]["num_env_steps_trained"] == 9 + 4 + 1


def test_only_the_first_rank_needs_the_folder_even_to_resume(two, reports):
    assert not (two / "rank-1").exists()
    assert all("Training stopped" in report["stopped"] for report in reports)
    models = [
        (two / "rank-0" / run / "model.safetensors").read_bytes() for run in ("bc", "resumed")
    ]
    assert models[0] == models[1]
    assert json.loads((two / "rank-0/bc/run.json").read_text())["ranks"] == 2


def test_online_ranks_share_the_games(reports):
    # Two rounds of four updates. Both were played with the first weights.
    assert [(r["online"]["steps"], r["online"]["policy_lag"]) for r in reports] == [(128, 3.5)] * 2


def test_every_rank_hears_a_refusal(two, reports):
    assert reports[0]["refusals"] == reports[1]["refusals"]
    wanted = "not empty", "Start one of: 1, 3, 9", "one has seed=1", "without `torchrun`"
    for part, message in zip(wanted, reports[0]["refusals"], strict=True):
        assert part in message
    assert not (two / "rank-0/no").exists()


def test_the_ranks_end_when_torchrun_is_killed(short_games, tmp_path):
    command = "-m", "pong_mcts", "train", "bc", short_games, "--out", tmp_path / "run"
    with started(*torchrun(), *command, log=tmp_path / "log") as process:
        wait_for(lambda: (tmp_path / "run/tensorboard").exists())
        processes = family(process)
        process.kill()
        assert len(processes) == 3
        wait_for(lambda: not any(map(alive, processes)), 20)
