from pong_mcts.analysis.label import label  # noqa: F401  # moved
