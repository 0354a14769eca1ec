"""`mlp` and `experts` with adapters.

`pack.py` makes the factors. `gate_up.py` is the MLP's first node, and `experts_gate_up.py` is the experts'.
"""
