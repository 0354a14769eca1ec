"""Runs the notebooks for `python -m swiglu.course`, to refresh their outputs and records."""
