"""`train expert` in seconds: one game a player, and no worker process to start."""

import pickle
from contextlib import nullcontext

from pong_mcts.train import expert, teacher


def sent(value):
    return pickle.loads(pickle.dumps(value))


class InThisProcess(nullcontext):
    def __init__(self, factory, *args):
        super().__init__(self)
        self.work = sent(factory)(*sent(args))

    def submit(self, *args):
        answer = sent(self.work(*sent(args)))
        self.result = lambda: answer


def shrink_the_expert(patch):
    for module in (expert, teacher):
        patch(module, "Remote", InThisProcess)
    for name, value in {"GAMES_PER_WORKER": 1, "ROLLOUT": 4}.items():
        patch(teacher, name, value)
    for name, value in {"GAMES": 1, "FRAGMENT": 10, "_EPSILONS": expert._EPSILONS[:1]}.items():
        patch(expert, name, value)
