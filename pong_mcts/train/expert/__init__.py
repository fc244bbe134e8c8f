"""Training the expert: a teacher that reads RAM, then a world model that sees pixels."""
