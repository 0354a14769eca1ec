"""dy = d_out·Wd, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory. The epilogue still moves 10 bytes per element, which takes about as long as the GEMM at a K
of 1400, so here it matters most that the other warpgroup multiplies meanwhile. Each chunk of dy is read back from the
warp's buffer as whole vectors, and from there on the epilogue is the elementwise kernel.
"""

import functools
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.activation import Activation
from swiglu.kernels import costs
from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.activation import gated_backward
from swiglu.kernels.cute.gemm import kernel, matrices, staging, tiles
from swiglu.kernels.cute.gemm.mainloop import Gemm
from swiglu.kernels.cute.gemm.scheduler import TileCoordinate
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers
from swiglu.kernels.interface import DownBackward, Options, Plan, Refusal, takes
from swiglu.layout import are_dense, rows
from swiglu.operands import unpacked

WIDTH = 64  # A chunk and a piece of the weights have this many columns, which is 128 bytes.


class Config(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    lanes: int  # It is 8, or 4 if gate and up are interleaved, since 16 bytes then hold four pairs.


@cute.jit
def epilogue(
    config: Constexpr, accumulator: Tensor, coordinate: TileCoordinate, buffer: cute.Pointer, views: Any
) -> None:
    gate, up, d_gate, d_up, y = views
    across, chunks = config.tile.n // WIDTH, config.tile.n // WIDTH * config.tile.m // 64
    # Rounded as cuBLAS would round it, dy leaves half of the accumulator's registers to the loads.
    dy = cute.make_rmem_tensor(accumulator.shape, gate.element_type)
    dy.store(accumulator.load().to(gate.element_type))
    coming = fetch(gate, up, my_vectors(config, coordinate, Uint32(0)))
    # A loop, since six copies of its body would crowd the instruction cache. Only the choice of registers is unrolled.
    for c in cutlass.range(Uint32(chunks), unroll=1):
        here = coming
        if c + 1 < chunks:  # The next chunk's loads are in flight while this one is computed.
            coming = fetch(gate, up, my_vectors(config, coordinate, c + 1))
        cute.arch.sync_warp()
        for j in range_constexpr(chunks):
            if c == j:
                staging.write(buffer, staging.chunk(dy, j // across, j % across * WIDTH, WIDTH).load())
        cute.arch.sync_warp()
        box = staging.as_vectors(staging.box(buffer, gate.element_type, WIDTH), config.lanes)
        dys, mine = [vectors.load(box, at) for at in within(config.lanes)], my_vectors(config, coordinate, c)
        for i in range_constexpr(len(mine)):
            results = gated_backward(dys[i].to(Float32), *vectors.gate_and_up(here[i]), config.activation)
            # Store only the tile's own part, since in the overlap gradients may already have replaced gate and up.
            own = (mine[i][0] >= coordinate.own_column // config.lanes) & (mine[i][1] >= coordinate.own_row)
            if own & cute.elem_less(mine[i], gate.shape[1]):
                vectors.store_gate_up(d_gate, d_up, mine[i], results[0], results[1])
                vectors.store(y, mine[i], results[2])


def within(lanes: int) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) of each of this thread's vectors in its warp's rows of a chunk."""
    across, lane = WIDTH // lanes, staging.lane()
    return [(lane % across, first + lane // across) for first in range(0, staging.ROWS, 32 // across)]


def my_vectors(config: Config, coordinate: TileCoordinate, c: Uint32) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) in the whole matrix of each of this thread's vectors in a tile's c-th chunk."""
    across = config.tile.n // WIDTH
    row, column = coordinate.row + c // across * 64 + staging.first_row(), coordinate.column + c % across * WIDTH
    return [(column // config.lanes + vector, row + r) for vector, r in within(config.lanes)]


def fetch(gate: Tensor, up: Tensor | None, coordinates: list[Any]) -> list[Any]:
    return [vectors.load_pair(gate, up, vectors.clamp(at, gate.shape[1])) for at in coordinates]


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: Config) -> None:
    m, n, k, dtype = numbers["m"], numbers["n"], numbers["k"], arguments["d_out"].dtype
    d_out = matrices.matrix(arguments["d_out"], (m, k), numbers["d_out stride"])
    w_down = matrices.matrix(arguments["w_down"], (n, k), numbers["w_down stride"], k_major=False)

    def view(name: str, lanes: Any, stride: Int64) -> Tensor | None:
        sizes, strides = (Int32(n) // config.lanes, Int32(m)), (cute.size(lanes), stride)
        return vectors.view(dtype, arguments[name].address, lanes, sizes, strides) if name in arguments else None

    def pair(gate: str, up: str) -> tuple[Tensor | None, Tensor | None]:
        if config.lanes == 8:
            return view(gate, 8, numbers["h stride"]), view(up, 8, numbers["h stride"])
        return view(gate, (2, 4), numbers["h stride"]), None

    views = *pair("gate", "up"), *pair("d_gate", "d_up"), view("y", config.lanes, n)
    gemm = Gemm(
        dtype,
        config.tile,
        matrices=1,
        piece=WIDTH,
        k_major=False,
        buffer_bytes=staging.ROWS * WIDTH * 2,
        epilogue=functools.partial(epilogue, config),
    )
    kernel.launch("swiglu_cute_down_backward", stream, numbers["blocks"], gemm, d_out, [w_down], views)


@takes("d_out", "w_down", "gate", "up", "d_gate", "d_up", "y")
def plan_down_backward(operands: DownBackward, options: Options) -> Plan[DownBackward]:
    t, problem = unpacked(operands, options.layout), costs.down_backward_problem(operands)
    d_out, (k, n), interleaved = rows(t.d_out), t.w_down.shape, options.layout == "interleaved"
    if n % 8 or not matrices.can_implement(d_out, [t.w_down]):
        return matrices.CANNOT_IMPLEMENT
    starts = (t.gate, t.d_gate) if interleaved else (t.gate, t.up, t.d_gate, t.d_up)
    aligned = all(view is not None and view.data_ptr() % 16 == 0 for view in starts)
    if not (aligned and are_dense((t.gate, t.up, t.d_gate, t.d_up), options.layout)):
        return Refusal("its kernel needs contiguous, aligned pre-activations")
    if (tile := costs.fastest(problem, tiles.DOWN_BACKWARD, costs.rival(options))) is None:
        return costs.SLOWER
    numbers = {"blocks": tile.blocks(problem), "m": problem.m, "n": n, "k": k}
    numbers |= {"d_out stride": d_out.stride(0), "w_down stride": t.w_down.stride(0)}
    numbers |= {"h stride": 2 * n if options.layout else n}
    assert options.activation is not None
    config = Config(tile, options.activation, lanes=4 if interleaved else 8)
    return CuteLauncher(host, config, operands, options.layout, numbers)
