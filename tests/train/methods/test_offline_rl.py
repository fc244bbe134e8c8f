import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pong_mcts
from pong_mcts.agents.expert import Expert, Planner
from pong_mcts.errors import UsageError
from pong_mcts.game.objects import object_positions
from pong_mcts.nets.frames import court
from pong_mcts.run.run import Run
from pong_mcts.search.mcts import GumbelSettings
from pong_mcts.train.methods import find_method
from pong_mcts.train.methods.muzero import (
    PRIOR_EXPONENT,
    improved_policy,
    make_unstacked_loader,
    sample_steps,
    segments_of,
)
from pong_mcts.train.value_method import ADVANTAGE_SCALE


def prepared(name, data, **settings):
    """A method, its network with every weight scrambled, and a batch with a point in it."""
    torch.manual_seed(0)
    method = find_method(name)(**settings)
    method = method.with_defaults(method.EXPLORING_DEFAULTS)
    network = method.network(None)
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    loader = method.loader()(data, config="replay", frame_stack=4)
    return method, network, next(batch for batch in loader if batch.rewards.any())


def means(terms):
    return {name: term.mean.item() for name, term in terms.items()}


def test_cql_is_double_q_learning_and_the_conservative_term(all_players):
    method, network, batch = prepared("cql", all_players, batch=12)
    errors, excesses = [], []
    for b in range(12):
        now, then = batch.observations[b : b + 1], batch.next_observations[b : b + 1]
        q, best = network.online(now)[0].tolist(), int(network.online(then).argmax())
        target = batch.rewards[b] + batch.discounts[b] * network.target(then)[0, best]
        errors.append((q[batch.actions[b]] - target.item()) ** 2)
        excesses.append(
            math.log(sum(math.exp(v / ADVANTAGE_SCALE) for v in q))
            - q[batch.actions[b]] / ADVANTAGE_SCALE
        )
    wanted = {"value": np.mean(errors), "conservative": np.mean(excesses)}
    assert means(method.losses(network, batch, 0)) == pytest.approx(wanted, rel=1e-3)
    played, _ = method.player(network)(batch.observations[:, None])
    assert torch.equal(played[:, 0].argmax(1), network.online(batch.observations).argmax(1))
    gap = network.online.value_head.bias - network.target.value_head.bias
    method.after_update(network)
    torch.testing.assert_close(
        network.online.value_head.bias - network.target.value_head.bias, 0.97 * gap
    )


@pytest.mark.parametrize("shared", [False, True])
def test_iql_is_the_papers_three_losses(all_players, shared):
    options = {"expectile": 0.8, "beta": 3, "shared_trunk": shared}
    method, network, batch = prepared("iql", all_players, batch=12, **options)
    found = []
    for b in range(12):
        now, action = batch.observations[b : b + 1], batch.actions[b]
        (q,), (v,) = network.online(now)
        following = network.online(batch.next_observations[b : b + 1])[1].item()
        u = (network.target(now)[0][0, action] - v).item()
        logprob = network.policy(now[None])[0][0, 0].log_softmax(0)[action].item()
        error = (batch.rewards[b] + batch.discounts[b] * following - q[action]).item()
        found.append([error**2, abs(0.8 - (u < 0)) * u**2, -min(math.exp(3 * u), 100) * logprob])
    terms = method.losses(network, batch, 0)
    assert list(means(terms).values()) == pytest.approx(np.mean(found, axis=0), rel=1e-3)
    terms["q"].mean.backward()
    assert network.online.value_head.bias.grad is None
    assert (network.policy.encoder.last.weight.grad is not None) == shared


def test_the_transformer_predicts_each_action_from_what_came_before_it(all_players):
    method, network, batch = prepared("dt", all_players, batch=24)
    nlls = []
    for b, length in enumerate(batch.lengths.tolist()):
        for t in range(length):
            past = slice(b, b + 1), slice(t + 1)
            actions = batch.actions[past].clone()
            actions[0, t] = 5 - actions[0, t]  # It must not see this.
            seen = network.see(batch.observations[past])
            logits = network(seen, batch.returns_to_go[past], actions, batch.timesteps[past])
            nlls.append(-logits[0, t].log_softmax(0)[batch.actions[b, t]].item())
    assert means(method.losses(network, batch, 0))["loss"] == pytest.approx(np.mean(nlls), rel=1e-4)


