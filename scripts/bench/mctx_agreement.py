"""`mcts` beside DeepMind's mctx, on random models whose best actions are known.

JAX needs an environment of its own, and the search needs no torch. From the checkout:

    python -m venv .venvs/mctx
    .venvs/mctx/bin/pip install mctx numba filelock lazy-loader tqdm typer
    PYTHONPATH=. .venvs/mctx/bin/python scripts/bench/mctx_agreement.py

Both run in float64, without noise, and otherwise with their default settings. An action's regret is
the optimal value of the root less that of the action.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import typer

import pong_mcts

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)

DISCOUNT = 0.9
# The rule, the number of actions, and the share of actions whose prior is 0.
CASES = ("gumbel", 6, 0), ("gumbel", 82, 0), ("gumbel", 82, 0.5), ("puct", 6, 0), ("puct", 82, 0)


class Model(NamedTuple):
    """A deterministic game of `S` states, with noisy estimates of its values and its policy."""

    following: Any  # [S, A]
    rewards: Any  # [S, A]
    discounts: Any  # [S], on arrival
    priors: Any  # [S, A]
    values: Any  # [S]

    def step(self, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        new = self.following[state, action]
        reward = self.rewards[state, action]
        return reward, self.discounts[new], self.priors[new], self.values[new], new


def random_model(
    rng: np.random.Generator, states: int, actions: int, masked: float
) -> tuple[Model, np.ndarray]:
    """A model in which a tenth of the moves end the episode, and each action's regret `[S, A]`."""
    shape = states, actions
    following, rewards = rng.integers(states, size=shape), rng.normal(size=shape)
    discounts, values = DISCOUNT * (rng.random(states) > 0.1), np.zeros(states)
    allowed = rng.random(shape) >= masked
    for _ in range(200):  # Value iteration.
        q = np.where(allowed, rewards + (discounts * values)[following], -np.inf)
        values = q.max(1)
    weights = np.exp(q + 2 * rng.normal(size=shape))
    priors, guesses = weights / weights.sum(1, keepdims=True), values + rng.normal(size=states)
    return Model(following, rewards, discounts, priors, guesses), values[:, None] - q


def search_with_mctx(model: Model, roots: np.ndarray, rule: str, simulations: int) -> Any:
    model = Model(*map(jnp.asarray, model))

    def recurrent_fn(_: Any, key: Any, action: Any, state: Any) -> Any:
        reward, discount, prior, value, state = model.step(state, action)
        return mctx.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=jnp.log(prior), value=value
        ), state

    priors = model.priors[roots]
    root = mctx.RootFnOutput(
        prior_logits=jnp.log(priors), value=model.values[roots], embedding=jnp.asarray(roots)
    )
    policy = {
        "gumbel": partial(mctx.gumbel_muzero_policy, gumbel_scale=0.0),
        "puct": partial(mctx.muzero_policy, dirichlet_fraction=0.0, temperature=0.0),
    }[rule]
    return policy(
        None, jax.random.key(0), root, recurrent_fn, simulations, invalid_actions=priors == 0
    )


def main(roots: int = 500, simulations: int = 50, seed: int = 0) -> None:
    print(f"mctx {mctx.__version__}, {roots} roots, {simulations} simulations")
    print("| Rule | Actions | Masked | Same visits | Same action | Our regret | mctx's regret |")
    print("| --- |" + " ---: |" * 6)
    rng, states = np.random.default_rng(seed), np.arange(roots)
    for rule, actions, masked in CASES:
        model, regrets = random_model(rng, 4 * roots, actions, masked)
        start = model.priors[states], model.values[states], states
        ours = pong_mcts.mcts(*start, model.step, simulations=simulations, rule=rule)
        theirs = search_with_mctx(model, states, rule, simulations)
        visits, chosen = map(np.asarray, (theirs.search_tree.summary().visit_counts, theirs.action))
        same = (ours.visit_counts == visits).all(1).sum(), (ours.actions == chosen).sum()
        lost = (f"{regrets[states, each].mean():.3f}" for each in (ours.actions, chosen))
        print("|", " | ".join(map(str, (f"`{rule}`", actions, f"{masked:.0%}", *same, *lost))), "|")


if __name__ == "__main__":
    typer.run(main)
