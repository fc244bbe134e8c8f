"""The terms on which every method is tuned. They are declared before any trial is run.

Each method learns from the action taken, sees 768,000 samples, and gets three candidates on each
task. Each trained candidate plays at both temperatures, except `muzero`'s, which play by search.
"""

from typing import Any

SAMPLES = 768_000
TEMPERATURES = 0.0, 0.25

_UPDATES = {"steps": 4_000, "batch": 192}
_CLONING = _UPDATES | {"labels": "action"}
_VALUES = _UPDATES | {"learning_rate": 0.004}
_SEARCHING = {"simulations": 16, "policy_weight": 1.0, "value_weight": 10.0}
_SEARCHING |= {"learning_rate": 0.0025, "weight_decay": 0.03}
# What all of a method's candidates share. `pc` is not in the main table: it learns from search.
FIXED: dict[str, dict[str, Any]] = {
    "bc": _CLONING,
    "filtered-bc": _CLONING,
    "impala": _UPDATES,
    "bcq": _VALUES,
    "cql": _VALUES,
    "iql": _VALUES,
    "dt": _UPDATES,
    "muzero": {"steps": 3_000, "batch": 256, "auxiliary_weight": 0.0},
    "pc": _UPDATES,
}


def _each(name: str, *values: object) -> list[dict[str, Any]]:
    return [{name: value} for value in values]


# Wherever a method has a setting that moves it towards cloning, one candidate is close to cloning.
CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "bc": _each("learning_rate", 0.002, 0.004, 0.008),
    "filtered-bc": _each("share", 0.2, 0.5, 0.9),
    "impala": _each("cloning", 0.1, 0.3, 3.0),
    "bcq": _each("threshold", 0.1, 0.3, 0.8),
    "cql": _each("alpha", 0.02, 0.15, 1.0),
    "iql": _each("beta", 1.0, 3.0, 15.0),
    "dt": _each("context", 1, 2, 4),
    "muzero": [
        {"window": 64, "cloning": 0.5, "threshold": 0.0, "correction": 1.0} | _SEARCHING,
        {"window": 16, "cloning": 0.5, "threshold": 0.1, "correction": 0.5} | _SEARCHING,
        {"window": 4, "cloning": 1.0, "threshold": 0.8, "correction": 0.5, "simulations": 8}
        | {"policy_weight": 10.0, "value_weight": 3.0, "learning_rate": 0.004, "weight_decay": 0.1},
    ],
    "pc": [
        {"latent_weight": 1.0, "pv_weight": 0.0},
        {"latent_weight": 4.0, "pv_weight": 0.0},
        {"latent_weight": 4.0, "pv_weight": 0.5},
    ],
}


def grids(method: str) -> list[dict[str, list[Any]]]:
    """`tune`'s argument `over`."""
    playing = {} if method == "muzero" else {"temperature": [*TEMPERATURES]}
    return [{k: [v] for k, v in candidate.items()} | playing for candidate in CANDIDATES[method]]
