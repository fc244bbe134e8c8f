"""Writing games as a Minari dataset."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pong_mcts.dataset.bundled import bundled_games, bundled_players, epsilon_range
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.env import make_env
from pong_mcts.dataset.stored import StoredGame
from pong_mcts.errors import DataError, UsageError, needs_extra
from pong_mcts.game.log import GameLog
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.png import decode_png
from pong_mcts.runtime.files import staged_folder
from pong_mcts.spec import NUM_ACTIONS, VERSION

_ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+", re.ASCII)
_INFOS = ("behaviour_logprob", "visit_counts", "root_value", "created_at_step", "hidden_state")


class About(NamedTuple):
    """What `export` was told about a Minari dataset, and in words, which games it holds."""

    dataset_id: str | None
    author: str | None
    games: str


def check_minari_options(out: Path, dataset_id: str | None, author: str | None) -> None:
    """Refuse what would fail later, before any game is built."""
    with needs_extra("minari", "Exporting to Minari"):
        import h5py  # noqa: F401
        import minari  # noqa: F401
    _identify(out, dataset_id)
    if author is not None and not (isinstance(author, str) and author.strip()):
        raise UsageError(f"author must be a name, got {author!r}.")


def write_minari(
    out: Path,
    about: About,
    game_logs: Sequence[GameLog],
    games: Iterable[tuple[int, StoredGame]],
    columns: list[str],
) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces

    logs = {log.plan.episode_id: log for log in game_logs}
    if "reward" not in columns or not logs:
        raise DataError(
            "Minari needs rewards and each game's final frame, which imported data and the "
            "upstream-layout config lack. Use `--format safetensors`, or another config."
        )
    protocol, *others = {log.plan.start.protocol for log in logs.values()}
    if others:
        raise DataError("A Minari dataset has one environment, but these games' protocols differ.")
    dataset_id, in_place = _identify(out, about.dataset_id)
    infos = [name for name in _INFOS if name in columns]
    names = ["observation", "action", "reward", "terminated", "truncated", *infos]

    with staged_folder(out) as folder:
        spec = make_env(protocol).spec
        storage = MinariStorage.new(folder.resolve() / "data", env_spec=spec, jpeg_encoding=False)
        for index, (episode, game) in enumerate(games):
            chunks, log = list(game.chunks(names)), logs[episode]
            # Minari has an entry for each observation, and no choice was made at the final one.
            final = {name: chunks[0][name][:1] for name in infos}
            final = {
                k: np.full_like(v, np.nan if v.dtype.kind == "f" else 0) for k, v in final.items()
            }
            chunks.append(final | {"observation": decode_png(log.final_frame)[None]})
            whole: dict[str, Any] = {
                name: np.concatenate([chunk.pop(name) for chunk in chunks if name in chunk])
                for name in names
            }
            buffer = EpisodeBuffer(
                id=index,
                seed=log.plan.start.seed,
                options={"noops": log.plan.start.noops},
                observations=whole["observation"],
                actions=whole["action"],
                rewards=whole["reward"],
                terminations=whole["terminated"],
                truncations=whole["truncated"],
                infos={name: whole[name] for name in infos},
            )
            storage.update_episodes([buffer])
            storage.update_episode_metadata([{"episode_id": episode, "split": game.split}], [index])
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                **_credits(about, game_logs),
                "ref_min_score": PROTOCOLS[protocol].random_return,
                "ref_max_score": PROTOCOLS[protocol].expert_return,
            }
        )
    namespace = dataset_id.rpartition("/")[0]
    if in_place and namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)


def _credits(about: About, logs: Sequence[GameLog]) -> dict[str, Any]:
    """Minari's fields for who made the data and how. No address is known, so none is given."""
    released = {log.checksum for log in bundled_games(list(CONFIGS))}
    author = f"Recorded with pong-mcts {VERSION}"
    if all(log.checksum in released for log in logs):
        author = "The pong-mcts contributors"
    names = {digest: path.stem for digest, path in bundled_players().items()}
    players = "; ".join(dict.fromkeys(_player(log, names) for log in logs))
    return {
        "author": {about.author or author},
        "algorithm_name": f"{players}; epsilon {epsilon_range(logs)}",
        "requirements": [f"pong-mcts>={VERSION}", "ale-py>=0.12,<0.13"],
        "description": f"Atari Pong from pong-mcts: {len(logs)} game(s) of {about.games}.",
    }


def _player(log: GameLog, names: Mapping[str, str]) -> str:
    """Who played a game. `names` has the bundled agents' names, by the hash of their weights."""
    if log.created_at_steps is not None:
        return "the self-taught agent (Gumbel MuZero) during its training"
    if log.agent in names:
        kind = "EfficientZero-style MCTS" if names[log.agent] == "expert" else "Gumbel MuZero"
        return f"the bundled {kind} agent `{names[log.agent]}`"
    if log.agent:
        return f"a policy whose weights have SHA-256 {log.agent}"
    is_random = np.allclose(log.behaviour_logprobs, -np.log(NUM_ACTIONS))
    return "uniformly random play" if is_random else "a user's policy"


def _identify(out: Path, asked: str | None) -> tuple[str, bool]:
    """The dataset's id, and whether `out` is where Minari looks for that id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    out = out.resolve()
    place = out.relative_to(root).as_posix() if out.is_relative_to(root) else None
    if asked is not None and not _ID.fullmatch(asked):
        raise UsageError(f"A Minari id looks like name-v0 or namespace/name-v0, not {asked!r}.")
    chosen = asked or next((n for n in (place or "", out.name) if _ID.fullmatch(n)), "pong-mcts-v0")
    return chosen, chosen == place
