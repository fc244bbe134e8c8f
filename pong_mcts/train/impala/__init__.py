"""IMPALA's parts: the learner, the actor, and the queue that can stand between them."""
