"""Collect the games of an agent of your own, and read them beside another dataset's.

python examples/own_games.py data my-games
pong-mcts eval examples/own_games.py:follow_the_ball
"""

import numpy as np
import typer

import pong_mcts

NOOP, UP, DOWN = 0, 2, 3


def follow_the_ball(frame: np.ndarray) -> np.ndarray:
    """The six actions' probabilities, from uint8 `[96, 96, 3]`. They become `behaviour_logprob`."""
    court = frame[17:88].astype(int)
    ball = np.nonzero(court[:, 14:82, 2] > 60)[0]  # Between the paddles, only the ball has blue.
    paddle = np.nonzero(court[:, 85, 1] > 120)[0]
    gap = ball.mean() - paddle.mean() if len(ball) and len(paddle) else 0
    probabilities = np.full(6, 0.02)
    probabilities[UP if gap < -3 else DOWN if gap > 3 else NOOP] = 0.9
    return probabilities


def main(data: str, out: str, episodes: int = 10) -> None:
    manifest = pong_mcts.collect(out, episodes, agent=follow_the_ball, epsilon=0)
    both = pong_mcts.make_transitions([data, out], config="light", batch_size=256)
    print(f"{len(both.episode_ids)} games in all; the new ones begin at id 1,000,000.")
    print("Mean return:", manifest["configs"]["light"]["splits"]["train"]["mean_return"])


if __name__ == "__main__":
    typer.run(main)
