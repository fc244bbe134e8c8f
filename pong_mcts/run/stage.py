from pong_mcts.train.stage import Curve, Stage  # noqa: F401  # moved
