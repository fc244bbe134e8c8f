from pong_mcts.dataset.write.build import cached_release, describe_release  # noqa: F401  # moved
