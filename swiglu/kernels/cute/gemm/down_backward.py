"""dy = d_out·Wd, with the activation's backward as its epilogue: d_gate, d_up and y again, in one pass.

dy never reaches memory. The epilogue still moves 10 bytes per element, which takes about as long as the GEMM at a K
of 1400, so here it matters most that the other warpgroup multiplies meanwhile. Each chunk of dy is read back from the
warp's buffer as whole vectors, and from there on the epilogue is the elementwise kernel.
"""

import functools
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute, range_constexpr
from cutlass.cute import Tensor, TensorSSA

from swiglu.activation import Activation
from swiglu.kernels import costs
from swiglu.kernels.cute import decoding, vectors
from swiglu.kernels.cute.activation import gated_backward
from swiglu.kernels.cute.gemm import decoder, kernel, matrices, staging, tiles
from swiglu.kernels.cute.gemm.mainloop import Gemm
from swiglu.kernels.cute.gemm.scheduler import TileCoordinate
from swiglu.kernels.cute.gemm.staging import SLAB
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers
from swiglu.kernels.interface import DownBackward, Options, Plan, Refusal, rank_of, takes
from swiglu.layout import are_dense, rows
from swiglu.operands import unpacked

WIDTH = 64  # A chunk and a piece of the weights have this many columns, which is 128 bytes.


class Config(NamedTuple):
    tile: tiles.Tile
    activation: Activation
    lanes: int  # It is 8, or 4 if gate and up are interleaved, since 16 bytes then hold four pairs.
    rank: int
    format: decoding.Format | None = None


class Views(NamedTuple):
    gate: Tensor
    up: Tensor | None
    d_gate: Tensor
    d_up: Tensor | None
    y: Tensor | None
    # The rest are for experts, and `GroupedDownBackward` explains them.
    partials: Tensor | None = None
    weights: Tensor | None = None
    slots: Tensor | None = None


def prologue(accumulator: Tensor, coordinate: TileCoordinate, flat: tuple[Any, ...]) -> tuple[Views, Float32 | None]:
    """A warp has 16 rows in each of two slabs, so each lane loads the routing weight of one."""
    views, lane = Views(*flat), staging.lane()
    if views.weights is None or views.slots is None:
        return views, None
    row = coordinate.row + lane // staging.ROWS * SLAB + staging.first_row() + lane % staging.ROWS
    return views, views.weights[views.slots[vectors.clamp(row, coordinate.end_row)]]


