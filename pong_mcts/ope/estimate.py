from pong_mcts.ope.estimators import estimate  # noqa: F401  # moved
