from pong_mcts.run.push import push_policy  # noqa: F401  # moved
