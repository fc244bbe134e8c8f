"""The bundled policies, their true values, and the scores of an estimator."""

import json
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import ROOT
from scipy.stats import spearmanr

import pong_mcts
from pong_mcts import POLICIES, PongError, load_rallies, score_estimator
from pong_mcts.ope.estimators import ESTIMATORS
from pong_mcts.ope.scores import rank_correlation, regret
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import POLICY_FILES

TEST = {name: policy.point_value for name, policy in POLICIES.items() if policy.split == "test"}


def measured(name):
    return json.loads((ROOT / f"results/ope/truth/{name}.json").read_text())


def test_the_true_values_are_those_of_the_shipped_files():
    assert list(POLICIES) == list(POLICY_FILES) and (len(POLICIES), len(TEST)) == (24, 16)
    assert sum(policy.path.stat().st_size for policy in POLICIES.values()) < 12e6
    for name, policy in POLICIES.items():
        record = measured(name)
        assert record["sha256"] == sha256_file(policy.path)
        won, lost = np.sum([(min(21, 21 + r), min(21, 21 - r)) for r in record["returns"]], axis=0)
        assert policy.mean_return == pytest.approx((won - lost) / 100)
        assert policy.point_value == pytest.approx((won - lost) / (won + lost), abs=1e-4)


def test_a_policy_plays_its_recorded_game_again():
    name = "policy-22"  # Its games are short, and it samples, so near ties hardly matter.
    played, record = pong_mcts.evaluate(name, 1, "sticky"), measured(name)
    assert (played.returns, played.lengths) == (record["returns"][:1], record["lengths"][:1])


def test_the_packages_copies_are_those_that_the_result_files_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results.ope_tables import assets

    for path, content in assets().items():
        assert json.loads(path.read_text()) == content


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-5, 5)), min_size=1, max_size=5))
def test_the_metrics_treat_ties_fairly(pairs):
    estimates, truth = np.array(pairs, float).T
    varied = np.ptp(estimates) and np.ptp(truth)
    wanted = spearmanr(estimates, truth).statistic if varied else 0
    assert rank_correlation(estimates, truth) == pytest.approx(wanted)
    orders = [sorted(order, key=lambda pair: -pair[0]) for order in permutations(pairs)]
    for k in (1, 2, 5):
        best = np.mean([max(value for _, value in order[:k]) for order in orders])
        assert regret(estimates, truth, k) == pytest.approx(truth.max() - best)


def test_a_function_gets_its_row_beside_ours_and_a_plot(tmp_path):
    def too_high(agents, task):
        assert list(agents) == list(TEST)
        return {name: POLICIES[name].point_value + 0.25 for name in agents}

    score = score_estimator(too_high, "noisy", plot=tmp_path / "plot.png")
    figures = score.rank_correlation, score.regret_at_1, score.regret_at_5, score.absolute_error
    assert figures == pytest.approx((1, 0, 0, 0.25))
    names = [line.split()[0] for line in str(score).splitlines()[1:7]]
    assert names == [*ESTIMATORS, "too_high"]
    low, high = score.baselines["fqe"].intervals["rank_correlation"][1:]
    assert -1 <= low < score.baselines["fqe"].rank_correlation < high <= 1
    assert json.loads(json.dumps(score.to_dict(), allow_nan=False))["task"] == "noisy"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(PongError, match="already exists"):
        score_estimator(lambda agents, task: 1 / 0, "noisy", plot=tmp_path / "plot.png")


def test_the_pages_estimator_gets_a_row(small_tasks, monkeypatch):
    page, names = (ROOT / "docs/training.md").read_text(), {"pong_mcts": pong_mcts}
    exec(page.rpartition("```python")[2].partition("```")[0], names)
    monkeypatch.setattr(pong_mcts, "load_rallies", partial(load_rallies, source=small_tasks))
    score = score_estimator(names["weighted_outcomes"], "replay", split="development")
    assert score.estimates.keys() == POLICIES.keys() - TEST
    assert all(-1.001 < value < 1.001 for value in score.estimates.values())


def test_a_constant_does_as_well_as_a_random_choice():
    score = score_estimator(lambda a, task: dict.fromkeys(a, 0), "expert", split="development")
    truth = np.array([POLICIES[name].point_value for name in POLICIES.keys() - TEST])
    assert (score.rank_correlation, score.baselines) == (0, {})
    assert score.regret_at_1 == pytest.approx(truth.max() - truth.mean())
    assert score.absolute_error == pytest.approx(abs(truth).mean())
