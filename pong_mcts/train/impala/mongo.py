"""Actors and a learner that meet only in MongoDB: records go one way, and weights the other."""

import secrets
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load, save

from pong_mcts.errors import DataError, UsageError, check_count, check_format_version
from pong_mcts.nets.checkpoint import Weights
from pong_mcts.nets.policy import PolicyConfig
from pong_mcts.records.queue import MAX_BYTES, Claim, RecordQueue
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.runtime.progress import progress_bar, say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.spec import FORMAT_VERSIONS, MAX_SEED
from pong_mcts.train.actor import MAX_PARALLEL_GAMES, ActorPool
from pong_mcts.train.impala.actor import Fragment, PolicyActor, fragment_of

_ROUNDS_AHEAD = 2  # Actors rest while this many rounds wait, so that records stay fresh.
_PAUSE = 0.05
_KEY = {"_id": "run"}
_SETTINGS = "rollout", "protocol", "tables"  # Their keys in a post. The last is `num_envs`.
_OWN_STREAM = MAX_SEED + 1  # No run has this seed, so `act` repeats no game of a learner's actors.


class _Board:
    """The one document in which a learner posts its settings and its newest weights."""

    def __init__(self, queue: RecordQueue) -> None:
        self._database = queue.database

    def read(self, *, weights: bool = False) -> dict[str, Any] | None:
        with self._database.collection("learner") as posts:
            post = posts.find_one(_KEY, None if weights else {"weights": 0})
        if post is not None:
            check_format_version("record", post.get("format_version"), self._database.name)
        return post

    def update(self, **fields: Any) -> None:
        """It fails if another run has posted meanwhile."""
        mine = _KEY | {"run": fields["run"]}
        fields["format_version"] = FORMAT_VERSIONS["record"]
        with self._database.collection("learner") as posts:
            posts.update_one(mine, {"$set": fields}, upsert=True)


class QueuedFragments:
    """The learner's end of the queue. Records stay there until it has learned from them.

    Args:
        run_id: The run's id. A store serves one run.
        config, rollout, protocol, num_envs: The policy and the settings, which `act` reads.

    Attributes:
        name: The store's URL without its secrets.
    """

    def __init__(
        self,
        queue: RecordQueue,
        run_id: str,
        ranks: Ranks,
        config: PolicyConfig,
        rollout: int,
        protocol: str,
        num_envs: int,
    ) -> None:
        settings = dict(zip(_SETTINGS, (rollout, protocol, num_envs), strict=True))
        self._post = {"run": run_id, "settings": settings, "config": asdict(config)}
        self._steps, self._ranks = rollout, ranks
        self._claims: dict[object, Claim] = {}
        self._queue, self._board, self.name = queue, _Board(queue), queue.database.name
        if (post := self._board.read()) and post.get("run") != run_id:
            raise UsageError(
                f"{self.name} belongs to another run. End the URL with another database's name."
            )

    def take(
        self, count: int, weights: Weights, version: int, own: ActorPool | None
    ) -> list[Fragment]:
        """As `ActorPool.take`. Asking for a round acknowledges the one before.

        Args:
            own: The learner's own actors, which fill the queue when it is empty.
        """
        self._acknowledge()
        self._publish(weights, version)
        complain_at = time.monotonic() + 10
        while len(self._claims) < count:
            if claim := self._queue.claim():
                # By id: in a long wait a lease runs out, and its record comes again.
                self._claims[claim.id] = claim
            elif own:
                self._queue.put(own.take(count, weights, version))
            else:
                if time.monotonic() > complain_at:
                    say(f"Waiting for `pong-mcts act` to fill {self.name}.")
                    complain_at += 600
                time.sleep(_PAUSE)
        return [fragment_of(claim.to_record_data(), self._steps) for claim in self._claims.values()]

    def finish(self) -> None:
        """Tell the actors to stop."""
        self._acknowledge()
        if self._ranks.first:
            self._board.update(**self._post, finished=True)

    def _acknowledge(self) -> None:
        while self._claims:
            self._queue.acknowledge(self._claims.popitem()[1])

    def _publish(self, weights: Weights, version: int) -> None:
        if self._ranks.first:
            data = save({name: value.copy() for name, value in weights.items()})
            if len(data) > MAX_BYTES - 2**16:
                raise UsageError("This policy's weights are past MongoDB's limit of 16 MiB.")
            self._board.update(**self._post, weights=data, version=version, finished=False)


def act(
    store: str,
    *,
    steps: int | None = None,
    num_envs: int = 32,
    workers: int | None = None,
    ray: str | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Play for the learner that uses the MongoDB URL `store`, until its run has finished.

    Args:
        steps: Stop sooner, once this many game steps are in the queue.
        num_envs: Games that are played side by side.
        workers, ray: As for `build`.
        seed: Random if left out, so that each call plays other games.
    """
    seed = secrets.randbelow(MAX_SEED) if seed is None else seed
    check_count("seed", seed, 0, MAX_SEED)
    check_count("num_envs", num_envs, 1, MAX_PARALLEL_GAMES)
    check_count("steps", 1 if steps is None else steps)
    check_count("workers", 1 if workers is None else workers, 1, min(num_envs, MAX_WORKERS))

    with RecordQueue(store) as queue:
        board, name, played = _Board(queue), queue.database.name, 0
        if board.read() is None:
            say(f"Waiting for a learner to start on {name}.")
        while (post := board.read()) is None:
            time.sleep(10 * _PAUSE)
        make_actor, rollout, round_size = _read_settings(post, name)
        seeds = [(_OWN_STREAM, seed, env) for env in range(num_envs)]
        with (
            ActorPool(make_actor, seeds, workers, ray) as pool,
            progress_bar("Acting", steps, "step") as bar,
        ):
            while (steps is None or played < steps) and (post := board.read()):
                if post["finished"]:
                    say(f"The run on {name} has finished.")
                    break
                if queue.count(fetched=False) >= _ROUNDS_AHEAD * round_size:
                    time.sleep(4 * _PAUSE)
                    continue
                queue.put(records := pool.take(num_envs, *_read_weights(board, name)))
                played += len(records) * rollout
                bar.update(len(records) * rollout)
    return {"steps": played, "seed": seed, "store": name, "actors_replaced": pool.replaced}


def _read_settings(post: dict[str, Any], name: str) -> tuple[Callable[..., Any], int, int]:
    """How to make an actor, its fragments' length, and the fragments in a round."""
    try:
        rollout, protocol, num_envs = (post["settings"][key] for key in _SETTINGS)
        config = PolicyConfig(**post["config"])
    except (KeyError, TypeError) as error:
        raise DataError(f"The learner's settings in {name} are damaged ({error!r}).") from None
    make_actor = partial(PolicyActor, config, steps=rollout, protocol=protocol, as_records=True)
    return make_actor, rollout, num_envs


def _read_weights(board: _Board, name: str) -> tuple[Weights, int]:
    try:
        post = board.read(weights=True) or {}
        return load(post["weights"]), post["version"]
    except (KeyError, SafetensorError, TypeError) as error:
        raise DataError(f"The learner's weights in {name} are damaged ({error!r}).") from None
