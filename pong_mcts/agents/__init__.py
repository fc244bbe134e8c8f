"""Players: the expert, a trained policy and random play."""
