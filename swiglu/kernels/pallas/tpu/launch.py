"""What the TPU kernels share: the `pallas_call`, and the interleaving and deinterleaving of blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from swiglu.kernels.pallas.tpu import chip

# An operand is an array and its BlockSpec. For an output, only the array's shape and dtype are used.
Operand = tuple[Any, pl.BlockSpec]


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    semantics: tuple[Any, ...],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    interpret: Any,
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Runs `kernel(*input_refs, *output_refs, *scratch_refs)`. An operand that is None has None for its ref."""

    def body(*refs: Any) -> None:
        remaining = iter(refs)
        kernel(*(None if x is None else next(remaining) for x, _ in (*inputs, *outputs)), *remaining)

    def stored(dtype: Any) -> Any:
        return jnp.float32 if dtype == jnp.float16 else dtype  # A TPU has no float16, so XLA casts around the kernel.

    ins, outs = ([(x, spec) for x, spec in operands if x is not None] for operands in (inputs, outputs))
    results = pl.pallas_call(
        body,
        grid=grid,
        in_specs=[spec for _, spec in ins],
        out_specs=[spec for _, spec in outs],
        out_shape=[jax.ShapeDtypeStruct(x.shape, stored(x.dtype)) for x, _ in outs],
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=chip.vmem_budget()),
        interpret=interpret,
        name=kernel.__name__,
    )(*(x.astype(stored(x.dtype)) for x, _ in ins))
    return [result.astype(x.dtype) for result, (x, _) in zip(results, outs, strict=True)]


def itemsize(x: Array) -> int:
    """Returns the bytes per element inside a kernel, where float16 has been upcast to float32."""
    return 2 if x.dtype == jnp.bfloat16 else 4


def deinterleave(block: Array) -> tuple[Array, Array]:
    """Returns a float32 block's even and odd columns. A TPU cannot stride over lanes, so it is transposed first."""
    pairs = block.T.reshape(-1, 2, block.shape[0])
    return pairs[:, 0].T, pairs[:, 1].T


def interleave(even: Array, odd: Array) -> Array:
    return jnp.concatenate((even.T[:, None], odd.T[:, None]), 1).reshape(-1, even.shape[0]).T
