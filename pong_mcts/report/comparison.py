from pong_mcts.benchmark.formats import (
    TUNED_PRIOR,  # noqa: F401  # moved
    aligned,  # noqa: F401  # moved
    as_latex,  # noqa: F401  # moved
    as_markdown,  # noqa: F401  # moved
    as_text,  # noqa: F401  # moved
    check_plot_path,  # noqa: F401  # moved
    write_plot,  # noqa: F401  # moved
)
