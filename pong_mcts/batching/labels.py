from pong_mcts.batching.batch import DataLabels  # noqa: F401  # moved
