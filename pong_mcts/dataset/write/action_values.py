from pong_mcts.analysis.action_values import ActionValues  # noqa: F401  # moved
from pong_mcts.analysis.action_values import true_action_values  # noqa: F401  # moved
