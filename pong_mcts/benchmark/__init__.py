"""The benchmark: its tasks, the scores of runs on them, and their comparison."""
