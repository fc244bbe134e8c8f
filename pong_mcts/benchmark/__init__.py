"""The benchmark: its tasks, the scores of runs on them, and their comparison."""

BENCHMARK_MARK, TUNING_MARK = ".benchmark", ".tuning"  # The files that mark their folders.
MAX_SEEDS = 100  # The benchmark trains with the seeds below this, and `tune` with the others.
