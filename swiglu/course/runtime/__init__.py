"""Finds and runs a reader's code: Triton's two modes, the worker process, and hooks into Triton's interpreter."""
