import math

import pytest
import torch

from pong_mcts import ImpalaLearner, Rollouts, reduce_impala_results
from pong_mcts import ImpalaLearnerHyperparameters as Hyperparameters
from pong_mcts.errors import ShapeError, TrainingError, UsageError

FALLING = [[0, 0.1], [100, 0.0]]


class Bandit(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.outputs = torch.nn.Parameter(torch.zeros(3))  # Two logits and a value.

    def forward(self, observations, state, resets):
        outputs = self.outputs.expand(*observations.shape, 3)
        return outputs[..., :2], outputs[..., 2]


def pulls(reward=1.0):
    """The behaviour pulls the arm that pays one time in four."""
    actions = torch.tensor([[0, 0, 0, 1]])
    chances = torch.tensor([[0.75, 0.75, 0.75, 0.25]])
    return Rollouts(torch.zeros(2, 4), actions, chances.log(), reward * actions, actions >= 0)


def test_the_learner_prefers_the_arm_that_pays_to_the_one_that_was_pulled():
    learner = ImpalaLearner(bandit := Bandit(), Hyperparameters(learning_rate=0.1)).build()
    for _ in range(100):
        results = learner.update(pulls())
    assert bandit.outputs[:2].softmax(0)[1] > 0.95
    assert results["__all__"] == {"num_agent_steps_trained": 4, "num_env_steps_trained": 4}


def test_the_cloning_term_weighs_each_action_by_its_behaviour_probability():
    learner = ImpalaLearner(bandit := Bandit(), Hyperparameters(cloning_coeff=2, entropy_coeff=0))
    bandit.outputs.data[:2] = torch.tensor([0.9, 0.1]).log()
    wanted = -(3 * 0.75 * math.log(0.9) + 0.25 * math.log(0.1)) / (3 * 0.75 + 0.25)
    assert learner.update(pulls(0.0))["default_policy"]["total_loss"] == pytest.approx(2 * wanted)


def test_each_module_follows_its_own_schedule_and_keeps_the_shared_fields():
    overrides = {"b": {"entropy_coeff": [[0, 1.0], [50, 0.0]]}}
    hps = Hyperparameters(
        entropy_coeff_schedule=FALLING, discount_factor=0.5, per_module_overrides=overrides
    )
    assert hps.get_hps_for_module("b").discount_factor == 0.5
    learner = ImpalaLearner({"a": Bandit(), "b": Bandit()}, hps)
    for name, weight in ("a", 0.075), ("b", 0.5):
        report = learner.additional_update_for_module(module_id=name, hps=hps, timestep=25)
        assert report["curr_entropy_coeff"] == pytest.approx(weight)
        loss = learner.update({name: pulls(0.0)})[name]["total_loss"]
        assert loss == pytest.approx(-weight * math.log(2))


def test_a_module_can_be_removed_before_its_first_update():
    learner = ImpalaLearner()
    learner.add_module(module_id="a", module=Bandit())
    with pytest.raises(UsageError, match="taken"):
        learner.add_module(module_id="a", module=Bandit())
    learner.remove_module("a")
    assert learner.module == {}
    with pytest.raises(UsageError, match="'a'"):
        learner.update({"a": pulls()})


def test_a_restored_learner_goes_on_as_the_original_does():
    hps = Hyperparameters(entropy_coeff=FALLING, learning_rate=FALLING)
    original, restored = ImpalaLearner(Bandit(), hps), ImpalaLearner(Bandit(), hps)
    original.update(pulls())
    original.additional_update_for_module(module_id="default_policy", timestep=60)
    restored.set_state(original.get_state())
    for _ in range(2):
        assert restored.update(pulls()) == original.update(pulls())


def test_a_loss_that_is_not_finite_leaves_the_weights():
    learner = ImpalaLearner(bandit := Bandit())
    with pytest.raises(TrainingError, match="nan"):
        learner.update(pulls(math.nan))
    assert bandit.outputs.tolist() == [0, 0, 0]


def test_results_are_averaged_and_step_counts_summed():
    def result(loss, steps):
        counts = {"num_agent_steps_trained": steps, "num_env_steps_trained": steps}
        return {"a": {"loss": loss}, "__all__": {**counts, "loss": loss}}

    assert reduce_impala_results([result(1.0, 10), result(4.0, 30)]) == result(2.5, 40)
    with pytest.raises(UsageError, match="differ in their keys"):
        reduce_impala_results([result(1.0, 10), {"a": {"loss": 1.0}}])
    with pytest.raises(UsageError, match="no results"):
        reduce_impala_results([])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"discount_factor": 1.5}, "discount_factor"),
        ({"entropy_coeff_schedule": [[5, 0.1], [9, 0.0]]}, "start at timestep 0"),
        ({"learning_rate": None}, "learning_rate"),
        ({"grad_clip": math.nan}, "grad_clip"),
        ({"per_module_overrides": {"a": {"gamma": 1}}}, "gamma"),
    ],
)
def test_bad_hyperparameters_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        Hyperparameters(**settings)


