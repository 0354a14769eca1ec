"""The grader of exercise 09.4. A Mosaic GPU kernel cannot run here, so its lowered instructions are followed."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from swiglu.course.grading.exercise import Wrong
from swiglu.course.ptx import inline
from swiglu.kernels.pallas.gpu import PARAMS

LANES, REGISTERS = 4, 2
VECTOR = jax.ShapeDtypeStruct((128 * LANES * REGISTERS,), jnp.float32)


def judge_divide(divide: Callable[..., Any]) -> None:
    _check_tracing(divide)
    a, b = np.linspace([1, 3], [2, -5], LANES * REGISTERS, dtype=np.float32).T
    try:
        got = jax.jit(lambda a, b: divide(a, b))(a, b)
    except NotImplementedError:
        raise Wrong("It traces, but it has no lowering for XLA: see `mlir.register_lowering`.") from None
    _compare("On the CPU", got, a, b)
    _compare("In a GPU kernel", _one_thread(_kernel(divide), a, b), a, b)


def _compare(where: str, got: Any, a: np.ndarray, b: np.ndarray) -> None:
    for i in np.flatnonzero(~np.isclose(got, a / b, rtol=1e-5))[:1]:
        cause = "\nLikely cause: the operands are swapped." * np.allclose(got, b / a, rtol=1e-5)
        raise Wrong(f"{where}, element {i} is {got[i]:.4g}, expected {a[i]:.4g} / {b[i]:.4g}.{cause}")


def _check_tracing(divide: Callable[..., Any]) -> None:
    def trace(*args: Any) -> Any:
        # The lambda is a new function, for which JAX has nothing cached.
        return jax.make_jaxpr(lambda a, b: divide(a, b))(*args)

    try:
        program = trace(VECTOR, VECTOR)
    except NotImplementedError:
        raise Wrong("It cannot be traced: the primitive has no abstract evaluation rule.") from None
    names = [equation.primitive.name for equation in program.eqns]
    if len(names) != 1 or hasattr(jax.lax, f"{names[0]}_p"):
        raise Wrong(f"Its jaxpr should hold your primitive and nothing else, but holds {names}.")
    if [(y.shape, y.dtype) for y in program.out_avals] != [(VECTOR.shape, VECTOR.dtype)]:
        raise Wrong(f"The result should have its operands' shape and dtype, but is {program.out_avals}.")
    half, short = jax.ShapeDtypeStruct(VECTOR.shape, jnp.bfloat16), jax.ShapeDtypeStruct((1,), jnp.float32)
    refused = {"two bfloat16 operands": (half, half), "a bfloat16 b": (VECTOR, half), "a bfloat16 a": (half, VECTOR)}
    for what, args in (refused | {"operands of different shapes": (VECTOR, short)}).items():
        try:
            trace(*args)
        except TypeError:
            continue
        raise Wrong(f"It accepts {what}, and should raise TypeError.")


def _kernel(divide: Callable[..., Any]) -> ir.Module:
    layout = plgpu.Layout.WG_STRIDED(VECTOR.shape, vec_size=LANES)

    def body(a_ref: Any, b_ref: Any, y_ref: Any) -> None:
        y_ref[...] = divide(*(plgpu.layout_cast(ref[...], layout) for ref in (a_ref, b_ref)))

    traced = jax.jit(plgpu.kernel(body, out_type=VECTOR, compiler_params=PARAMS)).trace(VECTOR, VECTOR)
    try:
        program: Any = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    except NotImplementedError:
        raise Wrong("Right on the CPU, but it has no lowering for Mosaic GPU: see `register_lowering_rule`.") from None
    (call,) = (op for op in _operations(program.operation) if op.name == "stablehlo.custom_call")
    context = program.context
    context.allow_unregistered_dialects = True  # The kernel is stored under names that no compiler pass knows.
    return ir.Module.parse(call.attributes["mhlo.backend_config"]["module"].value_bytes, context)


def _operations(operation: Any) -> Iterator[Any]:
    for child in (op.operation for region in operation.regions for block in region for op in block):
        yield child
        yield from _operations(child)


def _one_thread(kernel: ir.Module, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """What a thread stores if it loads these. Only what leads from the loads to the stores is run."""
    loads = iter(np.concatenate([a, b]).reshape(-1, LANES))
    values: dict[Any, Any] = {}
    stored, assembled = [], False
    for op in _operations(kernel.operation):
        name = op.name.removeprefix("stable_mosaic_gpu.")
        args: list[Any] = [values.get(x) for x in op.operands]
        if name == "vector.load":
            values[op.result] = next(loads, None)
        elif not args or args[0] is None:
            continue
        elif name == "vector.store":
            stored.append(args[0])
        elif name == "vector.extract":
            values[op.result] = args[0][list(op.attributes["static_position"])]
        elif name == "vector.from_elements":
            values[op.result] = np.concatenate(args)
        elif name == "llvm.inline_asm" and "div.approx" in (asm := op.attributes["asm_string"].value):
            values[op.result], assembled = np.empty_like(args[0]), True
            inline.run(asm, op.attributes["constraints"].value, args, [values[op.result]], 1)
        else:
            raise Wrong(f"In a GPU kernel it should lower to div.approx.ftz.f32 alone, but there is another {name}.")
    if not assembled or len(stored) != REGISTERS:
        raise Wrong("In a GPU kernel, the result does not come from div.approx.ftz.f32.")
    return np.concatenate(stored)
