"""Global memory as vectors, and how a thread loads and stores one.

A view has a thread-value layout, (lanes, vectors): `view[None, i]` is what one thread moves in one instruction. Its
second mode is hierarchical, with a size and a stride for each dimension that could not be merged.

Interleaved data is one view whose vectors hold gate-up pairs, ((2, lanes), vectors), and its up view is None.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int64, cute
from cutlass.cute import Tensor, TensorSSA


def pointer(dtype: Any, address: Int64, elements: int = 1) -> cute.Pointer:
    """A pointer to global memory that is known to be aligned to this many elements."""
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=elements * dtype.width // 8)


def view(
    dtype: Any, address: Int64, lanes: Any, sizes: Sequence[Any], strides: Sequence[Any], gap: Any = None
) -> Tensor:
    """`lanes` is a shape. They are neighbours, and every vector is aligned, unless `gap` gives their distance."""
    if gap is not None:
        layout = cute.make_layout((lanes, tuple(sizes)), stride=(gap, tuple(strides)))
        return cute.make_tensor(pointer(dtype, address), layout)
    # A copy is as wide as the layout proves to be safe, so the host's findings become part of the strides' types.
    width = cute.size(lanes)
    aligned = tuple(s if isinstance(s, int) else cute.assume(s, divby=width) for s in strides)
    layout = cute.make_layout((lanes, tuple(sizes)), stride=(cute.make_layout(lanes).stride, aligned))
    return cute.make_tensor(pointer(dtype, address, width), layout)


def clamp(at: Any, shape: Any) -> Any:
    """The nearest coordinate inside `shape`. Reading there needs no branch, so a thread's loads are all in flight."""
    return tuple(map(clamp, at, shape)) if isinstance(at, tuple) else cutlass.min(shape.dtype(at), shape - 1)


def load(source: Tensor, at: Any) -> TensorSSA:
    registers = cute.make_rmem_tensor(cute.size(source, mode=[0]), source.element_type)
    cute.autovec_copy(cute.coalesce(source[None, at]), registers)
    return registers.load()


def store(destination: Tensor | None, at: Any, values: TensorSSA) -> None:
    if destination is not None:
        registers = cute.make_rmem_tensor(cute.size(values.shape), destination.element_type)
        registers.store(values.to(destination.element_type))
        cute.autovec_copy(registers, cute.coalesce(destination[None, at]))


def load_pair(gate: Tensor, up: Tensor | None, at: Any) -> list[TensorSSA]:
    """A vector of gate and one of up, or one of both, as they lie in memory."""
    return [load(source, at) for source in (gate, up) if source is not None]


def gate_and_up(loaded: list[TensorSSA]) -> tuple[TensorSSA, TensorSSA]:
    """`load_pair`'s result as two float32 vectors. This is where a thread waits for the loads."""
    upcast = [values.to(Float32) for values in loaded]
    if len(upcast) == 2:
        return upcast[0], upcast[1]
    pairs = upcast[0].reshape((2, cute.size(upcast[0].shape) // 2))
    return pairs[0, None], pairs[1, None]


def store_gate_up(gate: Tensor | None, up: Tensor | None, at: Any, gates: TensorSSA, ups: TensorSSA) -> None:
    if gate is not None and cute.rank(gate.shape[0]) == 2:
        store(gate, at, interleave(gates, ups))
    else:
        store(gate, at, gates)
        store(up, at, ups)


def interleave(gates: TensorSSA, ups: TensorSSA) -> TensorSSA:
    pairs = cute.make_rmem_tensor((2, cute.size(gates.shape)), gates.dtype)
    pairs[0, None].store(gates)
    pairs[1, None].store(ups)
    return pairs.load().reshape(cute.size(pairs))
