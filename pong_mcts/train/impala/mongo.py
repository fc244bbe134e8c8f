"""Actors and a learner that meet only in MongoDB: records go one way, and weights the other."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from operator import itemgetter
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
from pong_mcts.train.actor import MAX_PARALLEL_GAMES
from pong_mcts.train.impala.actor import ActorPool, Fragment, PolicyActor, fragment_of

_ROUNDS_AHEAD = 2  # Actors rest while this many rounds wait, so that records stay fresh.
_PAUSE = 0.05
_POST = {"_id": "run"}  # The one document in which a learner posts its settings and its weights.
_OWN_STREAM = MAX_SEED + 1  # No run has this seed, so `act` repeats no game of a learner's actors.


def _read_post(queue: RecordQueue, *, weights: bool = False) -> dict[str, Any]:
    """The learner's post, which is empty until a learner has started."""
    with queue.collection("learner") as posts:
        post = posts.find_one(_POST, None if weights else {"weights": 0}) or {}
    if post:
        check_format_version("record", post.get("format_version"), queue.name)
    return post


class QueuedFragments:
    """The learner's end of the queue. Records stay there until it has learned from them.

    Args:
        run_id: A store serves one run.
        config, rollout, protocol, num_envs: The policy and the settings, which `act` reads.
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
        self._queue, self._run_id, self._ranks, self._rollout = queue, run_id, ranks, rollout
        self._settings = {
            "format_version": FORMAT_VERSIONS["record"],
            "settings": {"rollout": rollout, "protocol": protocol, "tables": num_envs},
            "config": asdict(config),
        }
        self._claims: dict[object, Claim] = {}
        self.name = queue.name  # The URL without its secrets.
        if _read_post(queue).get("run", run_id) != run_id:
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
        data = save({name: value.copy() for name, value in weights.items()})
        if len(data) > MAX_BYTES - 2**16:
            raise UsageError("This policy's weights are past MongoDB's limit of 16 MiB.")
        self._end_round(weights=data, version=version, finished=False)
        complain_at = time.monotonic() + 10
        while len(self._claims) < count:
            if claim := self._queue.claim():
                # By id: in a long wait a lease runs out, and its record comes again.
                self._claims[claim.id] = claim
            elif own:
                self._queue.put(own.take(count, weights, version))
            else:
                if time.monotonic() > complain_at:
                    say(f"Waiting for actors on {self.name}. The command `act` starts them.")
                    complain_at += 600
                time.sleep(_PAUSE)
        return [fragment_of(c.to_record_data(), self._rollout) for c in self._claims.values()]

    def finish(self) -> None:
        """Tell the actors to stop."""
        self._end_round(finished=True)

    def _end_round(self, **news: Any) -> None:
        """Acknowledge the records, and post `news`. That fails if another run has posted."""
        while self._claims:
            self._queue.acknowledge(self._claims.popitem()[1])
        if self._ranks.first:
            mine = _POST | {"run": self._run_id}
            with self._queue.collection("learner") as posts:
                posts.update_one(mine, {"$set": self._settings | news}, upsert=True)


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
        name, played = queue.name, 0
        if not _read_post(queue):
            say(f"Waiting for a learner to start on {name}.")
        while not (post := _read_post(queue)):
            time.sleep(10 * _PAUSE)
        with _naming_damage(name):
            rollout, protocol, round_size = itemgetter("rollout", "protocol", "tables")(
                post["settings"]
            )
            config = PolicyConfig(**post["config"])
        make_actor = partial(PolicyActor, config, steps=rollout, protocol=protocol, as_records=True)
        seeds = [(_OWN_STREAM, seed, env) for env in range(num_envs)]
        with (
            ActorPool(make_actor, seeds, workers, ray) as pool,
            progress_bar("Acting", steps, "step") as bar,
        ):
            while (steps is None or played < steps) and (post := _read_post(queue)):
                if post["finished"]:
                    say(f"The run on {name} has finished.")
                    break
                if queue.count(fetched=False) >= _ROUNDS_AHEAD * round_size:
                    time.sleep(4 * _PAUSE)
                    continue
                with _naming_damage(name):
                    post = _read_post(queue, weights=True)
                    weights, version = load(post["weights"]), post["version"]
                queue.put(pool.take(num_envs, weights, version))
                played += num_envs * rollout
                bar.update(num_envs * rollout)
    return {"steps": played, "seed": seed, "store": name, "actors_replaced": pool.replaced}


@contextmanager
def _naming_damage(store: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, SafetensorError, TypeError) as error:
        raise DataError(f"What the learner posted in {store} is damaged ({error!r}).") from None
