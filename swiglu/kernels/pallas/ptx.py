"""Inline PTX for Pallas kernels on Mosaic GPU.

A Mosaic GPU array lives in the registers of 128 threads, as its layout says, and each register is a short vector.
`plgpu.inline_mgpu` hands those registers to a function that runs when the kernel is lowered, and emits MLIR.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector


def map_registers(emit: Callable[..., ir.Value], *arrays: Array, layout: Any, result: plgpu.ShapeDtypeStruct) -> Array:
    """Returns the floating-point array made by calling `emit` on the corresponding registers of `arrays`."""

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)
    def inline(_: object, *fragments: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.empty_like(fragments[0].registers)
        for i in np.ndindex(registers.shape):
            registers[i] = emit(*(fragment.registers[i] for fragment in fragments))
        return mgpu.FragmentedArray(_registers=registers, _layout=result.layout.to_mgpu(), _is_signed=None)

    return inline(*arrays)


def elementwise_asm(asm: str, constraints: str, *arrays: Array, layout: Any, pack: int = 1) -> Array:
    """Runs PTX on every element of floating-point arrays that share a shape and dtype. The result shares them too.

    Args:
        asm: The instructions, with `$0` for the result and `$1`, `$2`… for the arrays.
        constraints: Each operand's register class: `f` for float32, `h` for 16 bits, `r` for 32, as in `"=f,f"`.
        layout: The arrays' `plgpu.Layout`.
        pack: How many neighbouring elements share an operand: 2 for the `f16x2` and `bf16x2` instructions.
    """
    first = arrays[0]
    if not jnp.issubdtype(first.dtype, jnp.floating) or any(x.dtype != first.dtype for x in arrays):
        raise TypeError(f"the arrays must have one floating-point dtype, but are {[x.dtype.name for x in arrays]}")
    # LLVM does not check the constraints against the operands, and may end the process on a mismatch.
    kinds, bits = constraints.removeprefix("=").split(","), 8 * first.dtype.itemsize * pack
    fitting = {16: ("h",), 32: ("r", "f")}.get(bits, ())
    if not constraints.startswith("=") or len(kinds) != 1 + len(arrays) or any(k not in fitting for k in kinds):
        raise ValueError(
            f"constraints {constraints!r} do not fit a result and {len(arrays)} operands of {bits} bits each: expected "
            "'=' and then a letter for each, with commas between: 'h' for 16 bits, 'r' or 'f' for 32"
        )

    def emit(*registers: ir.Value) -> ir.Value:
        whole = ir.VectorType(registers[0].type)
        if whole.shape[0] % pack:
            raise ValueError(f"pack={pack} does not divide the layout's vectors of {whole.shape[0]}")
        result_type, *types = (ir.F32Type.get() if k == "f" else ir.IntegerType.get_signless(bits) for k in kinds)
        count = whole.shape[0] // pack
        words = [vector.bitcast(ir.VectorType.get([count], t), r) for t, r in zip(types, registers, strict=True)]
        results = [
            llvm.inline_asm(result_type, [vector.extract(word, [], [i]) for word in words], asm, constraints)
            for i in range(count)
        ]
        return vector.bitcast(whole, vector.from_elements(ir.VectorType.get([count], result_type), results))

    return map_registers(emit, *arrays, layout=layout, result=plgpu.ShapeDtypeStruct(first.shape, first.dtype, layout))


def approx_tanh(x: Array, *, layout: Any) -> Array:
    """Returns the SFU's one-instruction tanh. 16-bit types go two at a time if the layout's vectors hold pairs."""
    if x.dtype == jnp.float32:
        return elementwise_asm("tanh.approx.f32 $0, $1;", "=f,f", x, layout=layout)
    if x.dtype not in (jnp.float16, jnp.bfloat16):
        raise TypeError(f"approx_tanh takes float32, float16 or bfloat16, but x is {x.dtype}")
    name, fragments = "f16" if x.dtype == jnp.float16 else "bf16", layout.to_mgpu()
    if (fragments.vec_size if isinstance(fragments, mgpu.WGStridedFragLayout) else fragments.vector_length) % 2:
        return elementwise_asm(f"tanh.approx.{name} $0, $1;", "=h,h", x, layout=layout)
    return elementwise_asm(f"tanh.approx.{name}x2 $0, $1;", "=r,r", x, layout=layout, pack=2)
