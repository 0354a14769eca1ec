"""Forward and dgrad on quantised weights on Hopper, from one token to a long prefill.

They compute W·xᵀ. The weights are then the left operand, which the tensor cores take from registers, so they are
decoded there and never stored. And tokens come in 8s, not in 64s. Read the files in this order:

- `tiles.py`: the tile sizes, and which one a shape gets.
- `schedulers.py`: which thread block multiplies which tokens and weights.
- `block.py`: what is compiled in, and what a thread block knows.
- `loads.py` and `scales.py`: how x, the codes and the scales reach it.
- `few_tokens.py` and `many_tokens.py`: the loop along K, with `mma.sync` and with wgmma.
- `transposed.py`: how the second of those decodes Wᵀ, for dgrad.
- `adapter.py` and `epilogue.py`: what is added to the accumulator, and how it becomes the output.
- `kernel.py`: these parts in their order, and the launch.
- `host.py` and `planners.py`: the dense, grouped and unsorted GEMMs that this kernel serves.
"""