@cute.jit
def epilogue(
    config: Constexpr, accumulator: Tensor, coordinate: TileCoordinate, buffer: cute.Pointer, prepared: Any
) -> None:
    (gate, up, d_gate, d_up, y, partials, _, _), routing_weight = prepared
    across, chunks = config.tile.n // WIDTH, config.tile.n // WIDTH * config.tile.m // SLAB
    edges = gate.shape[1] if const_expr(coordinate.end_row is None) else (gate.shape[1][0], Int32(coordinate.end_row))
    # Rounded as cuBLAS would round it, dy leaves half of the accumulator's registers to the loads.
    dy = cute.make_rmem_tensor(accumulator.shape, gate.element_type)
    dy.store(accumulator.load().to(gate.element_type))
    coming = fetch(gate, up, my_vectors(config, coordinate, Uint32(0)), edges)
    live_chunks = across * live_slabs(config, coordinate)
    # A loop, since six copies of its body would crowd the instruction cache. Only the choice of registers is unrolled.
    for c in cutlass.range(live_chunks, unroll=1):
        here = coming
        if c + 1 < live_chunks:  # The next chunk's loads are in flight while this one is computed.
            coming = fetch(gate, up, my_vectors(config, coordinate, c + 1), edges)
        cute.arch.sync_warp()
        for j in range_constexpr(chunks):
            if c == j:
                staging.write(buffer, staging.chunk(dy, j // across, j % across * WIDTH, WIDTH).load())
        cute.arch.sync_warp()
        box = staging.as_vectors(staging.box(buffer, gate.element_type, WIDTH), config.lanes)
        places, mine = within(config.lanes), my_vectors(config, coordinate, c)
        dys = [vectors.load(box, at) for at in places]
        for i in range_constexpr(len(mine)):
            # Store only the tile's own part, since in the overlap gradients may already have replaced gate and up.
            own = (mine[i][0] >= coordinate.own_column // config.lanes) & (mine[i][1] >= coordinate.own_row)
            own, dy_here, scale = own & cute.elem_less(mine[i], edges), dys[i].to(Float32), 1.0
            if const_expr(routing_weight is not None):
                scale = cute.arch.shuffle_sync(routing_weight.to(Float32), c // across * staging.ROWS + places[i][1])
            results = gated_backward(dy_here * scale, *vectors.gate_and_up(here[i]), config.activation)
            if own:
                vectors.store_gate_up(d_gate, d_up, mine[i], results[0], results[1])
                vectors.store(y, mine[i], results[2] * scale)
            if const_expr(partials is not None):
                total = row_sum(dy_here * results[2], own, config.lanes)
                if own & (places[i][0] == 0):
                    partials[mine[i][0] * config.lanes // WIDTH, mine[i][1]] = total


def live_slabs(config: Config, coordinate: TileCoordinate) -> Uint32:
    """Returns in how many of the tile's slabs this warp has rows to store."""
    slabs = Uint32(config.tile.m // SLAB)
    if coordinate.end_row is None:
        return slabs
    first = cutlass.min(coordinate.row + staging.first_row(), coordinate.end_row)
    return cutlass.min((coordinate.end_row - first + SLAB - 1) // SLAB, slabs)


def row_sum(values: TensorSSA, counts: Boolean, lanes: int) -> Float32:
    """The sum over one row of a chunk, whose vectors lie in neighbouring lanes. Each of those lanes gets it."""
    total = Float32(cutlass.select_(counts, sum(values[i] for i in range(1, lanes)) + values[0], Float32(0)))
    return cute.arch.warp_reduction_sum(total, threads_in_group=WIDTH // lanes)


def within(lanes: int) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) of each of this thread's vectors in its warp's rows of a chunk."""
    across, lane = WIDTH // lanes, staging.lane()
    return [(lane % across, first + lane // across) for first in range(0, staging.ROWS, 32 // across)]


def my_vectors(config: Config, coordinate: TileCoordinate, c: Uint32) -> list[tuple[Uint32, Uint32]]:
    """The (vector, row) in the whole matrix of each of this thread's vectors in a tile's c-th chunk."""
    across = config.tile.n // WIDTH
    row, column = coordinate.row + c // across * SLAB + staging.first_row(), coordinate.column + c % across * WIDTH
    return [(column // config.lanes + vector, row + r) for vector, r in within(config.lanes)]


def fetch(gate: Tensor, up: Tensor | None, coordinates: list[Any], edges: Any) -> list[Any]:
    return [vectors.load_pair(gate, up, vectors.clamp(at, edges)) for at in coordinates]


def views(arguments: Arguments, m: Int64, n: Int64, h_stride: Int64, config: Config) -> Views:
    def view(name: str, lanes: Any, stride: Int64) -> Tensor | None:
        sizes, strides = (Int32(n) // config.lanes, Int32(m)), (cute.size(lanes), stride)
        return vectors.view(*arguments[name], lanes, sizes, strides) if name in arguments else None

    def pair(gate: str, up: str) -> tuple[Tensor | None, Tensor | None]:
        if config.lanes == 8:
            return view(gate, 8, h_stride), view(up, 8, h_stride)
        return view(gate, (2, 4), h_stride), None

    return Views(*pair("gate", "up"), *pair("d_gate", "d_up"), view("y", config.lanes, n))


def gemm(dtype: Any, config: Config) -> Gemm:
    return Gemm(
        dtype,
        config.tile,
        matrices=1,
        piece=WIDTH,
        k_major=False,
        buffer_bytes=staging.ROWS * WIDTH * 2,
        epilogue=functools.partial(epilogue, config),
        prologue=prologue,
        rank=config.rank,
        format=config.format,
    )


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: Config) -> None:
    m, n, k, dtype = numbers["m"], numbers["n"], numbers["k"], arguments["d_out"].dtype
    d_out = matrices.matrix(arguments["d_out"], (m, k), numbers["d_out stride"])
    if config.format:
        w_down: Any = decoder.describe(arguments, numbers, "w_down", config.format)
    else:
        w_down = [matrices.matrix(arguments["w_down"], (n, k), numbers["w_down stride"], k_major=False)]
    operands = tuple(views(arguments, m, n, numbers["h stride"], config))
    name, adapter = "swiglu_cute_down_backward", matrices.adapter(arguments, (m, n), config.rank, n)
    kernel.launch(name, stream, numbers["blocks"], gemm(dtype, config), d_out, w_down, operands, adapter=adapter)


@takes(*DownBackward._fields)
def plan_down_backward(operands: DownBackward, options: Options) -> Plan[DownBackward]:
    t, problem = unpacked(operands, options.layout), costs.down_backward_problem(operands)
    d_out, n, interleaved = rows(t.d_out), problem.n, options.layout == "interleaved"
    if n % 8 or not matrices.can_implement(d_out, [t.w_down]) or not matrices.can_adapt(t.u, t.factor):
        return matrices.CANNOT_IMPLEMENT
    starts = (t.gate, t.d_gate) if interleaved else (t.gate, t.up, t.d_gate, t.d_up)
    aligned = all(view is not None and view.data_ptr() % 16 == 0 for view in starts)
    if not (aligned and are_dense((t.gate, t.up, t.d_gate, t.d_up), options.layout)):
        return Refusal("its kernel needs contiguous, aligned pre-activations")
    numbers = {"m": problem.m, "n": n, "k": d_out.shape[1], "h stride": 2 * n if options.layout else n}
    numbers |= {"d_out stride": d_out.stride(0), "w_down stride": t.w_down.stride(0)}
    if t.w_down_scale is None:
        tile, format = costs.fastest(problem, tiles.DOWN_BACKWARD, costs.rival(options)), None
    elif isinstance(stored := decoder.stored(d_out, "w_down", t.w_down.T, t.w_down_scale.T), Refusal):
        return stored
    elif options.only_if_faster and (stored.format == decoding.FP8 or problem.m <= tiles.UNFUSED_QUANTIZED_TOKENS):
        return costs.SLOWER
    else:
        format, numbers = stored.format, numbers | stored.numbers
        tile = tiles.for_quantized(problem, format == decoding.FP8)
    if tile is None:
        return costs.SLOWER
    assert options.activation is not None
    config = Config(tile, options.activation, lanes=4 if interleaved else 8, rank=rank_of(t), format=format)
    return CuteLauncher(host, config, operands, options.layout, numbers | {"blocks": tile.blocks(problem)})
