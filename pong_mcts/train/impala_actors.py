"""IMPALA's actors, the fragments of play that they return, and two ways to reach the learner.

A pool hands fragments over directly. Through MongoDB, records go one way and weights the other.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save

from pong_mcts.errors import DataError, UsageError, WorkerDied, check_count, check_format_version
from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import Weights, load_weights
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.ops.png import decode_png
from pong_mcts.records import RecordData, frame_message, png_of
from pong_mcts.runtime.processes import MAX_WORKERS, Remote, default_workers
from pong_mcts.runtime.progress import progress_bar, say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.runtime.ray_cluster import RayCluster
from pong_mcts.spec import (
    ACTION_NAMES,
    COURT,
    FORMAT_VERSIONS,
    FRAME_STACK,
    MAX_NOOPS,
    MAX_SEED,
    MAX_STEPS,
)
from pong_mcts.train.actor import EARLIER, MAX_PARALLEL_GAMES, Segments, SegmentWriter

if TYPE_CHECKING:  # It needs an extra.
    from pong_mcts.records.queue import Claim, RecordQueue

_STREAM = 3  # Apart from the streams that `collect` and `eval` draw their games from.
_DEATHS_IN_A_ROW = 3
_NO_ACTION = 0, 1.0, 0.0  # The action, probability and reward after a game's final observation.
_ROUNDS_AHEAD = 2  # Actors rest while this many rounds wait, so that records stay fresh.
_PAUSE = 0.05
_POST = {"_id": "run"}  # The one document in which a learner posts its settings and its weights.
_OWN_STREAM = MAX_SEED + 1  # No run has this seed, so `act` repeats no game of a learner's actors.

Seeds = Sequence[Sequence[int]]


class Fragment(NamedTuple):
    """A rollout of one game after another. A game's final observation takes a step of its own."""

    segment: Segments  # with one row
    state: dict[str, np.ndarray] | None  # the recurrent core's, before the first step
    returns: list[float]  # of the games that ended
    version: int  # the number of updates behind the weights that played


class _GameStream:
    """One game after another, from its own random stream."""

    def __init__(self, seed: Sequence[int], protocol: str, max_steps: int) -> None:
        self._rng = np.random.default_rng([_STREAM, *seed])
        start = Start(int(self._rng.integers(MAX_SEED)), self._noops(), protocol)
        self.game, self._score = Pong(start, max_steps=max_steps), 0.0
        self.returns: list[float] = []

    def _noops(self) -> int:
        return int(self._rng.integers(MAX_NOOPS)) + 1

    def observe(self) -> tuple[np.ndarray, int]:
        return self.game.observation(), self.game.steps

    def advance(self, logprobs: np.ndarray) -> tuple[int, float, float]:
        """Sample an action and take it, or begin the next game if this one is over."""
        if self.game.over:
            self.returns.append(self._score)
            self.game.restart(self._noops())
            self._score = 0.0
            return _NO_ACTION
        action = int((logprobs + self._rng.gumbel(size=len(logprobs))).argmax())
        self._score += (reward := self.game.step(action).reward)
        return action, np.exp(float(logprobs[action])), reward


class PolicyActor:
    """Samples from a policy with the weights that it is handed. A call returns a fragment a game.

    Args:
        seeds: One for each game that it plays side by side.
        steps: The length of a fragment.
        as_records: Return each fragment as a `RecordData`, for a queue.
    """

    def __init__(
        self,
        config: PolicyConfig,
        seeds: Seeds,
        steps: int,
        protocol: str,
        max_steps: int = MAX_STEPS,
        as_records: bool = False,
    ) -> None:
        self._policy, self._steps, self._as_records = Policy(config).eval(), steps, as_records
        self._streams = [_GameStream(seed, protocol, max_steps) for seed in seeds]
        self._state: Any = None
        self._observations = [stream.observe() for stream in self._streams]
        self.frames = [[frame] * FRAME_STACK for frame, _ in self._observations]

    @torch.inference_mode()
    def __call__(self, weights: Weights, version: int = 0) -> list[Any]:
        load_weights(self._policy, weights)
        writer, streams = SegmentWriter(self.frames, self._steps), self._streams
        states, stacks = self._state or [None] * len(streams), writer.observe(self._observations)
        for _ in range(self._steps):
            resets = torch.tensor([[stream.game.steps == 0 for stream in streams]])
            features, self._state = self._policy.features(stacks[None], self._state, resets=resets)
            logprobs = self._policy.head(features[0]).log_softmax(1).numpy()
            writer.record(*zip(*map(_GameStream.advance, streams, logprobs), strict=True))
            self._observations = [stream.observe() for stream in streams]
            stacks = writer.observe(self._observations)

        self.frames, fragments = writer.frames, []
        for row, (stream, state) in enumerate(zip(streams, states, strict=True)):
            segment = Segments(*(part[row : row + 1] for part in writer.segments))
            arrays = state and {name: part.numpy() for name, part in state.items()}
            fragments.append(Fragment(segment, arrays, stream.returns, version))
            stream.returns = []
        return [*map(record_of, fragments, self.frames)] if self._as_records else fragments


