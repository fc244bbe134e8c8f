from itertools import islice

import numpy as np
import pytest
import torch

from pong_mcts import load_agent
from pong_mcts.agents.expert import CompiledRollout, Expert, ModelRollout, packed_weights
from pong_mcts.game.agent import RecordedFrames, follow
from pong_mcts.game.log import read_logs
from pong_mcts.game.replay import replay
from pong_mcts.nets.world_model import FoldedModel, WorldModel, WorldModelConfig, to_hidden_states
from pong_mcts.search.mcts import edges
from pong_mcts.spec import RELEASE_LOGS


def scrambled(**config):
    torch.manual_seed(0)
    model = WorldModel(WorldModelConfig(**{"search": "gumbel"} | config))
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


@pytest.mark.parametrize("plain", [False, True])
@torch.no_grad()
def test_each_nodes_hidden_state_is_the_dynamics_along_its_path(plain):
    model, courts = scrambled(width=40, search="puct")
    decision = Expert(model, plain_puct=plain).with_simulations(9).act(courts.numpy(), [None] * 5)
    states = decision.hidden_states()
    for row, (parents, actions) in enumerate(zip(*edges(decision.tree), strict=True)):
        latents = [model.represent(courts[row, None])]
        for parent, action in zip(parents[1:], actions[1:], strict=True):
            latents.append(model.dynamics(latents[parent], torch.tensor([action])))
        wanted = to_hidden_states(torch.cat([latent.cells for latent in latents]))
        np.testing.assert_allclose(states[row], wanted, atol=2e-4, rtol=1e-4)


def test_the_compiled_expert_finds_the_searches_of_the_release():
    log = read_logs(RELEASE_LOGS)[0]
    frames = np.stack([frame for frame, _ in islice(replay(log), 120)])
    found = [part.decision.search for part in follow(load_agent("expert"), RecordedFrames(frames))]
    visits = np.concatenate([search.visit_counts for search in found])
    # Floating-point error may turn a near tie.
    assert (visits == log.search.visit_counts[:120]).all(1).sum() >= 118


def test_no_simulation_goes_to_an_action_below_the_threshold():
    model, courts = scrambled(width=32, threshold=0.8)
    found = Expert(model).think(courts)
    assert (found.prior == 0).any() and not found.visit_counts[found.prior == 0].any()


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
