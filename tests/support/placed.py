"""A network that refuses to play anywhere but on one device, and a method that trains it."""

import torch
from tracker import Elsewhere


class Placed(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.gain, self.device = torch.nn.Parameter(torch.zeros(())), device

    def forward(self, stacks):
        # Our own trial calls show it blank frames or noise, which have no court.
        if int(stacks[0, -1, 50, 30, 0]) == 144 and int(stacks[0, -1, 50, 30, 1]) == 72:
            assert str(stacks.device) == self.device, f"It played on {stacks.device}."
        return stacks[:, -1, 0, :6, 0].float() * self.gain


class Placing(Elsewhere):
    plays_on: str

    def network(self, own):
        return Placed(self.plays_on)
