"""A model of Pong that is learned from logged games, for the method `dyna` and for `ope`."""
