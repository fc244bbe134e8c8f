from pong_mcts.run.collect import EPSILON, collect  # noqa: F401  # moved
