from pong_mcts.cli.options import (
    find_method_class,  # noqa: F401  # moved
    find_policy,  # noqa: F401  # moved
    names_code,  # noqa: F401  # moved
)
