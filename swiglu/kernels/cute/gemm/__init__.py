"""Products on Hopper, with the activation as their epilogue. Read the files in this order:

- `tiles.py`: the sizes, and which to take.
- `scheduler.py`: which block computes which tile.
- `pipeline.py`: the ring of buffers between the warp that loads and those that multiply.
- `mainloop.py`: the kernel.
- `staging.py`: from the accumulator's layout to that of memory.
- `gate_up.py` and `down_backward.py`: the two epilogues, and their launchers.
"""
