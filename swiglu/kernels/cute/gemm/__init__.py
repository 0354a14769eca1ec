"""GEMMs on Hopper, with the activation as their epilogue. Read the files in this order:

- `tiles.py`: the tile sizes.
- `scheduler.py`: which thread block computes which tile.
- `pipeline.py`: the ring of stages between the warp that loads and those that multiply.
- `mainloop.py`: what the producer and the consumers do.
- `loaders.py`: how the producer fills a stage.
- `kernel.py`: shared memory, the warps' roles, and the launch.
- `staging.py`: from the accumulator's layout to that of memory.
- `epilogue.py`: the gate-up GEMM's epilogue, for 16 bits and FP8 alike.
- `gate_up.py` and `down_backward.py`: the two dense GEMMs, and their planners.

The experts' grouped GEMMs plug these parts into the same loop:

- `grouped_scheduler.py` and `grouped_tiles.py`: two more schedulers, and their tile sizes.
- `gather.py`: the loader for scattered rows.
- `plain.py`: the epilogue that only stores.
- `grouped.py` and `grouped_wgrad.py`: the GEMMs, and their planners.

The GEMMs on quantised weights are in `../weight_only/`, but for the down projection's fused backward:

- `decoder.py`: the loader that decodes Wᵀ into the stages.
"""
