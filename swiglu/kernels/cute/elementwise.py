"""y = act(gate) · (up + up_offset) and its gradients, which move 6 and 10 bytes an element in bfloat16.

`kernels/walk.py` cuts the tensors into vectors. Only a vector's width and the number of dimensions are compiled in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, Uint64, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels import walk
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated, gated_backward
from swiglu.kernels.cute.launch import Launcher, Plan, named

THREADS = 128
ELEMENTS_A_THREAD = 4  # or one vector, if that is more
RESIDENT_THREADS = 2**18  # about what an H100 holds at once. Fewer vectors than that are done soonest one to a thread


def forward_vectors(views: Any, places: list[Any], activation: Activation) -> None:
    gate, up, y = views
    loaded = [vectors.load_pair(gate, up, at) for at in places]
    for at, pair in zip(places, loaded, strict=True):
        vectors.store(y, at, gated(*vectors.gate_and_up(pair), activation))


def backward_vectors(views: Any, places: list[Any], activation: Activation) -> None:
    dy, gate, up, d_gate, d_up, y = views
    loaded = [(vectors.load(dy, at), vectors.load_pair(gate, up, at)) for at in places]
    for at, (dys, pair) in zip(places, loaded, strict=True):
        d_gates, d_ups, ys = gated_backward(dys.to(Float32), *vectors.gate_and_up(pair), activation)
        vectors.store_gate_up(d_gate, d_up, at, d_gates, d_ups)
        vectors.store(y, at, ys)


@cute.kernel
def kernel(count: Any, sizes: Any, views: Any, body: Constexpr, each: Constexpr, activation: Constexpr) -> None:
    """Runs `body` on `each` vectors a thread. Neighbouring threads get neighbouring vectors."""
    first = count.dtype(cute.arch.block_idx()[0]) * (each * THREADS) + count.dtype(cute.arch.thread_idx()[0])
    mine = [first + i * THREADS for i in range(each)]
    if mine[-1] < count:  # with no branch among them, a thread's loads all fly together
        body(views, [coordinate(index, sizes) for index in mine], activation)
    else:
        for i in range_constexpr(each - 1):
            if mine[i] < count:
                body(views, [coordinate(mine[i], sizes)], activation)


def coordinate(index: Any, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """A vector's place. CuTe would work it out from the index, but with signed divisions, which take longer."""
    if not sizes:
        return (index,)
    outer = index // sizes[0]
    return index - outer * sizes[0], *coordinate(outer, sizes[1:])


class Form(NamedTuple):
    """What is compiled in."""

    backward: bool
    activation: Activation
    lanes: int
    each: int  # vectors a thread
    rank: int
    wide: bool  # offsets need 64 bits
    kinds: tuple[str | None, ...]  # of each view: "dense", "pairs" or "strided"


def host(stream: Any, dtype: Any, addresses: Sequence[Int64], numbers: Sequence[Int64], form: Form) -> None:
    """Rebuilds the views from the numbers that `plan` lists, and launches."""
    signed, unsigned = (Int64, Uint64) if form.wide else (Int32, Uint32)
    given = map(signed, numbers)
    count, *sizes = (next(given) for _ in range(form.rank))

    def view(address: Int64, kind: str) -> Tensor:
        gap, *strides = (next(given) for _ in range(1 + form.rank))
        if kind == "strided":
            return vectors.view(dtype, address, form.lanes, (*sizes, count), strides, gap)
        lanes = (2, form.lanes) if kind == "pairs" else form.lanes
        return vectors.view(dtype, address, lanes, (*sizes, count), (cute.size(lanes), *strides[1:]))

    views = tuple(kind and view(address, kind) for address, kind in zip(addresses, form.kinds, strict=True))
    name, body = ("backward", backward_vectors) if form.backward else ("forward", forward_vectors)
    arguments = unsigned(count), tuple(map(unsigned, sizes)), views, body, form.each, form.activation
    blocks = Int32((count - 1) // (form.each * THREADS) + 1)
    named(f"swiglu_cute_{name}", kernel)(*arguments).launch(grid=[blocks, 1, 1], block=[THREADS, 1, 1], stream=stream)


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
    each = 1 if w.count <= RESIDENT_THREADS else max(1, ELEMENTS_A_THREAD // w.lanes)
    return Plan(host, Form(len(views) > 3, activation, w.lanes, each, len(sizes) + 1, w.wide, tuple(kinds)), numbers)


def forward(layout: str | None, activation: Activation) -> Callable[..., bool]:
    pairs = [0] if layout == "interleaved" else []
    return Launcher(lambda *views: plan(views, 2, pairs, activation), layout, pairs={0: -1})


def backward(layout: str | None, activation: Activation) -> Callable[..., bool]:
    pairs = [1, 3] if layout == "interleaved" else []
    return Launcher(lambda *views: plan(views, 3, pairs, activation), layout, pairs={1: -1, 3: -1})
