"""The MuZero learner, which offline MuZero and the self-taught agent share."""
