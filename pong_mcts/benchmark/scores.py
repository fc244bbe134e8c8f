from pong_mcts.run.scores import MAX_RETURN, Score, Trial, read_score  # noqa: F401  # moved
