"""An agent that teaches itself by search, from its own games and with no teacher."""
