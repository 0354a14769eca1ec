"""One persistent, warp-specialised product, tokens · weights, that hands each finished tile to an epilogue.

A block has three warpgroups. One warp of the first is the producer: it only issues TMA loads, as far ahead as the ring
allows. The other two are consumers, which issue wgmma. With `tile.turns` they take whole tiles in turn, so that the
tensor cores work for one while the other runs its epilogue.

A stage of the weights is made of pieces, each loaded by one TMA copy. For the gate-up product they are a block of Wg
and the same block of Wu, wherever those lie. The blocks of a cluster load the pieces between them, and multicast.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int16, Int64, Uint32, const_expr, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from swiglu.kernels.cute.gemm import pipeline, scheduler, staging
from swiglu.kernels.cute.gemm.scheduler import Schedule
from swiglu.kernels.cute.gemm.tiles import K_STEP, Tile
from swiglu.kernels.cute.launch import named

GROUP = 128  # threads in a warpgroup
# The producer's warpgroup hands its registers to the consumers: (24 + 2 × 240) × 128 of the 65536.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


class Product(NamedTuple):
    """What is compiled in."""

    tile: Tile
    pieces: int  # of each weight matrix, in a stage
    k_major: bool  # the weights are contiguous along K, and not along N
    epilogue: Callable[..., None]  # (accumulator, first token, tile column, this warp's staging buffer, operands)


def launch(
    name: str,
    stream: Any,
    product: Product,
    x: Tensor,
    weights: Sequence[Tensor],
    operands: Any,
    numbers: Sequence[Any],
) -> None:
    """`x` is (M, K) and each of `weights` is (N, K). `numbers` are the number of blocks, then a `Schedule`."""
    tile, dtype = product.tile, x.element_type
    x_layout, w_layout = stage_layouts(product, dtype)
    piece = (tile.n // (len(weights) * product.pieces), K_STEP)
    piece_layout = swizzled(dtype, piece, product.k_major)
    w_copy = cpasync.CopyBulkTensorTileG2SMulticastOp() if tile.cluster > 1 else cpasync.CopyBulkTensorTileG2SOp()
    x_load = tuple(cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, x_layout, (tile.tokens, K_STEP)))
    w_loads = tuple(tuple(cpasync.make_tiled_tma_atom(w_copy, w, piece_layout, piece)) for w in weights)
    blocks, *schedule = map(Uint32, numbers)
    named(name)(kernel)(x_load, w_loads, Schedule(*schedule), operands, product, dtype).launch(
        grid=[blocks, 1, 1],
        block=[3 * GROUP, 1, 1],
        cluster=[tile.cluster, 1, 1] if tile.cluster > 1 else None,
        smem=tile.stages * (tile.stage_bytes + 16) + 8 * staging.ELEMENTS * 2,
        min_blocks_per_mp=1,
        stream=stream,
    )


def swizzled(dtype: Any, shape: tuple[int, ...], k_major: bool = True) -> cute.ComposedLayout:
    """A layout that TMA can write and wgmma can read without bank conflicts."""
    kinds = warpgroup.SmemLayoutAtomKind
    atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if k_major else kinds.MN_SW128, dtype)
    return cute.tile_to_shape(atom, shape, order=(1, 0, 2)[: len(shape)])


def stage_layouts(product: Product, dtype: Any) -> tuple[cute.ComposedLayout, ...]:
    tile = product.tile
    x_shape, w_shape = (tile.tokens, K_STEP, tile.stages), (tile.n, K_STEP, tile.stages)
    return swizzled(dtype, x_shape), swizzled(dtype, w_shape, product.k_major)


def shared_memory(product: Product, dtype: Any) -> tuple[Any, ...]:
    """The stages of tokens and of weights, a staging buffer for each consumer warp, and the barriers."""
    free, stages = cute.arch.get_dyn_smem(dtype, alignment=1024), []  # a swizzle repeats every 1024 bytes
    for layout in stage_layouts(product, dtype):
        stages.append(cute.make_tensor(cute.recast_ptr(free, layout.inner), layout.outer))
        free += cute.size(layout)
    buffers = cute.make_tensor(free, cute.make_layout((staging.ELEMENTS, 8)))
    return *stages, buffers, cute.recast_ptr(free + cute.size(buffers), dtype=Int64)


@cute.kernel
def kernel(x_load: Any, w_loads: Any, schedule: Schedule, operands: Any, product: Constexpr, dtype: Constexpr) -> None:
    tile = product.tile
    x_stages, w_stages, buffers, ring = shared_memory(product, dtype)
    # Told that the K loop always runs, LLVM keeps an epilogue's first instructions behind the wait for wgmma.
    steps = Uint32(max(cute.ceil_div(x_load[1].shape[1], K_STEP), 1))
    warp = Uint32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    if warp == 1:
        for i in range_constexpr(1 + len(w_loads)):
            cpasync.prefetch_descriptor((x_load, *w_loads)[i][0])
    pipeline.create(ring, tile)

    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            produce(x_load, w_loads, x_stages, w_stages, ring, schedule, steps, product)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        buffer = buffers[None, warp - 4].iterator
        consume(warp // 4 - 1, x_stages, w_stages, ring, schedule, steps, buffer, operands, product)


@cute.jit
def produce(
    x_load: Any,
    w_loads: Any,
    x_stages: Tensor,
    w_stages: Tensor,
    ring: cute.Pointer,
    schedule: Schedule,
    steps: Uint32,
    product: Constexpr,
) -> None:
    tile = product.tile
    pieces = len(w_loads) * product.pieces
    rank = Uint32(cute.arch.block_idx()[0]) % tile.cluster
    tiles = scheduler.count(schedule, tile.cluster)
    for i in range(tiles):
        row, column = scheduler.place(schedule, tile.cluster, i)
        for k in cutlass.range(steps, unroll=1):
            step = i * steps + k
            pipeline.wait_until_empty(ring, tile, step)
            full = pipeline.announce(ring, tile, step, tile.stage_bytes)
            load(x_load, (row, k), x_stages[None, None, step % tile.stages], full)
            for p in range_constexpr(pieces):
                if rank == p % tile.cluster:
                    piece = cute.local_tile(
                        w_stages[None, None, step % tile.stages], (tile.n // pieces, K_STEP), (p, 0)
                    )
                    at = column * product.pieces + p % product.pieces, k
                    load(w_loads[p // product.pieces], at, piece, full, tile.cluster)
    if const_expr(tile.cluster > 1):  # a block must outlive the others' last arrivals at its barriers
        for late in range(tile.stages):
            pipeline.wait_until_empty(ring, tile, tiles * steps + late)


def load(source: Any, at: Any, destination: Tensor, barrier: cute.Pointer, blocks: int = 1) -> None:
    """One TMA copy, into the same place in so many blocks. What lies past the matrix's edge arrives as zeros."""
    atom, coordinates = source
    box = cute.local_tile(coordinates, tuple(map(cute.size, destination.shape)), at)
    to, box = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), *(cute.group_modes(t, 0, 2) for t in (destination, box))
    )
    cute.copy(atom, box, to, tma_bar_ptr=barrier, **({"mcast_mask": Int16(2**blocks - 1)} if blocks > 1 else {}))


