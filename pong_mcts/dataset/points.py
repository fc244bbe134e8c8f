from pong_mcts.game.points import BOARD_ROWS  # noqa: F401  # moved
from pong_mcts.game.points import find_points  # noqa: F401  # moved
from pong_mcts.game.points import is_unshaped  # noqa: F401  # moved
from pong_mcts.game.points import points_of_single_steps  # noqa: F401  # moved
from pong_mcts.game.points import read_scoreboards as scoreboard_hashes  # noqa: F401  # moved
