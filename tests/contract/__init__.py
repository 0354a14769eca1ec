"""The contract, for every op on every back end. A row added to `swiglu.kernels.backends.BACKENDS` joins by itself."""
