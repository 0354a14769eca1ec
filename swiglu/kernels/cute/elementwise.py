"""y = act(gate) · (up + up_offset) and its gradients, which move 6 and 10 bytes per element in bfloat16.

`kernels/indexing.py` cuts the tensors into vectors. Only a vector's width and the number of dimensions are compiled in.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, Uint64, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels import indexing
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated, gated_backward
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers, named
from swiglu.kernels.interface import Activate, ActivateBackward, Launch, Options, Plan, nothing_to_do, takes
from swiglu.operands import unpacked

THREADS = 128
ELEMENTS_PER_THREAD = 4  # A thread takes one whole vector if that is more.
RESIDENT_THREADS = 2**18  # An H100 holds about this many at once. Fewer vectors are done soonest with one per thread.

FORWARD_VIEWS = "gate", "up", "y"
BACKWARD_VIEWS = "dy", "gate", "up", "d_gate", "d_up", "y"


def forward_vectors(views: Any, coordinates: list[Any], activation: Activation) -> None:
    gate, up, y = views
    loaded = [vectors.load_pair(gate, up, at) for at in coordinates]
    for at, pair in zip(coordinates, loaded, strict=True):
        vectors.store(y, at, gated(*vectors.gate_and_up(pair), activation))


def backward_vectors(views: Any, coordinates: list[Any], activation: Activation) -> None:
    dy, gate, up, d_gate, d_up, y = views
    loaded = [(vectors.load(dy, at), vectors.load_pair(gate, up, at)) for at in coordinates]
    for at, (dys, pair) in zip(coordinates, loaded, strict=True):
        d_gates, d_ups, ys = gated_backward(dys.to(Float32), *vectors.gate_and_up(pair), activation)
        vectors.store_gate_up(d_gate, d_up, at, d_gates, d_ups)
        vectors.store(y, at, ys)


@cute.kernel
def kernel(count: Any, sizes: Any, views: Any, body: Constexpr, each: Constexpr, activation: Constexpr) -> None:
    """Runs `body` on `each` vectors per thread. Neighbouring threads get neighbouring vectors."""
    first = count.dtype(cute.arch.block_idx()[0]) * (each * THREADS) + count.dtype(cute.arch.thread_idx()[0])
    mine = [first + i * THREADS for i in range(each)]
    if mine[-1] < count:  # With no branch among them, a thread's loads are all in flight together.
        body(views, [coordinate(index, sizes) for index in mine], activation)
    else:
        for i in range_constexpr(each - 1):
            if mine[i] < count:
                body(views, [coordinate(mine[i], sizes)], activation)


def coordinate(index: Any, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """A vector's coordinate. CuTe would work it out from the index, but with signed divisions, which take longer."""
    if not sizes:
        return (index,)
    outer = index // sizes[0]
    return index - outer * sizes[0], *coordinate(outer, sizes[1:])


class Config(NamedTuple):
    """What is compiled in."""

    backward: bool
    activation: Activation | None
    lanes: int
    vectors_per_thread: int
    rank: int
    int64: bool  # Offsets need 64 bits.
    kinds: tuple[tuple[str, str], ...]  # Each view's name, and whether it is "dense", "pairs" or "strided".


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: Config) -> None:
    signed, unsigned = (Int64, Uint64) if config.int64 else (Int32, Uint32)
    count, sizes = signed(numbers["count"]), [signed(numbers[f"size {dim}"]) for dim in range(config.rank - 1)]

    def view(name: str, kind: str) -> Tensor:
        dtype, address = arguments[name]
        gap, *strides = (signed(numbers[f"{name} stride {dim}"]) for dim in range(1 + config.rank))
        if kind == "strided":
            return vectors.view(dtype, address, config.lanes, (*sizes, count), strides, gap)
        lanes = (2, config.lanes) if kind == "pairs" else config.lanes
        return vectors.view(dtype, address, lanes, (*sizes, count), (cute.size(lanes), *strides[1:]))

    by_name = {name: view(name, kind) for name, kind in config.kinds}
    views = tuple(map(by_name.get, BACKWARD_VIEWS if config.backward else FORWARD_VIEWS))
    name, body = ("backward", backward_vectors) if config.backward else ("forward", forward_vectors)
    each = config.vectors_per_thread
    call = named(f"swiglu_cute_{name}", kernel)(
        unsigned(count), tuple(map(unsigned, sizes)), views, body, each, config.activation
    )
    call.launch(grid=[Int32((count - 1) // (each * THREADS) + 1), 1, 1], block=[THREADS, 1, 1], stream=stream)


@takes(*FORWARD_VIEWS)
def plan_forward(operands: Activate, options: Options) -> Plan[Activate]:
    return _plan(operands, options, order=operands.y)


@takes(*BACKWARD_VIEWS)
def plan_backward(operands: ActivateBackward, options: Options) -> Plan[ActivateBackward]:
    return _plan(operands, options, order=unpacked(operands, options.layout).first_output)


def _plan(operands: Activate | ActivateBackward, options: Options, order: torch.Tensor) -> Launch[Any]:
    if order.numel() == 0:
        return nothing_to_do
    index = indexing.plan(unpacked(operands, options.layout)._asdict(), order, options.layout)
    kinds = {name: "dense" if strides[0] == 1 else "strided" for name, strides in index.strides.items()}
    for gate, up in indexing.PAIRS.items():
        if index.paired and gate in kinds:
            kinds[gate] = "pairs"
            del kinds[up]
    sizes = index.sizes or ()
    numbers = {"count": index.count} | {f"size {dim}": size for dim, size in enumerate(sizes)}
    numbers |= {f"{name} stride {dim}": stride for name in kinds for dim, stride in enumerate(index.strides[name])}
    each = 1 if index.count <= RESIDENT_THREADS else max(1, ELEMENTS_PER_THREAD // index.lanes)
    backward, rank = isinstance(operands, ActivateBackward), len(sizes) + 1
    config = Config(backward, options.activation, index.lanes, each, rank, index.int64, tuple(kinds.items()))
    return CuteLauncher(host, config, operands, options.layout, numbers)
