import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import reference_cases, reference_path

from pong_mcts import ImpalaLearner, ImpalaLearnerHyperparameters, Rollouts, Scheduler, vtrace
from pong_mcts.errors import ShapeError, UsageError
from pong_mcts.train.impala_learner import impala_terms

CAPS = st.sampled_from([None, 0.5, 1.0, 2.5])


def papers_targets(log_rhos, discounts, rewards, values, cap, trace):
    """Equation 1 of arXiv 1802.01561, term by term. `values` has the bootstrap at its end."""
    rhos, steps = np.exp(log_rhos), len(rewards)
    errors = np.minimum(rhos, cap or np.inf) * (rewards + discounts * values[1:] - values[:-1])
    carries = discounts * trace * np.minimum(rhos, 1)
    sums = [sum(carries[s:t].prod(0) * errors[t] for t in range(s, steps)) for s in range(steps)]
    return values[:-1] + sums


@given(st.integers(0, 999), st.integers(1, 9), CAPS, CAPS, st.sampled_from([0.0, 0.7, 1.0]))
def test_vtrace_is_the_papers_formula(seed, steps, cap, pg_cap, trace):
    rng = np.random.default_rng(seed)
    log_rhos, rewards = rng.normal(size=(2, steps, 3))
    values, discounts = rng.normal(size=(steps + 1, 3)), 0.9 * (rng.random((steps, 3)) > 0.2)
    inputs = map(torch.from_numpy, (log_rhos, discounts, rewards, values[:-1], values[-1]))
    vs, advantages = vtrace(*inputs, cap, pg_cap, trace=trace)

    wanted = papers_targets(log_rhos, discounts, rewards, values, cap, trace)
    returns = rewards + discounts * np.concatenate([wanted[1:], values[-1:]])
    np.testing.assert_allclose(vs, wanted, atol=1e-9)
    weights = np.minimum(np.exp(log_rhos), pg_cap or np.inf)
    np.testing.assert_allclose(advantages, weights * (returns - values[:-1]), atol=1e-9)


def test_vtrace_matches_rllib():
    for case, settings in reference_cases("vtrace"):
        inputs = (
            case[k] for k in ("log_rhos", "discounts", "rewards", "values", "bootstrap_value")
        )
        found = vtrace(*inputs, settings["clip_rho_threshold"], settings["clip_pg_rho_threshold"])
        torch.testing.assert_close(found, (case["vs"], case["pg_advantages"]), atol=1e-5, rtol=1e-5)


def test_vtrace_does_not_broadcast_a_wrong_shape():
    with pytest.raises(ShapeError, match=r"\[4, 1\]"):
        vtrace(*torch.zeros(3, 4, 2), torch.zeros(4, 1), torch.zeros(2))


def test_the_summed_loss_and_its_gradients_match_rllib():
    for case, settings in reference_cases("impala_loss"):
        steps, batch, _ = (settings.pop(name) for name in ("T", "B", "num_actions"))
        hps = ImpalaLearnerHyperparameters(**settings, sum_losses=True, grad_clip=1e9)
        logits, values = case["logits"].requires_grad_(), case["values"].requires_grad_()
        recorded = (case[k] for k in ("actions", "behaviour_logp", "rewards", "terminateds"))
        module = torch.nn.Module()
        module.outputs = torch.nn.ParameterList([logits, values])
        module.forward = lambda *_, p=module.outputs, last=case["bootstrap_value"]: (
            torch.cat([p[0], p[0][:1].detach()]),
            torch.cat([p[1], last[None]]),
        )
        rollouts = Rollouts(torch.zeros(steps + 1, batch), *recorded)
        losses = ImpalaLearner(module, hps).update(rollouts)["default_policy"]
        for name in ("total_loss", "pi_loss", "vf_loss", "entropy"):
            assert losses[name] == pytest.approx(case[name].item(), abs=1e-5, rel=1e-5)
        gradients = tuple(weight.grad for weight in module.outputs)
        wanted = case["grad_logits"], case["grad_values"]
        torch.testing.assert_close(gradients, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("ending", "target"), [("terminated", 1), ("truncated", 1 + 0.5 * 4)])
def test_truncation_bootstraps_and_termination_does_not(ending, target):
    """Both cut the trace: the next episode's reward of 100 must not reach the first step."""
    ends = {name: torch.zeros(3, 1, dtype=torch.bool) for name in ("terminated", "truncated")}
    ends[ending][0] = True
    rollouts = Rollouts(
        observations=torch.zeros(4, 1),
        actions=torch.zeros(3, 1, dtype=torch.long),
        behaviour_logprobs=torch.zeros(3, 1),
        rewards=torch.tensor([[1.0], [100.0], [100.0]]),
        **ends,
    )
    values = torch.tensor([[0.0], [4.0], [0.0], [0.0]], requires_grad=True)
    hps = ImpalaLearnerHyperparameters(discount_factor=0.5)
    loss = impala_terms(torch.zeros(4, 1, 1), values, rollouts, hps, 0)["vf_loss"].mean
    learned = {"terminated": 3, "truncated": 2}[ending]
    assert -learned * torch.autograd.grad(loss, values)[0][0] == pytest.approx(target)


def test_schedules_match_rllib():
    cases = json.loads(reference_path("schedule.json").read_text())
    for case in cases["schedules"]:
        found = [Scheduler(case["schedule"]).value(t) for t in case["timesteps"]]
        assert found == pytest.approx(case["values"], abs=1e-6)
    for case in cases["validation"]:
        if case["refused"]:
            with pytest.raises(UsageError, match="must be a number or"):
                Scheduler(case["schedule"])
        else:
            Scheduler(case["schedule"])


@given(st.dictionaries(st.integers(1, 99), st.floats(-9, 9), min_size=1), st.integers(0, 120))
def test_a_schedule_interpolates(points, timestep):
    schedule = sorted({0: 1.0, **points}.items())
    wanted = np.interp(timestep, *zip(*schedule, strict=True))
    assert Scheduler(schedule).value(timestep) == pytest.approx(wanted, abs=1e-9)


def test_numpy_arrays_give_what_tensors_give():
    parts = [*torch.rand(4, 5, 2, generator=torch.Generator().manual_seed(0)), torch.ones(2)]
    torch.testing.assert_close(vtrace(*(part.numpy() for part in parts)), vtrace(*parts))