@pytest.mark.parametrize("steps", [1, 4])
def test_the_transformer_gives_what_torchs_layers_give_on_all_tokens(all_players, steps):
    _, network, _ = prepared("dt", all_players, batch=24)
    seen, returns = torch.randn(3, steps, 128), torch.randn(3, steps)
    actions, timesteps = torch.randint(6, (3, steps)), torch.randint(2000, (3, steps))
    first = network.return_embedding(returns[..., None] / 10).tanh()
    tokens = torch.stack([first, seen, network.action_embedding(actions)], dim=2)
    tokens = (tokens + network.era_embedding(timesteps // 256)[:, :, None]).flatten(1, 2)
    tokens = tokens + network.places.view(-1, 128)[: 3 * steps]
    mask = torch.nn.Transformer.generate_square_subsequent_mask(3 * steps)
    for block in network.blocks:
        tokens = torch.nn.TransformerEncoderLayer.forward(block, tokens, mask)
    found = network(seen, returns, actions, timesteps)
    torch.testing.assert_close(found, network.head(tokens[:, 1::3]), atol=1e-4, rtol=0)


def test_the_transformer_plays_as_it_was_trained(all_players, tmp_path):
    method, _ = find_method("dt")().for_games({0: -3.0, 1: 7.0})
    network = method.network(None)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    agent = pong_mcts.load_agent(network, temperature=1)
    pong_mcts.collect(tmp_path, 1, agent=agent, epsilon=0, max_steps=110, workers=1)
    loader = pong_mcts.make_loader(
        tmp_path, batch_size=110, window=4, stride=1, frame_stack=4, shuffle=False
    )
    batch = next(iter(loader))
    total = batch.returns_to_go[0, 0].item()
    assert total != 0
    batch.returns_to_go += 7 - total
    whole = batch.mask.all(1)
    logprobs = method.logits(network, batch).log_softmax(2).gather(2, batch.actions[..., None])
    torch.testing.assert_close(
        logprobs[whole, 3, 0], batch.labels.per_token_logprobs[whole, 3], atol=1e-4, rtol=0
    )


def test_the_transformer_loads_after_training_on_returns_above_21(short_games, tmp_path):
    rows = pong_mcts.load(short_games, "light").take(260)
    shaped = rows.map(lambda reward: {"reward": reward + 1}, input_columns="reward")
    pong_mcts.fit("dt", shaped, out=tmp_path, steps=1, batch=8)
    best = np.reshape(shaped["reward"][:], (2, 130)).sum(1).max()
    assert pong_mcts.load_agent(tmp_path).policy.config.target_return == best > 21


def stacked(method, data):
    """The windows of `prepared`, from the plain loader: with stacks, and without burn-in."""
    options = method.loader().keywords | {"config": "replay", "frame_stack": 4}
    batches = pong_mcts.make_loader(data, **options)
    return next(each for each in batches if each.rewards.any())


def test_muzeros_segments_from_single_frames_give_the_loaders_stacks(all_players):
    options = {"config": "replay", "batch_size": 10, "window": 64, "stride": 16, "frame_stack": 4}
    single, batch = (
        next(iter(make(all_players, shuffle=False, **options)))
        for make in (make_unstacked_loader, pong_mcts.make_loader)
    )
    assert batch.timesteps[0, 0] == 0 and not batch.mask.all()
    segments, real = segments_of(single)
    assert (real == batch.mask.numpy()).all() and (segments.actions == batch.actions.numpy()).all()
    assert torch.equal(segments.stacks(*real.nonzero()), court(batch.observations[batch.mask]))
    positions = object_positions(batch.observations[:, :, -1][batch.mask].numpy())
    np.testing.assert_equal(segments.positions[:, 1:-1][real], positions)


def test_muzeros_policy_learns_what_a_fresh_search_finds(all_players):
    method, network, batch = prepared("muzero", all_players, batch=16, simulations=7)
    planner, search, model = (
        Planner(network.ema),
        GumbelSettings(7, min_value_range=0.2),
        network.model,
    )
    nlls, reanalysed = [], method.prepare(network, batch)
    batch = stacked(method, all_players)
    rng = np.random.default_rng([0, 3])
    rows, steps = sample_steps(reanalysed.targets, 16, rng, reanalysed.real)
    assert (steps < batch.lengths.numpy()[rows]).all()
    for b, length in enumerate(batch.lengths.tolist()):
        courts = court(batch.observations[b, :length])
        with torch.no_grad():
            tree, _ = planner.grow(planner.model.represent(courts), search)
        weights = tree.priors[:, 0] ** PRIOR_EXPONENT * np.exp(search.completed(tree)[1])
        policies = torch.tensor(weights / weights.sum(axis=1, keepdims=True)).float()
        policies = (policies + torch.eye(6)[batch.actions[b, :length]]) / 2
        for first in steps[rows == b]:
            latent = model.represent(courts[first : first + 1])
            for t in range(first, min(first + 6, length)):
                nll = -model.predict(latent)[0][0].log_softmax(0) @ policies[t]
                nlls += [nll.item()] * (2 if t == first else 1)
                if batch.rewards[b, t]:
                    break
                latent = model.dynamics(latent, batch.actions[b, t : t + 1])
    assert means(method.losses(network, reanalysed, 3))["policy"] == pytest.approx(
        np.mean(nlls), rel=2e-3
    )


@pytest.mark.parametrize("window", [4, 8, 64])
def test_muzeros_round_has_as_many_steps_whatever_the_window(all_players, window):
    options = {"batch": 16, "simulations": 2, "window": window, "auxiliary_weight": 0}
    method, network, batch = prepared("muzero", all_players, **options)
    reanalysed = method.prepare(network, batch)
    assert reanalysed.segments.actions.shape == (256 // window, window)
    assert reanalysed.targets.auxiliary.isnan().all()  # The ball and paddles were not looked for.
    assert all(term.mean.isfinite() for term in method.losses(network, reanalysed, 0).values())


@pytest.mark.parametrize(("config", "window"), [("replay", 64), ("medium", 16)])
def test_muzeros_defaults_follow_whether_the_data_explores(all_players, tmp_path, config, window):
    given = {"steps": 1, "batch": 4, "simulations": 2, "threshold": 0.8}
    pong_mcts.fit("muzero", all_players, config=config, out=tmp_path, **given)
    stored = Run.open(tmp_path).identity.settings
    assert stored.items() >= (given | {"window": window}).items()


def test_muzeros_threshold_keeps_search_to_likely_actions_after_loading(all_players, tmp_path):
    options = {"config": "replay", "steps": 1, "batch": 4, "simulations": 2}
    pong_mcts.fit("muzero", all_players, out=tmp_path, threshold=0.3, **options)
    agent = pong_mcts.load_agent(tmp_path)
    prior = torch.tensor([0.05, 0.1, 0.4, 0.3, 0.11, 0.04])
    with torch.no_grad():
        agent.model.policy_head.weight.zero_()
        agent.model.policy_head.bias.copy_(prior.log())
        agent.model.value_head.weight.normal_(generator=torch.Generator().manual_seed(0))
    batch = next(iter(pong_mcts.make_loader(all_players, batch_size=64, window=1, frame_stack=4)))
    courts = court(batch.observations[:, 0])
    tree, actions = agent.grow(courts)
    np.testing.assert_allclose(tree.priors - [0, 0, 4 / 7, 3 / 7, 0, 0], 0, atol=1e-5)
    assert {*actions} <= {2, 3} and (tree.children[:, 1:, [0, 1, 4, 5]] < 0).all()
    agent.model.config = replace(agent.model.config, threshold=0)
    assert {*agent.grow(courts)[1]} - {2, 3}


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_muzeros_values_lie_between_retraces_and_those_of_the_played_actions(all_players, share):
    options = {"batch": 16, "simulations": 7, "correction": share}
    method, network, batch = prepared("muzero", all_players, **options)
    planner, search = Planner(network.ema), GumbelSettings(7, min_value_range=0.2)
    found, batch = method.prepare(network, batch).targets.values, stacked(method, all_players)
    for b, length in enumerate(batch.lengths.tolist()):
        with torch.no_grad():
            root = planner.model.represent(court(batch.observations[b, :length]))
        policies, action_values = improved_policy(planner.grow(root, search)[0], search)
        following = 0.0
        for t, value in reversed([*enumerate((policies * action_values).sum(1))]):
            reward = batch.rewards[b, t].item()
            played, action = reward or 0.98 * following, batch.actions[b, t]
            ratio = min(1, policies[t, action] / batch.labels.per_token_logprobs[b, t].exp().item())
            by_retrace = value + 0.9 * ratio * (played - action_values[t, action])
            mixed = share * by_retrace + (1 - share) * (0.1 * value + 0.9 * played)
            following = mixed if reward or t < length - 1 else value
            assert found[b, t] == pytest.approx(np.clip(following, -1, 1), abs=2e-3)


def test_cloning_gumbel_search_learns_its_choice_and_not_its_visits(all_players, tmp_path):
    pong_mcts.fit("bc", all_players, config="medium", out=tmp_path, steps=1, batch=4)
    assert Run.open(tmp_path).identity.settings["labels"] == "choice"
    batch = next(iter(pong_mcts.make_loader(all_players, config="medium", batch_size=9, window=1)))
    targets = find_method("bc")(labels="choice").targets(batch)
    assert (targets.gather(2, batch.search_paths[..., :1].long()) == 1).all()


def test_filtered_cloning_keeps_the_best_share():
    returns = dict(enumerate([3, -5, 9, 9, 9, *[0] * 15]))
    assert find_method("filtered-bc")(share=0.1).for_games(returns)[1] == [2, 3]
    assert find_method("filtered-bc")(share=0.1).for_games({7: -20.0})[1] == [7]


@pytest.mark.parametrize("name", ["filtered-bc", "bcq", "cql", "iql", "dt", "muzero"])
def test_a_method_trains_resumes_and_plays(name, short_games, tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 2)
    monkeypatch.setattr(find_method(name), "ROUND", min(find_method(name).ROUND, 3))
    options = {"config": "light", "steps": 4, "batch": 16, "games": 2}
    options |= {"share": 0.5} if name == "filtered-bc" else {}
    whole = pong_mcts.fit(name, short_games, out=tmp_path / "whole", **options)
    assert 0 <= whole["accuracy"] <= 1 and len(whole["train_games"]) == 2 - (name == "filtered-bc")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        rate = find_method(name).rate
        patch.setattr(find_method(name), "rate", lambda self, step: rate(self, step) / (step != 3))
        pong_mcts.fit(name, short_games, out=tmp_path / "broken", **options)
    pong_mcts.fit(name, short_games, out=tmp_path / "broken", resume=True, **options)
    one, other = (
        (tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "broken")
    )
    assert one == other
    agent = pong_mcts.load_agent(tmp_path / "whole")
    assert (
        isinstance(agent, Expert)
        if name == "muzero"
        else agent.temperature == 0.25 * (name not in ("bcq", "cql"))
    )
    assert pong_mcts.evaluate(agent, 1, max_steps=6).lengths == [6]


def test_a_method_with_its_own_kind_of_network_refuses_another(short_games, tmp_path):
    with pytest.raises(UsageError, match="Leave out `network`"):
        pong_mcts.fit("dt", short_games, out=tmp_path, network=torch.nn.Linear(1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bc", "pc", "impala", "bcq", "cql", "iql", "muzero"])
def test_a_feed_forward_run_is_a_plain_module_that_exports_to_onnx(name, short_games, tmp_path):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    reach = {"n_step": 100} if name in ("bcq", "cql") else {}  # Q stays 0 until it meets a point.
    pong_mcts.fit(name, short_games, out=tmp_path, config="default", steps=2, batch=16, **reach)
    loader = pong_mcts.make_transitions(short_games, batch_size=5)
    stacks, network = next(iter(loader)).observations, pong_mcts.load_network(tmp_path)
    scores = network(stacks).detach()
    assert scores.shape == (5, 6) and scores.std(0).max() > 0

    agent = pong_mcts.load_agent(tmp_path, simulations=0)
    played = agent.act(stacks.numpy(), [None] * 5).probabilities
    assert played.argmax(1).tolist() == scores.argmax(1).tolist()

    blank, any_batch = torch.zeros_like(stacks[:2]), ({0: "batch"},)
    model = torch.onnx.export(network, (blank,), dynamic_shapes=any_batch, verbose=False)
    inputs = {model.model_proto.graph.input[0].name: stacks.numpy()}
    (exported,) = evaluator(model.model_proto).run(None, inputs)
    np.testing.assert_allclose(exported, scores, atol=1e-4)
