from pong_mcts.train.impala.learner import Rollouts, impala_terms  # noqa: F401  # moved
