from pong_mcts.train.loop import MONITORING_OPTIONS, Monitoring  # noqa: F401  # moved
