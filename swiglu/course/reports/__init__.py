"""Compile reports: compiles a Triton kernel for a GPU that need not be present, and reads the PTX and SASS."""
