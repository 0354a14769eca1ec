"""The GEMMs in Triton, with the activation as their epilogue. Read the files in this order:

- `tiles.py`: the tile sizes, and which one a shape gets.
- `scheduler.py`: which program computes which tile.
- `mainloop.py`: the loop along K, with TMA loads or with pointer loads.
- `mxfp4.py`: how that loop loads and decodes four-bit weights.
- `epilogue.py`: the steps that follow it.
- `gate_up.py` and `down_backward.py`: the two fused kernels, and their planners.
- `linear.py`: a plain GEMM, for the weights that cuBLAS cannot read.
- `planning.py`: what its planner shares with those of the grouped GEMMs.

The grouped GEMMs in `../experts/` are made of the same parts.
"""
