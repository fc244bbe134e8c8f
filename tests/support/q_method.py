"""A user's method with a network, an optimiser and an agent of its own."""

from copy import deepcopy
from functools import partial

import torch
from torch import nn

import pong_mcts


class Rows(nn.Linear):
    def __init__(self):
        super().__init__(96, 6)

    def forward(self, stacks):
        return super().forward(stacks[:, -1, :, :, 1].float().mean(2) / 255)


class QLearner(pong_mcts.Method):
    shifts: tuple[int, ...] = (0,)
    step_size: float = 0.01

    def loader(self):
        return partial(pong_mcts.make_transitions, batch_size=self.batch)

    def network(self, own):
        online = Rows()
        return nn.ModuleDict({"online": online, "target": deepcopy(online).requires_grad_(False)})

    def optimiser(self, network):
        return torch.optim.Adam(network.online.parameters(), self.step_size, fused=True)

    def losses(self, network, batch, step):
        target = batch.rewards + batch.discounts * network.target(batch.next_observations).amax(1)
        q = network.online(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        return {"td": pong_mcts.Term((q - target).square().mean(), len(batch))}

    def after_update(self, network):
        for target, online in zip(
            network.target.parameters(), network.online.parameters(), strict=True
        ):
            target.data.copy_(0.5 * (target.data + online.data))

    def agent(self, network):
        def play(stacks):
            return (network.target(torch.from_numpy(stacks)).argmax(1) + sum(self.shifts)) % 6

        return pong_mcts.load_agent(play, frame_stack=4, batched=True)
