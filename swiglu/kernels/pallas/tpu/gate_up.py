"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu) on a TPU, as one GEMM on the MXU with the activation as its epilogue.

The grid runs in order, last axis fastest. That axis is the reduction, so a block's float32 accumulators can stay in
VMEM from its first step to its last, which applies the activation on the VPU. Only y is written to HBM, unless `keep`
asks for the two pre-activations as well.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from swiglu.activation import Activation
from swiglu.kernels.pallas import xla
from swiglu.kernels.pallas.activation import gated
from swiglu.kernels.pallas.tpu import blocks, chip
from swiglu.kernels.pallas.tpu.launch import Operand, deinterleave, itemsize, launch


def gate_up(
    x: Array,
    w: Array,
    w_up: Array | None,
    b: Array | None,
    b_up: Array | None,
    *,
    layout: str | None,
    activation: Activation,
    keep: bool,
    interpret: Any,
) -> list[Array]:
    if not interpret and (reason := chip.gemm_refusal(x.dtype)):
        raise RuntimeError(f"backend='pallas' cannot run the fused GEMM: {reason}")
    (tokens, hidden), width = x.shape, w.shape[0] // (2 if layout else 1)
    preferred = blocks.gemm_block(tokens, width, hidden, itemsize(x), layout)
    rows, columns, depth = blocks.fit_gemm(preferred, itemsize(x), 3 if keep else 1, chip.vmem_budget())

    def load(ref: Any) -> Array:
        if hidden % depth == 0:
            return ref[...]
        # Garbage past the end of the reduction would reach every sum. It may be NaN, so both factors are masked.
        inside = pl.program_id(2) * depth + lax.broadcasted_iota(jnp.int32, ref.shape, 1) < hidden
        return jnp.where(inside, ref[...].astype(jnp.float32), 0.0).astype(ref.dtype)

    def swiglu_gate_up(
        x_ref: Any,
        w_ref: Any,
        w_up_ref: Any,
        b_ref: Any,
        b_up_ref: Any,
        y_ref: Any,
        h_ref: Any,
        h_up_ref: Any,
        *accumulators: Any,
    ) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            for acc in accumulators:
                acc[...] = jnp.zeros_like(acc)

        x = load(x_ref)
        # By default a TPU would round float32 operands to bfloat16.
        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
        for acc, ref in zip(accumulators, (w_ref, w_up_ref), strict=False):
            acc[...] += lax.dot_general(x, load(ref), (((1,), (1,)), ((), ())), precision, jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _() -> None:
            gate, up = (
                deinterleave(accumulators[0][...]) if layout == "interleaved" else (acc[...] for acc in accumulators)
            )
            gate, up = (h if b is None else h + b[...].astype(jnp.float32) for h, b in ((gate, b_ref), (up, b_up_ref)))
            for ref, value in ((y_ref, gated(gate, up, activation)), (h_ref, gate), (h_up_ref, up)):
                if ref is not None:
                    ref[...] = value.astype(ref.dtype)

    weights: list[Operand]
    if layout in ("gate_up", "up_gate"):  # The packed weight is passed twice, with a BlockSpec for each half.
        weights = [
            (w.reshape(2, width, hidden), pl.BlockSpec((None, columns, depth), lambda i, j, k, half=half: (half, j, k)))
            for half in ((0, 1) if layout == "gate_up" else (1, 0))
        ]
    else:  # Separate weights make two matmuls per step, and an interleaved weight makes one of twice the width.
        spec = pl.BlockSpec((2 * columns if layout else columns, depth), lambda i, j, k: (j, k))
        weights = [(w, spec), (w_up, spec)]
    biases = xla.split(b, None, layout) if layout and b is not None else (b, b_up)
    y, y_spec = jax.ShapeDtypeStruct((tokens, width), x.dtype), pl.BlockSpec((rows, columns), lambda i, j, k: (i, j))
    return launch(
        swiglu_gate_up,
        grid=(pl.cdiv(tokens, rows), pl.cdiv(width, columns), pl.cdiv(hidden, depth)),
        semantics=("parallel", "parallel", "arbitrary"),
        inputs=[
            (x, pl.BlockSpec((rows, depth), lambda i, j, k: (i, k))),
            *weights,
            *((b if b is None else b[None], pl.BlockSpec((1, columns), lambda i, j, k: (0, j))) for b in biases),
        ],
        outputs=[(y, y_spec), *[(y if keep else None, y_spec)] * 2],
        scratch=[pltpu.VMEM((rows, spec.block_shape[-2]), jnp.float32) for w, spec in weights if w is not None],  # type: ignore
        interpret=interpret,
    )
