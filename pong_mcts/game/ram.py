from pong_mcts.game.objects import RAM_FACTS  # noqa: F401  # moved
from pong_mcts.game.objects import read_ram  # noqa: F401  # moved
