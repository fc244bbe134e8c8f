"""Train the policies of the off-policy evaluation benchmark, and write them as they are shipped.

    python scripts/results/ope_policies.py --runs runs/ope --out policies

It goes on where it was stopped. Training is repeatable only up to floating-point error, so another
machine gives similar policies, whose true values must be measured again.
"""

import argparse
import random
from pathlib import Path
from typing import Any, NamedTuple

import pong_mcts
from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.nets.checkpoint import checkpoint_of, load_model
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.spec import AGENTS, MODEL_FILE

CHECKPOINT_EVERY = 100


class Run(NamedTuple):
    method: str
    task: str
    settings: dict[str, Any]


_CQL, _IMPALA = {"alpha": 0.02, "learning_rate": 0.0025}, {"cloning": 0.3}
RUNS = {
    "cql-replay": Run("cql", "replay", {"steps": 1500, **_CQL}),
    "impala-replay": Run("impala", "replay", {"steps": 1500, **_IMPALA}),
    "filtered-bc-replay": Run("filtered-bc", "replay", {"steps": 800, "share": 0.1}),
    "impala-noisy": Run("impala", "noisy", {"steps": 3000, **_IMPALA}),
    "cql-noisy": Run("cql", "noisy", {"steps": 2000, **_CQL}),
    "bc-medium": Run("bc", "medium", {"steps": 2000}),
    "iql-medium": Run("iql", "medium", {"steps": 1000, "beta": 30, "learning_rate": 0.0025}),
    "bc-expert": Run("bc", "expert", {"steps": 3500}),
    "iql-expert": Run("iql", "expert", {"steps": 1600}),
    "bc-expert-small": Run("bc", "expert-small", {"steps": 1500}),
}


class Origin(NamedTuple):
    """A run of `RUNS` and its number of updates, or a bundled agent whose prior is taken."""

    run: str
    updates: int | None = None
    split: str = "test"


# The development third was fixed here before any policy had played a game.
ORIGINS = [
    Origin("expert"),
    Origin("self-taught", split="development"),
    Origin("medium"),
    Origin("cql-replay", 200),
    Origin("cql-replay", 1500, "development"),
    Origin("impala-replay", 100, "development"),
    Origin("impala-replay", 1500),
    Origin("filtered-bc-replay", 800),
    Origin("impala-noisy", 300),
    Origin("impala-noisy", 1500, "development"),
    Origin("impala-noisy", 3000),
    Origin("cql-noisy", 600, "development"),
    Origin("cql-noisy", 2000),
    Origin("bc-medium", 500),
    Origin("bc-medium", 2000, "development"),
    Origin("iql-medium", 1000),
    Origin("bc-expert", 100),
    Origin("bc-expert", 800),
    Origin("bc-expert", 2000),
    Origin("bc-expert", 3500, "development"),
    Origin("iql-expert", 800),
    Origin("iql-expert", 1600),
    Origin("bc-expert-small", 400),
    Origin("bc-expert-small", 1500, "development"),
]
# Shuffled, so that a name tells nothing of its policy.
_NUMBERS = random.Random(0).sample(range(1, len(ORIGINS) + 1), len(ORIGINS))
NAMED = {f"policy-{number:02}": origin for number, origin in zip(_NUMBERS, ORIGINS, strict=True)}


def prior_of(agent: str) -> Policy:
    """A searching agent's encoder, readout and policy head, which make up a `Policy`."""
    model = load_model(AGENTS[agent])
    policy = Policy(PolicyConfig(width=model.config.width))
    policy.encoder, policy.readout, policy.head = model.encoder, model.readout, model.policy_head
    return policy


def trained(origin: Origin, runs: Path) -> Policy:
    (method, task, settings), out = RUNS[origin.run], runs / origin.run
    last = origin.updates == settings["steps"]
    if not (out / "checkpoints" / str(settings["steps"])).exists():
        seed = 100 + list(RUNS).index(origin.run)
        options = {"checkpoint_every": CHECKPOINT_EVERY, "resume": out.exists(), **settings}
        pong_mcts.fit(method, task=task, out=out, seed=seed, **options)
    return load_model((out if last else out / "checkpoints" / str(origin.updates)) / MODEL_FILE)


def ship(policy: Policy, path: Path) -> None:
    """Write half-precision weights, under a header that does not name the method."""
    half = {name: value.half() for name, value in policy.state_dict().items()}
    changes = {"state": half, "temperature": float(getattr(policy, "temperature", TEMPERATURE))}
    checkpoint_of(path, policy, sparse_encoder=True).model_copy(update=changes).write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="A folder for the trainings.")
    parser.add_argument("--out", type=Path, required=True, help="A folder for the policies.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name, origin in NAMED.items():
        if not (path := args.out / f"{name}.safetensors").exists():
            ship(trained(origin, args.runs) if origin.run in RUNS else prior_of(origin.run), path)


if __name__ == "__main__":
    main()
