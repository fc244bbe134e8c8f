from pong_mcts.game.points import FoundGame as Game  # noqa: F401  # moved
from pong_mcts.game.points import UnreadableError  # noqa: F401  # moved
from pong_mcts.game.points import find_games  # noqa: F401  # moved
