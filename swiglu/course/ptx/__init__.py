"""Runs PTX on the CPU: whole CuTe kernels, and the inline assembly of Triton and Pallas kernels."""
