"""Every migration: functions from what an earlier release stored to today's form.

Each is applied on reading, and no other module knows of an earlier format.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from pong_mcts.spec import FORMAT_VERSIONS, RUN_FILE

# Runs and scores.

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
_OUR_METHODS = *_UNRECORDED_SETTINGS, "bcq"  # Up to format 2.
_SAMPLING = {"SAMPLES": True}  # Up to format 2 the default agent sampled, whatever the class said.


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
    if record["format_version"] < 3:
        if "data" in settings and "task" not in settings:
            record["holds_out_a_game"] = True
        if settings.get("method") not in _OUR_METHODS:
            settings |= _SAMPLING
    code = None if record.get("code") is None else dict(record["code"])
    return record | {"format_version": FORMAT_VERSIONS["run"], "code": code}


def training_games(record: Mapping[str, Any], games: Any, validation: Any) -> tuple[Any, Any]:
    """A run's `Games`. Up to format 2, the last game stood in for a missing validation split."""
    if record.get("holds_out_a_game") and validation is None and len(games) > 1:
        return games.select(games.ids[:-1]), games.select(games.ids[-1:])
    return games, validation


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


def add_run_file(folder: Path, read_score: Any, write_json: Any) -> None:
    """Write `run.json` for a score of format 1 from a function or from Ray, which left none."""
    path = min(folder.glob("scores/[!.]*.json"), default=None)
    if path and not (folder / RUN_FILE).exists():
        score = read_score(path)
        settings = {"task": score.task, "task_hash": score.task_hash, "seed": score.seed}
        record = {"format_version": FORMAT_VERSIONS["run"], "settings": settings, "code": None}
        record |= {"label": score.method, "results": {"seconds": score.seconds}}
        write_json(folder / RUN_FILE, record)


def move_tuning_scores(out: Path, shares_runs: bool, read_score: Any, score_file: Any) -> None:
    """Scores of format 1 lay beside the runs of `tune`, and were named for run and temperature."""
    for path in sorted(out.glob("scores/[!.]*.json")):
        score = read_score(path)
        games = "-".join(map(str, score.trial))
        digest, seed, text = path.name.removesuffix(f"-{games}.json").split("-", 2)
        temperature = float(text) if shares_runs and text != "None" else None
        player = score.player.model_copy(update={"temperature": temperature})
        moved = score_file(out / "runs" / f"{digest}-{seed}", score.trial, player)
        score.model_copy(update={"player": player}).write(moved)
        path.unlink(missing_ok=True)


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
    if record.get("versions", {}).get("pong-mcts") in BEFORE_FAST_FILES:
        implied |= {"sparse_encoder": False, "newton_schulz_steps": 5}
        if "data" in settings:  # It is the hash of files that cannot be built again.
            settings["data"] = SLOW_FILES + settings["data"]
    else:
        steps = 3 if "task" in settings or method == "self-taught" else 5
        implied |= {"sparse_encoder": method != "expert", "newton_schulz_steps": steps}
    return implied | settings


# Model files.

# Format 1 had kinds for two methods' networks, whose configs' fields are those methods' settings.
_FORMAT_1_METHODS = {"procedure policy": "pc", "decision transformer": "dt"}


