"""The contract, for every op on every backend. A row added to `swiglu.kernels.backends.BACKENDS` joins by itself."""
