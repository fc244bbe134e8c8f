from pong_mcts.dataset.configs import bundled_games  # noqa  # moved
from pong_mcts.dataset.configs import bundled_players  # noqa  # moved
from pong_mcts.dataset.configs import held_games  # noqa  # moved
from pong_mcts.dataset.configs import logs_files  # noqa  # moved
