"""d3rlpy's discrete CQL on the task `replay`, given the time that ours takes, on one thread.

    scripts/test_peers d3rlpy    # makes its environment
    .venvs/d3rlpy/bin/python scripts/bench/cql.py

It gets our courts and our discount. Its own learning rate and target interval are meant for
millions of updates, so it gets quicker ones. The result goes to `results/d3rlpy.json`.
"""

import tempfile
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch

import pong_mcts
from pong_mcts.runtime.files import write_json
from pong_mcts.spec import COURT, MAX_STEPS, NUM_ACTIONS
from pong_mcts.train.methods.cql import ConservativeQ

TASK, TIMED = "replay", 300


def our_rate() -> float:
    """Updates a second, once the loops are compiled."""
    for steps in (2, TIMED):
        with tempfile.TemporaryDirectory() as out:
            seconds = pong_mcts.fit("cql", task=TASK, out=out, steps=steps)["seconds"]
    return TIMED / seconds


def episode(game: int) -> d3rlpy.dataset.Episode:
    (steps,) = pong_mcts.make_transitions(
        task=TASK, episodes=[game], batch_size=MAX_STEPS, frame_stack=1, shuffle=False
    )
    columns = steps.observations[COURT].contiguous(), steps.actions[:, None], steps.rewards[:, None]
    return d3rlpy.dataset.Episode(*(c.numpy() for c in columns), bool(steps.terminated[-1]))


def main() -> None:
    torch.set_num_threads(1)
    ours, rate = ConservativeQ(), our_rate()
    buffer = d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(),
        transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4),
        episodes=[*map(episode, pong_mcts.TASKS[TASK].games)],
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=NUM_ACTIONS,
    )
    d3rlpy.seed(0)
    settings = {"learning_rate": 3e-4, "target_update_interval": 100, "gamma": ours.discount}
    scaler = d3rlpy.preprocessing.PixelObservationScaler()
    cql = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler, **settings).create()
    cql.build_with_dataset(buffer)
    seconds, began = ours.steps / rate, time.monotonic()
    while time.monotonic() - began < seconds:
        cql.update(buffer.sample_transition_batch(cql.batch_size))

    def act(stacks: np.ndarray) -> np.ndarray:
        return cql.predict(stacks[COURT])

    agent = pong_mcts.load_agent(act, frame_stack=4, batched=True)
    returns = pong_mcts.evaluate(agent, protocol="sticky").returns
    theirs = {"batch": cql.batch_size, "updates_per_second": round(cql.grad_step / seconds, 1)}
    result = {
        "seconds": round(seconds, 1),
        "ours": {"batch": ours.batch, "updates_per_second": round(rate, 1)},
        "d3rlpy": {"version": d3rlpy.__version__, **settings, **theirs, "returns": returns},
    }
    write_json(Path(__file__).parents[2] / "results/d3rlpy.json", result)
    print(result)


if __name__ == "__main__":
    main()
