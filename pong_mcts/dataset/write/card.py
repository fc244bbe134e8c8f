"""A dataset's `README.md`: `dataset_card.md` with generated YAML and statistics."""

import hashlib
import json
from pathlib import Path
from typing import Any

from datasets.info import DatasetInfo, DatasetInfosDict
from huggingface_hub import DatasetCardData

from pong_mcts.dataset import schema
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import Manifest, is_imported
from pong_mcts.dataset.write.picture import RETURNS_FILE
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, ASSETS, EXPERT_WEIGHTS

CARD_FILE = "README.md"

_SIZE_CATEGORIES = "n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M"


def project_file(name: str) -> Path:
    """A file from the project's top level. A wheel carries it among the assets."""
    return ASSETS / name if (ASSETS / name).exists() else ASSETS.parents[1] / name


def read_card(folder: Path) -> str:
    return (folder / CARD_FILE).read_text(encoding="utf-8-sig")


def render_card(manifest: Manifest) -> str:
    if is_imported(manifest):
        text = _imported_card(manifest)
    else:
        text = project_file("dataset_card.md").read_text(encoding="utf-8")
        for name, part in {
            "player": _player,
            "statistics": _statistics,
            "configs": _configs,
        }.items():
            text = text.replace(f"<!-- {name} -->", part(manifest))
    return f"---\n{card_metadata(manifest).to_yaml()}\n---\n\n{text}"


def card_metadata(manifest: Manifest) -> DatasetCardData:
    configs: list[dict[str, Any]] = []
    infos, most_rows = DatasetInfosDict(), 0
    for name, config in manifest["configs"].items():
        splits = config["splits"]
        files = [{"split": split, "path": f"{name}/{split}-*.parquet"} for split in splits]
        # `datasets` caches a folder by its last name and this YAML, so the YAML must tell
        # contents apart.
        hashes = [
            manifest["files"].get(file) for split in splits.values() for file in split["files"]
        ]
        digest = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()
        configs.append(
            {"config_name": name, "data_files": files, "description": f"Contents {digest}"}
        )
        infos[name] = DatasetInfo(features=schema.only(name, config["columns"]))
        most_rows = max(most_rows, sum(split["rows"] for split in splits.values()))
    configs[0]["default"] = True
    size = min(max(len(str(most_rows)) - 3, 0), len(_SIZE_CATEGORIES) - 1)
    imported = is_imported(manifest)
    metadata = DatasetCardData(
        pretty_name="Imported games of Pong" if imported else "Pong played by a search expert",
        license="unknown" if imported else "apache-2.0",
        task_categories=["reinforcement-learning"],
        tags=["atari", "pong", "mcts", "imitation-learning", "offline-rl"],
        size_categories=[_SIZE_CATEGORIES[size]],
        configs=configs,
    )
    infos.to_dataset_card_data(metadata)
    return metadata


def _imported_card(manifest: Manifest) -> str:
    lines = [
        "# Imported games of Pong\n",
        f"`pong-mcts import` made this from a file with SHA-256 `{manifest['imported_sha256']}`.",
        "Its player and licence are that file's. Rewards and game boundaries, if present, were",
        "read from the scoreboard in the frames. Row `t` holds what was seen, the action then",
        "taken, and the reward that it led to.\n",
        "| Config | Rows | Columns | Absent |\n| --- | ---: | --- | --- |",
    ]
    for name, config in manifest["configs"].items():
        rows = sum(split["rows"] for split in config["splits"].values())
        columns, absent = (", ".join(config[key]) for key in ("columns", "absent"))
        lines.append(f"| `{name}` | {rows:,} | {columns} | {absent} |")
    return "\n".join(lines) + "\n"


def _player(manifest: Manifest) -> str:
    configs = {name: CONFIGS[name] for name in manifest["configs"] if name in CONFIGS}
    lines = [f"- Player of `{name}`: {c.player}." for name, c in configs.items() if c.player]
    if not lines or any(c.games and not c.player for c in configs.values()):
        lines = [*_first_player(manifest), *lines]
    lines.append(f"- Emulator: ale-py {manifest['ale_py']}, ROM MD5 `{manifest['rom_md5']}`.")
    if RETURNS_FILE in manifest["files"]:
        lines.append(f"\n![The return of each game, in each config's order]({RETURNS_FILE})")
    return "\n".join(lines)


def _first_player(manifest: Manifest) -> list[str]:
    digest, simulations = manifest["expert_sha256"], manifest["simulations"]
    if manifest.get("player") == "own":
        who = "**A policy of the collector's own, not the expert**"
    elif digest is None:
        who = "**Uniformly random play, not the expert**"
    elif simulations is None:
        who = "**A cloned policy without search, not the expert**"
    else:
        names = {sha256_file(path): f"**The bundled agent `{n}`**" for n, path in AGENTS.items()}
        names[sha256_file(EXPERT_WEIGHTS)] = "The pong-mcts expert"
        who = names.get(digest, "**An expert other than the bundled one**")
        who += f", with {simulations} simulations a step"
    lines = [f"- Player: {who}."]
    if digest is not None:
        lines.append(f"- Weights: `expert.safetensors`, SHA-256 `{digest}`.")
    if simulations is None:
        lines.append("- The columns that come from a search are absent.")
    if manifest.get("player") == "own":
        columns = manifest["configs"]["default"]["columns"]
        stated = "as the player stated it" if "behaviour_logprob" in columns else "absent"
        lines.append(f"- `behaviour_logprob` is {stated}.")
    return lines


def _configs(manifest: Manifest) -> str:
    lines = [f"| `{name}` | {config.holds} |" for name, config in CONFIGS.items()]
    return "\n".join(["| Config | Holds |", "| --- | --- |", *lines])


def _statistics(manifest: Manifest) -> str:
    lines = [
        "| Config | Split | Games | Rows | Mean return | Returns | Protocol | Epsilon | MB |",
        "| --- | --- | ---: | ---: | ---: | --- | --- | --- | ---: |",
    ]
    notes = []
    for name, config in manifest["configs"].items():
        for split, facts in config["splits"].items():
            size = sum(manifest["files"][file]["bytes"] for file in facts["files"]) / 1e6
            lines.append(
                f"| `{name}` | {split} | {facts['games']} | {facts['rows']:,} "
                f"| {facts['mean_return']:.1f} | {_span(*facts['return_range'])} "
                f"| {', '.join(facts['protocols'])} | {_span(*facts['epsilon_range'])} "
                f"| {size:.1f} |"
            )
        if "distinct_frames" in config:
            note = f"- `{name}`: {config['distinct_frames']:.1%} of frames are distinct"
            if "test_frames_in_train" in config:
                note += f"; {config['test_frames_in_train']:.1%} of test frames are also in train"
            notes.append(f"{note}.")
    return "\n".join([*lines, "", *notes])


def _span(low: float, high: float) -> str:
    return f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
