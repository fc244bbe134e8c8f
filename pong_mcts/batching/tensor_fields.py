from pong_mcts.batching.batch import TensorFields  # noqa: F401  # moved
