"""MXFP4 weights: the format, the kernels that decode it, and the contract."""
