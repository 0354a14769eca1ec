"""y = act(gate) · (up + up_offset) and its gradients, which move 6 and 10 bytes an element in bfloat16.

`kernels/walk.py` cuts the tensors into vectors. Only a vector's width and the number of dimensions are compiled in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels import walk
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated, gated_backward
from swiglu.kernels.cute.launch import Launcher, Plan, named

THREADS = 128
ELEMENTS_A_THREAD = 4  # or one vector, if that is more


@named("swiglu_cute_forward")
@cute.kernel
def forward_kernel(count: Any, views: Any, each: Constexpr, activation: Constexpr) -> None:
    gate, up, y = views
    mine = my_vectors(count, each)
    loaded = [vectors.load_pair(gate, up, vectors.clamp(index, count)) for index in mine]
    for i in range_constexpr(each):
        if mine[i] < count:
            vectors.store(y, mine[i], gated(*vectors.gate_and_up(loaded[i]), activation))


@named("swiglu_cute_backward")
@cute.kernel
def backward_kernel(count: Any, views: Any, each: Constexpr, activation: Constexpr) -> None:
    dy, gate, up, d_gate, d_up, y = views
    mine = my_vectors(count, each)
    clamped = [vectors.clamp(index, count) for index in mine]
    dys, loaded = [vectors.load(dy, at) for at in clamped], [vectors.load_pair(gate, up, at) for at in clamped]
    for i in range_constexpr(each):
        if mine[i] < count:
            results = gated_backward(dys[i].to(Float32), *vectors.gate_and_up(loaded[i]), activation)
            vectors.store_gate_up(d_gate, d_up, mine[i], results[0], results[1])
            vectors.store(y, mine[i], results[2])


def my_vectors(count: Any, each: int) -> list[Any]:
    """The numbers of this thread's vectors, in `count`'s type. Neighbouring threads get neighbouring vectors."""
    first = count.dtype(cute.arch.block_idx()[0]) * (each * THREADS) + cute.arch.thread_idx()[0]
    return [first + i * THREADS for i in range(each)]


class Form(NamedTuple):
    """What is compiled in."""

    backward: bool
    activation: Activation
    lanes: int
    rank: int
    wide: bool  # the vectors' numbers need 64 bits
    kinds: tuple[str | None, ...]  # of each view: "dense", "pairs" or "strided"


def host(stream: Any, dtype: Any, addresses: Sequence[Int64], numbers: Sequence[Int64], form: Form) -> None:
    """Rebuilds the views from the numbers that `plan` lists, and launches."""
    given = iter(numbers)
    count, *sizes = ((Int64 if form.wide else Int32)(next(given)) for _ in range(form.rank))
    views: list[Tensor | None] = []
    for address, kind in zip(addresses, form.kinds, strict=True):
        if kind is None:
            views.append(None)
        else:
            gap, *strides = (next(given) for _ in range(1 + form.rank))
            lanes = (2, form.lanes) if kind == "pairs" else form.lanes
            views.append(
                vectors.view(dtype, address, lanes, (*sizes, count), strides, gap if kind == "strided" else None)
            )
    each = max(1, ELEMENTS_A_THREAD // form.lanes)
    kernel = (backward_kernel if form.backward else forward_kernel)(count, tuple(views), each, form.activation)
    kernel.launch(grid=[Int32((count - 1) // (each * THREADS) + 1), 1, 1], block=[THREADS, 1, 1], stream=stream)


def plan(
    views: Sequence[torch.Tensor | None], first_output: int, pairs: list[int], activation: Activation
) -> Plan | None:
    order = next(output for output in views[first_output:] if output is not None)
    if order.numel() == 0:
        return None
    w = walk.over(views, order, pairs)
    kinds = [None if s is None else "dense" if s[0] == 1 else "strided" for s in w.strides]
    for i in pairs if w.paired else ():
        kinds[i : i + 2] = "pairs", None
    sizes = w.sizes or ()
    numbers = [w.count, *sizes, *(n for s, kind in zip(w.strides, kinds, strict=True) if s and kind for n in s)]
    return Plan(
        host, Form(len(views) > 3, activation, w.lanes, len(sizes) + 1, w.count >= 2**30, tuple(kinds)), numbers
    )


def forward(layout: str | None, activation: Activation) -> Callable[..., bool]:
    pairs = [0] if layout == "interleaved" else []
    return Launcher(lambda *views: plan(views, 2, pairs, activation), layout, pairs={0: -1})


def backward(layout: str | None, activation: Activation) -> Callable[..., bool]:
    pairs = [1, 3] if layout == "interleaved" else []
    return Launcher(lambda *views: plan(views, 3, pairs, activation), layout, pairs={1: -1, 3: -1})
