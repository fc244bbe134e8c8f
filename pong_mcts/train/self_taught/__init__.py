"""An agent that teaches itself by search, from pixels and rewards alone."""
