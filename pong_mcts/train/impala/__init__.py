"""IMPALA: the learner, and its offline and online loops."""