def test_rollouts_need_an_observation_to_bootstrap_from():
    with pytest.raises(ShapeError, match=r"observations must have the shape \[2, 4\]"):
        Rollouts(**vars(pulls()) | {"observations": torch.zeros(1, 4)})


def test_an_action_ruled_out_by_minus_infinity_is_one_with_a_very_low_logit():
    class Masked(torch.nn.Linear):
        def forward(self, observations, state, resets):
            outputs = super().forward(observations)
            return outputs[..., :3].masked_fill(torch.arange(3) == 2, self.fill), outputs[..., 3]

    def updated(fill):
        torch.manual_seed(0)
        module, zeros = Masked(2, 4), torch.zeros(3, 2)
        module.fill, actions = fill, torch.tensor([[0, 1], [2, 0], [1, 1]])
        rollouts = Rollouts(torch.randn(4, 2, 2), actions, zeros - 1, zeros + 1, zeros.bool())
        losses = ImpalaLearner(module).update(rollouts)["default_policy"]
        return [losses[name] for name in ("total_loss", "entropy")], module.weight

    torch.testing.assert_close(updated(-math.inf), updated(-1e4))


def test_numpy_rollouts_and_groups_of_parameters_are_honoured():
    def two_groups(module):
        return torch.optim.SGD([{"params": module.parameters()}, {"params": [], "lr": 0.1}], lr=1)

    given = pulls()
    arrays = Rollouts(*(value.numpy() for value in vars(given).values() if value is not None))
    learner = ImpalaLearner(Bandit(), optimiser=two_groups)
    assert learner.update(arrays) == ImpalaLearner(Bandit()).update(given)
    rates = [group["lr"] for group in learner.get_optimizer().param_groups]
    assert rates == pytest.approx([5e-4, 5e-5])


def test_a_first_group_with_a_rate_of_zero_stays_frozen():
    def frozen_first(module):
        return torch.optim.SGD([{"params": module.parameters(), "lr": 0}, {"params": []}], lr=1)

    learner = ImpalaLearner(bandit := Bandit(), optimiser=frozen_first)
    learner.update(pulls())
    assert [group["lr"] for group in learner.get_optimizer().param_groups] == [0, 5e-4]
    assert bandit.outputs.tolist() == [0, 0, 0]


def test_settings_that_cannot_be_honoured_are_not_passed_over():
    steps = len(pulls().actions)
    ImpalaLearner(Bandit(), Hyperparameters(recurrent_seq_len=steps)).update(pulls())
    with pytest.raises(ShapeError, match="recurrent_seq_len"):
        ImpalaLearner(Bandit(), Hyperparameters(recurrent_seq_len=steps + 1)).update(pulls())
    with pytest.raises(UsageError, match="`hps` has other schedules"):
        ImpalaLearner(Bandit()).additional_update_for_module(
            module_id="default_policy", hps=Hyperparameters(entropy_coeff=1), timestep=0
        )
