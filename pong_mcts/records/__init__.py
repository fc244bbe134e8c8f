"""Play as conversations, and their queue in MongoDB."""
