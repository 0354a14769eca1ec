"""The kernels around an adapter. Its steps within the large GEMMs are in `gemm/mainloop.py`."""
