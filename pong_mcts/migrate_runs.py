"""Migrations of `run.json`, of scores, and of the folders of `run_benchmark` and `tune`."""

from typing import Any

from pong_mcts.spec import FORMAT_VERSIONS

_RENAMED_SETTINGS = {
    "conservatism": "alpha",
    "sharpness": "beta",
    "line_weight": "pv_weight",
    "trace": "vtrace_lambda",
    "tables": "num_envs",
}
_OFFLINE = {"games": None, "spread": False, "temperature": None}
_MUZERO_WEIGHTS = {"policy_weight": 1.0, "value_weight": 10.0, "prefix_weight": 2.0}
_MUZERO_WEIGHTS |= {"consistency_weight": 2.0, "auxiliary_weight": 3.0, "ema_rate": 0.03}
# By method, the values that runs of format 1 used before they became settings.
_UNRECORDED_SETTINGS: dict[str, dict[str, Any]] = {
    "bc": _OFFLINE,
    "filtered-bc": {},
    "pc": _OFFLINE | {"core": "none", "width": 192},
    "offline impala": _OFFLINE,
    "cql": {"critic_weight": 10.0},
    "iql": {"critic_weight": 10.0, "shared_trunk": False},
    "dt": {"width": 128, "layers": 2},
    "muzero": _MUZERO_WEIGHTS | {"threshold": 0.0, "window": 64},
    "online impala": {"late_discount": None},
    "self-taught": _MUZERO_WEIGHTS,
    "expert": {"batch": 256, "learning_rate": 0.003, "weight_decay": 0.03},
}


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """The contents of `run.json` in the current format. Formats 1 and 2 have no hash of code."""
    record = record | {"settings": dict(record["settings"])}
    if record["format_version"] == 1:
        record["settings"] = _settings_of_format_1(record)
        if record["settings"].get("method") in _UNRECORDED_SETTINGS and "label" in record:
            for old, new in _RENAMED_SETTINGS.items():
                record["label"] = record["label"].replace(f" {old}=", f" {new}=")
    settings = record["settings"]
    is_impala = settings.get("method") in ("offline impala", "online impala")
    if is_impala and settings.get("init") and settings.get("core") is None:
        settings.pop("core", None)  # Formats 1 and 2 left it to the weights in `init`.
    code = None if record.get("code") is None else dict(record["code"])
    return record | {"format_version": FORMAT_VERSIONS["run"], "code": code}


def score_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A score in the current format. Format 1 knew only the weights of its player."""
    if fields.get("record"):
        fields = fields | {"record": run_record(fields["record"])}
    if fields["format_version"] > 1:
        return fields
    player = {"weights": fields.get("weights")}
    if fields.get("record") and str(fields.get("method")).endswith("-prior"):
        player["simulations"] = 0
    return fields | {"player": player}


def record_of_score(score: dict[str, Any]) -> dict[str, Any]:
    """The `run.json` for a score of format 1 from a function or from Ray, which left none."""
    return {
        "format_version": FORMAT_VERSIONS["run"],
        "settings": {name: score[name] for name in ("task", "task_hash", "seed")},
        "code": None,
        "label": score["method"],
        "results": {"seconds": score["seconds"]},
    }


def tuning_score(file_name: str, trial: tuple[Any, ...]) -> tuple[str, float | None]:
    """The run and the temperature of a score that `tune` kept beside its runs, in `scores/`."""
    games = "-".join(map(str, trial))
    digest, seed, temperature = file_name.removesuffix(f"-{games}.json").split("-", 2)
    return f"{digest}-{seed}", None if temperature == "None" else float(temperature)


def _settings_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    settings = dict(record["settings"])
    method = settings.get("method")
    for old, new in _RENAMED_SETTINGS.items():
        if old in settings:
            settings.setdefault(new, settings[old])
            if method in _UNRECORDED_SETTINGS:  # In a user's method, the name may be its own.
                del settings[old]
    implied: dict[str, Any] = {"max_grad_norm": 2.0, **_UNRECORDED_SETTINGS.get(str(method), {})}
    if "rollouts" in settings and "rollout" in settings:
        implied["batch"] = settings["rollouts"] * settings["rollout"]
    if record.get("versions", {}).get("pong-mcts") in ("0.1.0", "0.2.0"):
        implied |= {"sparse_encoder": False, "newton_schulz_steps": 5}
        if "data" in settings:  # It is the hash of files that cannot be built again.
            settings["data"] = f"slow-files:{settings['data']}"
    else:
        steps = 3 if "task" in settings or method == "self-taught" else 5
        implied |= {"sparse_encoder": method != "expert", "newton_schulz_steps": steps}
    return implied | settings
