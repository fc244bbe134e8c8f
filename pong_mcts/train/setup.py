from pong_mcts.run.fit import TABLE, Setup, unaliased  # noqa: F401  # moved
