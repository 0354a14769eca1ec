"""GEMMs on Hopper, with the activation as their epilogue. Read the files in this order:

- `tiles.py`: the tile sizes.
- `scheduler.py`: which thread block computes which tile.
- `pipeline.py`: the ring of stages between the warp that loads and those that multiply.
- `mainloop.py`: what the producer and the consumers do.
- `kernel.py`: shared memory, the warps' roles, and the launch.
- `staging.py`: from the accumulator's layout to that of memory.
- `epilogue.py`: the gate-up GEMM's epilogue, for 16 bits and FP8 alike.
- `gate_up.py` and `down_backward.py`: the two GEMMs, and their planners.
"""
