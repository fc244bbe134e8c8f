from pong_mcts.run.stage import Curve  # noqa: F401  # moved
