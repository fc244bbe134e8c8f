"""A dataset's card: `dataset_card.md` filled in from the manifest, and its pictures."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from datasets.info import DatasetInfo, DatasetInfosDict
from huggingface_hub import DatasetCard, DatasetCardData
from PIL import Image

from pong_mcts.dataset.configs import CONFIGS, default_config
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.source import Manifest, is_imported
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, ASSETS, EXPERT_WEIGHTS, FRAME_SHAPE

CARD_FILE, PICTURE_FILE, RETURNS_FILE = "README.md", "sample.png", "returns.png"
_PANELS, _GAP = 8, 4
_SIZE_CATEGORIES = "n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M"
_IMPORTED_CARD = """# Imported games of Pong

`pong-mcts import` made this from a file with SHA-256 `{{ manifest.imported_sha256 }}`.
Its player and licence are that file's. Rewards and game boundaries, if present, were
read from the scoreboard in the frames. Row `t` holds what was seen, the action then
taken, and the reward that it led to.

| Config | Rows | Columns | Absent |
| --- | ---: | --- | --- |
{%- for name, config in manifest.configs.items() %}
| `{{ name }}` | {{ "{:,}".format(config.splits.values() | sum("rows")) }} \
| {{ config.columns | join(", ") }} | {{ config.absent | join(", ") }} |
{%- endfor %}
"""


def project_file(name: str) -> Path:
    """A file from the project's top level. A wheel carries it among the assets."""
    return ASSETS / name if (ASSETS / name).exists() else ASSETS.parents[1] / name


def read_card(folder: Path) -> str:
    return (folder / CARD_FILE).read_text(encoding="utf-8-sig")


def write_card(folder: Path, manifest: Manifest) -> None:
    text, player = _IMPORTED_CARD, ""
    if not is_imported(manifest):
        text = project_file("dataset_card.md").read_text(encoding="utf-8")
        player = _player(manifest)
    card = DatasetCard.from_template(
        card_metadata(manifest),
        template_str="---\n{{ card_data }}\n---\n\n" + text + "\n",  # Jinja drops a last newline.
        manifest=manifest,
        player=player,
        all_configs=CONFIGS,
        default=(default := default_config(manifest["configs"])),
        columns=manifest["configs"][default]["columns"],
        span=lambda low, high: f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}",
        megabytes=lambda files: sum(manifest["files"][file]["bytes"] for file in files) / 1e6,
    )
    (folder / CARD_FILE).write_text(card.content, encoding="utf-8", newline="\n")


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
            | ({"default": True} if name == default_config(manifest["configs"]) else {})
        )
        infos[name] = DatasetInfo(features=CONFIGS[name].features(config["columns"]))
        most_rows = max(most_rows, sum(split["rows"] for split in splits.values()))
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


def write_pictures(folder: Path, games: Sequence[Game], manifest: Manifest) -> None:
    _write_sample(folder / PICTURE_FILE, games[0])
    if any(CONFIGS[config].player for config in manifest["configs"]):
        _write_returns(folder / RETURNS_FILE, games)


def hidden_state_picture(hidden_state: np.ndarray) -> np.ndarray:
    """uint8 `[48, 48]`: the 64 maps of `[64, 6, 6]` in an 8x8 grid, brighter where larger."""
    grid = hidden_state.reshape(8, 8, 6, 6).swapaxes(1, 2).reshape(48, 48).clip(0)
    return (255 * np.sqrt(grid / max(grid.max(), 1e-6))).astype(np.uint8)


def _write_sample(path: Path, game: Game) -> None:
    """Frames from the game's first 100 steps; below them, if it has any, its hidden states."""
    chunk = next(game.chunks(c for c in ("observation", "hidden_state") if c in game.columns))
    frames = chunk["observation"]
    steps = np.linspace(len(frames) // 5, len(frames) - 1, _PANELS).astype(int)
    rows = [list(frames[steps])]
    if "hidden_state" in chunk:
        rows.append([hidden_state_picture(state) for state in chunk["hidden_state"][steps]])

    side = FRAME_SHAPE[0]
    pitch = side + _GAP
    sheet = Image.new("RGB", (_PANELS * pitch - _GAP, len(rows) * pitch - _GAP), "white")
    for y, row in enumerate(rows):
        for x, panel in enumerate(row):
            image = Image.fromarray(panel).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(image, (x * pitch, y * pitch))
    sheet.save(path)


def _write_returns(path: Path, games: Sequence[Game]) -> None:
    """Each config's games in order, against the steps that it has up to their ends."""
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for config in dict.fromkeys(game.config for game in games):
        held = [game for game in games if game.config == config]
        ends = np.cumsum([game.length for game in held]) / 1000
        axes.plot(ends, [game.score for game in held], ".", label=config)
    axes.set(xlabel="thousand steps of the config", ylabel="a game's return", ylim=(-22, 22))
    figure.legend(loc="outside right upper")
    figure.savefig(path, metadata={"Software": None})