def record_of(fragment: Fragment, frames: Sequence[np.ndarray]) -> RecordData:
    """Every frame is a user message, and each action is the reply to its frame.

    So the three earlier frames, a game's final frame and the frame to bootstrap from have no reply.

    Args:
        frames: The whole frames behind the fragment's `courts`.
    """
    _, timesteps, actions, probabilities, rewards = (part[0] for part in fragment.segment[:5])
    messages = [frame_message(frame) for frame in frames[:EARLIER]]
    if fragment.state is not None:
        messages[0]["state"] = {name: part.tolist() for name, part in fragment.state.items()}
    logprobs, returns = {}, iter(fragment.returns)
    for t, timestep in enumerate(timesteps.tolist()):
        messages.append(frame_message(frames[EARLIER + t]) | {"step": timestep})
        if t == len(actions):
            break
        if timesteps[t + 1] == 0:
            messages[-1]["return"] = next(returns)
        else:
            logprobs[len(messages)] = float(np.float32(np.log(probabilities[t])))
            action, reward = ACTION_NAMES[actions[t]], float(rewards[t])
            messages.append({"role": "assistant", "content": action, "reward": reward})
    return RecordData(
        messages=messages,
        tools=[],
        scores={},
        advantages={},
        created_at_step=dict.fromkeys(logprobs, fragment.version),
        reward=float(rewards.sum()),
        step=int(timesteps[0]),
        logprobs=logprobs,
    )


def fragment_of(record: RecordData, steps: int) -> Fragment:
    """Undo `record_of`, for a fragment of `steps`."""
    messages = record.messages

    def outcome(index: int) -> tuple[int, Any, float]:
        if "return" in messages[index]:
            return _NO_ACTION
        reply, probability = messages[index + 1], np.exp(record.logprobs[index + 1])
        return ACTION_NAMES.index(reply["content"]), probability, reply["reward"]

    try:
        shown = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(shown) != steps + FRAME_STACK:
            raise ValueError(f"it has {len(shown)} frames, expected {steps + FRAME_STACK}")
        actions, probabilities, rewards = zip(*map(outcome, shown[EARLIER:-1]), strict=True)
        segment = Segments(
            courts=np.array([[decode_png(png_of(messages[index]))[COURT] for index in shown]]),
            timesteps=np.array([[messages[index]["step"] for index in shown[EARLIER:]]]),
            actions=np.array([actions]),
            behaviour_probs=np.array([probabilities]),
            rewards=np.array([rewards], np.float32),
        )
        state = messages[0].get("state")
        return Fragment(
            segment,
            state=state and {name: np.array(part, np.float32) for name, part in state.items()},
            returns=[message["return"] for message in messages if "return" in message],
            version=max(record.created_at_step.values(), default=0),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"A record in the store is not from this run's actors ({error!r}). "
            "Give each run a database of its own."
        ) from None


@dataclass
class _Slot:
    seeds: Seeds
    remote: Any = None  # A `Remote` or a `RayRemote`, while the actor starts.
    starts: int = 0
    deaths: int = 0  # Since its last result.


class ActorPool:
    """A set of actors. Each goes on only when its result is taken, so at most one of each waits.

    Local actors are taken in turn, which makes a run repeatable. On Ray the first to finish is
    taken, so a slow or missing one holds nobody up.

    Args:
        make_actor: Called in the actor's process, with a seed for each of its games.
        seeds: One for each game. The actors share the games, and start at the first `take`.
        workers, ray: As for `build`.
        num_pools: Pools that share the cluster's CPUs, this one included.

    Attributes:
        replaced: How many actors have died.
    """

    def __init__(
        self,
        make_actor: Callable[[Seeds], Any],
        seeds: Seeds,
        workers: int | None,
        ray: str | None,
        num_pools: int = 1,
    ) -> None:
        self._make_actor, self._stack = make_actor, ExitStack()
        self._cluster = None if ray is None else self._stack.enter_context(RayCluster(ray, workers))
        available = self._cluster.workers if self._cluster else default_workers()
        count = min(workers or max(1, available // num_pools), len(seeds))
        self._slots = [_Slot(share.tolist()) for share in np.array_split(np.array(seeds), count)]
        self._spare: list[Any] = []
        self.replaced = 0

    def take(self, count: int, weights: Weights, version: int) -> list[Any]:
        """Wait for `count` fragments. The actors that gave them go on with `weights`."""
        self._start_missing(weights, version)
        while len(self._spare) < count:
            slot = self._next_slot()
            try:
                self._spare += slot.remote.result()
            except WorkerDied as error:
                self._handle_death(slot, error)
                self._start_missing(weights, version)
            else:
                slot.deaths = 0
                slot.remote.submit(weights, version)
        taken, self._spare = self._spare[:count], self._spare[count:]
        return taken

    def _start_missing(self, weights: Weights, version: int) -> None:
        empty = [slot for slot in self._slots if slot.remote is None]
        for slot in empty:
            # A replacement must not play its predecessor's games again.
            seeds = [[*seed, slot.starts] if slot.starts else seed for seed in slot.seeds]
            start = self._cluster.remote if self._cluster else Remote
            slot.remote, slot.starts = start(self._make_actor, seeds), slot.starts + 1
        for slot in empty:  # A second loop, since this waits for a local process to start.
            slot.remote.submit(weights, version)

    def _next_slot(self) -> _Slot:
        """The slot whose result is taken next. It moves to the back of the queue."""
        remotes = [slot.remote for slot in self._slots]
        index = remotes.index(self._cluster.first_ready(remotes)) if self._cluster else 0
        self._slots.append(self._slots.pop(index))
        return self._slots[-1]

    def _handle_death(self, slot: _Slot, error: WorkerDied) -> None:
        slot.remote.close()
        slot.remote, slot.deaths = None, slot.deaths + 1
        if slot.deaths > _DEATHS_IN_A_ROW:
            raise WorkerDied(f"{error} So did {_DEATHS_IN_A_ROW} replacements in a row.")
        self.replaced += 1
        say("An actor died. Starting another.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for slot in self._slots:
                if slot.remote is not None:
                    slot.remote.close()


def _read_post(queue: "RecordQueue", *, weights: bool = False) -> dict[str, Any]:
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
        queue: "RecordQueue",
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
        from pong_mcts.records.queue import MAX_BYTES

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
    from pong_mcts.records.queue import RecordQueue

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
