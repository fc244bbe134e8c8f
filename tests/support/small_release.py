"""The beginnings of some of the release's games, as a release of their own."""

from dataclasses import replace

from pong_mcts.dataset.configs import bundled_games
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import SearchRecord
from pong_mcts.ops.png import encode_png

STEPS = 150
GAMES = {"default": 2, "mixed": 1, "medium": 2, "replay": 2}


def cut(log):
    game, search, updates = Pong(log.plan.start), log.search, log.created_at_steps
    score = sum(game.step(action).reward for action in log.actions[:STEPS].tolist())
    lengths = search.path_lengths[:STEPS]
    paths = search.path_actions[: lengths.sum()]
    return replace(
        log,
        actions=log.actions[:STEPS],
        behaviour_logprobs=log.behaviour_logprobs[:STEPS],
        score=score,
        checksum=game.checksum,
        final_frame=encode_png(game.observation()),
        search=SearchRecord(
            search.visit_counts[:STEPS], search.root_values[:STEPS], lengths, paths
        ),
        created_at_steps=None if updates is None else updates[:STEPS],
    )


def small_release():
    return [cut(log) for config, count in GAMES.items() for log in bundled_games([config], count)]
