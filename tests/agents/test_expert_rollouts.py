import numpy as np
import pytest
import torch

from pong_mcts.agents.expert import CompiledRollout, Expert, ModelRollout, packed_weights
from pong_mcts.nets.world_model import FoldedModel, WorldModel, WorldModelConfig


def scrambled(**config):
    torch.manual_seed(0)
    model = WorldModel(WorldModelConfig(search="gumbel", **config))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model, torch.randint(60, 90, (5, 4, 72, 96), dtype=torch.uint8)


@pytest.mark.parametrize("sizes", [{"width": 128}, {"width": 40, "prefix_width": 5}])
@torch.no_grad()
def test_the_compiled_folded_model_imagines_what_the_plain_one_does(sizes):
    model, courts = scrambled(discount=0.9, **sizes)
    folded, rng = FoldedModel(model), np.random.default_rng(0)
    plain = ModelRollout(model, model.represent(courts), 20)
    quick = CompiledRollout(packed_weights(folded), folded.represent(courts), 20)
    for leaf in range(1, 21):  # Deep enough for the value prefix to be reset twice.
        step = rng.integers(max(0, leaf - 2), leaf, 5), rng.integers(6, size=5), leaf
        for found, wanted in zip(quick(*step), plain(*step), strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_a_searcher_works_in_inference_mode():
    model, courts = scrambled(width=32)
    with torch.inference_mode():
        inside = Expert(scrambled(width=32)[0]).think(courts * 0 + 72)
    np.testing.assert_allclose(inside.root_values, Expert(model).think(courts * 0 + 72).root_values)


def test_a_searcher_follows_changes_to_its_weights_and_fires_hooks():
    model, courts = scrambled(width=32)
    agent, calls = Expert(model), []
    before = agent.think(courts).root_values
    model.value_head.bias.data += 1
    assert (agent.think(courts).root_values > before + 0.02).all()
    model.transition_out[-1].register_forward_hook(lambda *_: calls.append(1))
    agent.think(courts)
    assert len(calls) == agent.search_settings.simulations
