"""Hand-written CPU kernels that stand in for torch's operations, and the means to compile them."""
