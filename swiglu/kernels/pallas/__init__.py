"""Pallas kernels: `tpu/` for TPUs and the interpreter, `gpu.py` for Hopper, and plain JAX versions in `xla.py`."""
