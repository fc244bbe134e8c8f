"""Past one machine: Ray, the ranks of `torchrun`, and MongoDB."""