@cute.jit
def consume(
    group: Uint32,
    x_stages: Tensor,
    w_stages: Tensor,
    ring: cute.Pointer,
    schedule: Schedule,
    steps: Uint32,
    buffer: cute.Pointer,
    operands: Any,
    product: Constexpr,
) -> None:
    tile, epilogue = product.tile, product.epilogue
    mma = instruction(product, x_stages.element_type)
    part = 0 if const_expr(tile.turns) else group  # of the block's tokens
    # wgmma reads shared memory itself, so these fragments are descriptors and not registers.
    xs = mma.make_fragment_A(mma.get_slice(0).partition_A(cute.local_tile(x_stages, (tile.m, K_STEP), (part, 0, None))))
    ws = mma.make_fragment_B(mma.get_slice(0).partition_B(w_stages))
    accumulator = cute.make_rmem_tensor(mma.partition_shape_C((tile.m, tile.n)), Float32)

    tiles = scheduler.count(schedule, tile.cluster)
    for i in range(group - part, tiles, 2 if const_expr(tile.turns) else 1):
        clear(accumulator)
        if const_expr(tile.turns):  # noqa: SIM102, since one test is made while tracing and the other on the GPU
            if i > 0:
                cute.arch.barrier(barrier_id=1 + group, number_of_threads=2 * GROUP)  # wait for my turn
        for k in cutlass.range(steps, unroll=1):
            step = i * steps + k
            pipeline.wait_until_full(ring, tile, step)
            multiply(
                mma, accumulator, xs[None, None, None, step % tile.stages], ws[None, None, None, step % tile.stages]
            )
            warpgroup.wait_group(1)  # this step stays in flight, and the one before it has finished
            if k > 0:
                pipeline.release(ring, tile, step - 1)
        if const_expr(tile.turns):  # noqa: SIM102
            if i + 1 < tiles:
                cute.arch.barrier_arrive(barrier_id=2 - group, number_of_threads=2 * GROUP)  # the other's turn
        warpgroup.wait_group(0)
        pipeline.release(ring, tile, (i + 1) * steps - 1)
        row, column = scheduler.place(schedule, tile.cluster, i)
        epilogue(accumulator, row * tile.tokens + part * tile.m, column, buffer, operands)


def instruction(product: Product, dtype: Any) -> cute.TiledMma:
    """wgmma of 64 × n × 16, adding to its accumulator."""
    major = OperandMajorMode.K if product.k_major else OperandMajorMode.MN
    shape = 64, product.tile.n, 16
    operation = warpgroup.MmaF16BF16Op(dtype, Float32, shape, warpgroup.OperandSource.SMEM, OperandMajorMode.K, major)
    mma = cute.make_tiled_mma(operation)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    return mma


def clear(accumulator: Tensor) -> None:
    accumulator.fill(0.0)


def multiply(mma: cute.TiledMma, accumulator: Tensor, xs: Tensor, ws: Tensor) -> None:
    """Start one stage's products."""
    warpgroup.fence()
    for k in range(K_STEP // 16):
        cute.gemm(mma, accumulator, xs[None, None, k], ws[None, None, k], accumulator)
    warpgroup.commit_group()
