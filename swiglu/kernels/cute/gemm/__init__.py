"""Products on Hopper, with the activation as their epilogue. Read the files in this order:

- `tiles.py`: the sizes, and which to take.
- `scheduler.py`: which block computes which tile.
- `pipeline.py`: the ring of stages between the warp that loads and those that multiply.
- `mainloop.py`: what the producer and the consumers do.
- `kernel.py`: shared memory, the warps' roles, and the launch.
- `staging.py`: from the accumulator's layout to that of memory.
- `gate_up.py`, `down_backward.py` and `flex_gate_up.py`: the epilogues, and their launchers.
"""
