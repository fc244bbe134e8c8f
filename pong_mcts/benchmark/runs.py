from pong_mcts.run.run import keep_score  # noqa: F401  # moved
