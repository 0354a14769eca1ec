"""The Triton kernels behind `swiglu.experts`. `kernels/grouped.py` describes their operands.

- `sort.py`: from each token's choices to each expert's rows.
- `gate_up.py`, `linear.py` and `down_backward.py`: the grouped GEMMs, made of the parts in `../gemm/`.
- `wgrad.py`: the grouped GEMM whose K runs over an expert's rows.
- `combine.py`: from the rows back to the tokens.
- `decode.py`: the whole layer for a few tokens, without a sort.
- `weights_gradient.py` and `bias_gradient.py`: the sums along a row, and down a group.
"""
