"""Runs, their scores, and the public functions that make an agent or a run."""
