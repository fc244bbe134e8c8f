from pong_mcts.dataset.write.build import open_draft  # noqa: F401  # moved