def tensor_names(state: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the prefix that `torch.compile` gives to a module's weights."""
    if header["format_version"] > 1:
        return state
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def model_header(header: dict[str, Any]) -> dict[str, Any]:
    """A model file's header in format 3. That of any other kind of file is left as it is."""
    kind, config = header.get("kind"), header.get("config", {})
    kinds = "policy", "world model", "custom policy", "method's network", *_FORMAT_1_METHODS
    if header["format_version"] >= 3 or kind not in kinds:
        return header
    if header.get("plays_sparsely"):
        config = {**config, "sparse_encoder": True}
    architecture, own, takes_network = None, header.get("own"), header.get("takes_network")
    if kind in ("policy", "world model"):
        architecture = kind
    elif kind == "custom policy":
        architecture, config = "custom", {"network": own}
    elif kind in _FORMAT_1_METHODS:
        architecture, config = _FORMAT_1_METHODS[kind], {"sparse_encoder": False, **config}
        takes_network = own is not None
    elif "method" in header and "builtin_method" in header:  # A user's subclass of `pc` or `dt`.
        architecture, config = header["builtin_method"], header["builtin_settings"]
    is_builtin = "method" not in header and "builtin_method" in header
    settings = header.get("builtin_settings" if is_builtin else "settings", {})
    if header.get("builtin_method") == "impala" and kind == "policy":  # It came from `init`.
        settings = settings | {"width": config["width"]}
    return {
        "format_version": 3,
        "kind": "model",
        "method": header.get("builtin_method" if is_builtin else "method"),
        "is_builtin": is_builtin,
        "settings": settings | _SAMPLING,
        "network": own if takes_network else None,
        "is_whole": bool(header.get("whole_network")),
        "architecture": architecture,
        "config": config,
        "temperature": header.get("temperature"),
    }


def unnamed_method(path: Path, architecture: str | None, config: dict[str, Any]) -> dict[str, Any]:
    """The header's entries for a method that the model file `path` leaves out, as format 1 did.

    They come from the run beside it, or else from its player's `architecture` and `config`.
    """
    settings = config | {"method": architecture} if architecture in ("pc", "dt") else {}
    with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
        settings = run_record(json.loads(path.with_name(RUN_FILE).read_bytes()))["settings"]
    if (name := settings.get("method")) in (None, "expert", "self-taught", "online impala"):
        return {}
    method = {"method": str(name).removeprefix("offline "), "is_builtin": name in _OUR_METHODS}
    return method | {"settings": settings | _SAMPLING}


# Training states, and the self-taught agent's replay buffer.

_RENAMED_MODULES = {
    "model.average.": "model.ema.",
    "model.motion_head.": "model.auxiliary_head.",
}
_RENAMED_ARRAYS = {"ages": "timesteps", "sights": "positions", "chances": "behaviour_probs"}
_TEACHER_ROUND = 4096  # The game steps in a round of the teacher's training.


def training_state(
    state: dict[str, Any], header: dict[str, Any], settings: Mapping[str, Any], file_name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A state and its header in format 3, in which all that play count game steps, not rounds.

    Args:
        settings: The run's, under their current names.
    """
    if header["format_version"] >= 3:
        return state, header
    method = settings.get("method")
    if method in ("self-taught", "muzero"):
        for old, new in _RENAMED_MODULES.items():
            state = {name.replace(old, new, 1): value for name, value in state.items()}
    if method == "self-taught":
        return state, header | {"step": header["step"] * settings["num_envs"] * settings["segment"]}
    if file_name.startswith("teacher-"):
        return state, header | {"step": header["step"] * _TEACHER_ROUND}
    return state, header


def segments(arrays: dict[str, Any]) -> dict[str, Any]:
    """A round of the replay buffer. Format 1 had other names for three of its arrays."""
    return {_RENAMED_ARRAYS.get(name, name): array for name, array in arrays.items()}


# Hashes of data. Up to 0.4.0 they stood for the tables that a loader read, and not for its games.

# Releases that wrote the same rows as other bytes, and what marks a hash from one of their runs.
BEFORE_FAST_FILES = "0.1.0", "0.2.0"
SLOW_FILES = "slow-files:"


def cannot_be_compared(saved: str, games: Any) -> bool:
    """Whether `saved` is of files that no later release writes, and `games` are in later ones."""
    made_by = games[0].source.manifest.get("pong_mcts") if games[0].source else None
    is_one_config = isinstance(games.config, str)
    return is_one_config and saved.startswith(SLOW_FILES) and made_by not in BEFORE_FAST_FILES


def is_earlier_hash_of(
    saved: str, games: Any, columns: set[str], tasks: Mapping[str, Any], on_disk: Callable[..., Any]
) -> bool:
    """Whether an earlier release would have saved `saved` for a loader's `Games`.

    Args:
        columns: All that the loader reads.
        tasks, on_disk: `TASKS` and `dataset.load.on_disk`, which may have to build files.
    """
    ids, task = games.ids, None if games.whole[-1].offset else games[0].task
    if saved.startswith("replayed-"):
        checksums = [(game.id, game.log.checksum) for game in games.whole if task and game.log]
        return saved == "replayed-" + _hash((_hash([list(games.columns), *checksums]), ids))
    parts = [list(same) for _, same in groupby(games.whole, attrgetter("offset", "config"))]
    chosen = ids if len(parts) == 1 and len(games) < len(games.whole) else []
    keys = [_keys_of_tables(part, games.columns, columns, chosen, on_disk) for part in parts]
    firsts = [found[0] for found in keys]
    tables = [_hash([tasks[task].hash, *firsts] if task else firsts)]
    if len(parts) == 1 and not task:  # It may have been given alone, or in a list.
        tables += keys[0]
    return saved.removeprefix(SLOW_FILES) in [_hash((key, ids)) for key in tables]


def _keys_of_tables(
    games: list[Any], usual: Sequence[str], columns: set[str], chosen: list[int], on_disk: Any
) -> list[str]:
    """What the key may have been of one config's `games`, in dataset format 1."""
    first = games[0]
    if first.config is None:  # A loaded `Dataset`.
        return [first.places[0][0].sha256(usual, _without_padding)]
    ids = [game.id - game.offset for game in games] if first.task else chosen
    hidden_states = None if first.source and not first.task else "hidden_state" in columns
    found, config = on_disk(first.source, first.config, first.split, ids, hidden_states, version=1)
    files = "".join(shard.sha256 for shard in found.shards(config, first.split))
    key = hashlib.sha256(files.encode()).hexdigest()
    lengths = {log.plan.episode_id: len(log) for log in found.logs_of(config, first.split)}
    stored = found.manifest["configs"][config]["columns"]
    if first.task:
        return [_hash([key, ids])]
    if columns - {*stored, "episode_id", "step"}:  # They came from `details`.
        return [_hash([key, held]) for held in (list(lengths), chosen)]  # The cache had either.
    return [_hash([key, lengths]) if lengths and "episode_id" not in stored else key]


def _without_padding(batch: Any) -> Any:
    """Arrow rows as format 1 had them. A slice keeps its neighbours, which were hashed too."""
    import numpy as np
    import pyarrow as pa

    index = batch.schema.get_field_index("search_path")
    if index < 0 or not pa.types.is_list((paths := batch[index]).type):
        return batch
    is_action = paths.values.to_numpy(zero_copy_only=False) >= 0
    ends = np.append(0, is_action.cumsum()).astype(np.int32)[paths.offsets.to_numpy()]
    ragged = pa.ListArray.from_arrays(ends, paths.values.filter(is_action), paths.type)
    return batch.set_column(index, batch.field(index), ragged)


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
