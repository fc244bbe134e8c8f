"""Batched tree search over a model given as a callback."""
