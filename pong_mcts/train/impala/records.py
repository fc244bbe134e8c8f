from pong_mcts.train.impala.actor import fragment_of, record_of  # noqa: F401  # moved
