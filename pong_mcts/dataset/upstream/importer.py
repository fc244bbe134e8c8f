"""`import`: from a file in upstream's layout to a dataset folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from pong_mcts.dataset import schema
from pong_mcts.dataset.build import seal
from pong_mcts.dataset.manifest import MANIFEST_FILE, Manifest
from pong_mcts.dataset.shards import EPISODES_FILE, group_games, open_writer, shard_file
from pong_mcts.dataset.source import could_be_hub_id, download
from pong_mcts.dataset.upstream.recording import Recording, open_recording
from pong_mcts.dataset.upstream.table import Survey
from pong_mcts.files import StrPath, check_free, sha256_file, staged_folder
from pong_mcts.progress import progress_bar
from pong_mcts.spec import FORMAT_VERSIONS, VERSION

HUB_FILE = "pong-v4-expert.safetensors"


def import_file(file: StrPath, out: StrPath) -> Manifest:
    """Write `default`, `light` and `episodes` into the new or empty folder `out`.

    Args:
        file: A safetensors or `.npz` file, or the id of a Hub dataset that has upstream's file.
    """
    path, out = Path(file).expanduser(), Path(out).expanduser()
    check_free(out)
    if not path.exists() and could_be_hub_id(file) and path.suffix not in (".npz", ".safetensors"):
        path = download(hf_hub_download, str(file), HUB_FILE)
    with open_recording(path) as recording:
        survey = Survey(recording)
        with staged_folder(out, last=MANIFEST_FILE) as folder:
            manifest = {
                "format_version": FORMAT_VERSIONS["dataset"],
                "pong_mcts": VERSION,
                "imported_sha256": sha256_file(path),
                "configs": _write_configs(folder, recording, survey),
            }
            seal(folder, manifest)
    return manifest


def _write_configs(folder: Path, recording: Recording, survey: Survey) -> dict[str, Any]:
    configs: dict[str, Any] = {
        name: {
            "columns": list(features),
            "absent": [column for column in schema.features(name) if column not in features],
            "splits": {},
        }
        for name, features in survey.features.items()
    }
    of_steps = {name: survey.features[name] for name in ("default", "light")}
    with progress_bar("Importing", recording.rows, "row") as bar:
        for split, ids in survey.splits().items():
            groups = group_games(ids, lambda index: len(survey.games[index]))
            for number, group in enumerate(groups):
                with ExitStack() as stack:
                    writers = [
                        stack.enter_context(open_writer(folder / shard_file(c, split, number), f))
                        for c, f in of_steps.items()
                    ]
                    for chunk in (c for index in group for c in survey.chunks(recording, index)):
                        for writer, features in zip(writers, of_steps.values(), strict=True):
                            writer.write_table(chunk.table(features))
                        bar.update(len(chunk.frames))
            for name in of_steps:
                files = [shard_file(name, split, number) for number in range(len(groups))]
                configs[name]["splits"][split] = _facts(survey, ids) | {"files": files}

    if survey.has_games:
        with open_writer(folder / EPISODES_FILE, survey.features[schema.EPISODES]) as writer:
            writer.write_table(survey.episodes())
        facts = _facts(survey, list(range(len(survey.games))))
        facts |= {"rows": len(survey.games), "files": [EPISODES_FILE]}
        configs[schema.EPISODES]["splits"]["train"] = facts
    return configs


def _facts(survey: Survey, ids: list[int]) -> dict[str, Any]:
    games = [survey.games[index] for index in ids]
    mean = float(np.mean([sum(game.points.values()) for game in games]))
    known = {"games": len(games), "mean_return": mean}
    return {"rows": sum(map(len, games))} | (known if survey.has_games else dict.fromkeys(known))
