"""Flexpoint FP8, on the torch and Triton backends."""
