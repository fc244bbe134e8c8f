from pong_mcts.train.stage import STATE_FILE  # noqa: F401  # moved
