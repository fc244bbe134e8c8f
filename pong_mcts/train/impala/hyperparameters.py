from pong_mcts.train.impala.learner import ImpalaLearnerHyperparameters  # noqa: F401  # moved
