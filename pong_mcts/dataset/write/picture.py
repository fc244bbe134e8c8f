from pong_mcts.dataset.write.card import hidden_state_picture  # noqa: F401  # moved
