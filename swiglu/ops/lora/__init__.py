"""`mlp` and `experts` with adapters. `pack.py` makes the factors, and the other two hand them to the usual nodes."""
