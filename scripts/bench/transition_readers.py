"""One way of drawing transitions, in a process of its own. `loader.py` starts it.

For each line on stdin it draws a batch, and prints the resident bytes that it has gained since its
imports, mapped pages included. Every way gives 256 pairs of stacks of 4 RGB frames.
"""

import sys
from collections.abc import Callable
from itertools import chain, repeat

import psutil
import torch

from pong_mcts import Transitions, make_transitions

BATCH, STACK = 256, 4

way, data, count = sys.argv[1:]


def whole_game(game: int) -> Transitions:
    (steps,) = make_transitions(
        data, config="light", episodes=[game], batch_size=27_000, frame_stack=1, shuffle=False
    )
    return steps


def ours(games: list[int]) -> Callable[[], object]:
    loader = make_transitions(
        data, config="light", episodes=games, batch_size=BATCH, drop_last=True, share_frames=True
    )
    return chain.from_iterable(repeat(loader)).__next__


def from_torchrl(games: list[int]) -> Callable[[], object]:
    """Each frame once, in memory. A slice of five holds both stacks."""
    steps = sum(len(whole_game(game)) for game in games)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(steps),
        sampler=SliceSampler(slice_len=STACK + 1, traj_key="episode_ids", cache_values=True),
        batch_size=BATCH * (STACK + 1),
    )
    for game in map(whole_game, games):
        kept = {name: game[name] for name in ("observations", "actions", "rewards", "episode_ids")}
        buffer.extend(TensorDict(kept, batch_size=len(game)))
    return buffer.sample


def from_d3rlpy(games: list[int]) -> Callable[[], object]:
    episodes = [
        Episode(
            game.observations[:, 0].permute(0, 3, 1, 2).contiguous().numpy(),
            game.actions[:, None].numpy(),
            game.rewards[:, None].numpy(),
            True,
        )
        for game in map(whole_game, games)
    ]
    buffer = ReplayBuffer(InfiniteBuffer(), FrameStackTransitionPicker(STACK), episodes=episodes)
    return lambda: buffer.sample_transition_batch(BATCH)


torch.set_num_threads(1)
answers, sys.stdout = sys.stdout, sys.stderr
if way == "d3rlpy":
    from d3rlpy.dataset import Episode, FrameStackTransitionPicker, InfiniteBuffer, ReplayBuffer
elif way == "TorchRL":
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

first = make_transitions(data, config="light", batch_size=1)
next(iter(first))  # Compiled code counts as an import.
before = psutil.Process().memory_info().rss
make = {"ours": ours, "TorchRL": from_torchrl, "d3rlpy": from_d3rlpy}[way]
draw = make(first.episode_ids[: int(count)])
for _ in sys.stdin:
    batch = draw()
    print(psutil.Process().memory_info().rss - before, file=answers, flush=True)
