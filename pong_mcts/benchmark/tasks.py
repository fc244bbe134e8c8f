from pong_mcts.benchmark.grid import describe_tasks  # noqa: F401  # moved
