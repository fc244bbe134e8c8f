from pong_mcts.analysis.trees import SearchTree  # noqa: F401  # moved
from pong_mcts.analysis.trees import search_tree  # noqa: F401  # moved
from pong_mcts.analysis.trees import searcher_of  # noqa: F401  # moved
