from pong_mcts.nets.checkpoint import read_tensors, write_tensors  # noqa: F401  # moved
