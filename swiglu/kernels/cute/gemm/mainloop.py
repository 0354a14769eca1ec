"""The main loop of a product, tokens · weights, which hands each finished tile to an epilogue.

One warp is the producer: it only issues TMA loads, as far ahead as the ring allows. Two warpgroups are the consumers,
which issue wgmma. With `tile.turns` they take whole tiles in turn, so that the tensor cores work for one while the
other runs its epilogue.

A stage of the weights is made of pieces, each loaded by one TMA copy. For the gate-up product they are a block of Wg
and the same block of Wu, wherever those lie, so no layout is repacked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Uint32, const_expr, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from swiglu.kernels.cute.gemm import pipeline, scheduler, tma
from swiglu.kernels.cute.gemm.tiles import STEP_BYTES, Tile

GROUP = 128  # threads in a warpgroup


class Product(NamedTuple):
    """What is compiled in."""

    dtype: Any
    tile: Tile
    matrices: int  # of weights, which lie side by side in the accumulator
    piece: int  # the columns of one matrix that one copy loads
    k_major: bool  # the weights are contiguous along K, and not along N
    buffer_bytes: int  # of shared memory, that each consumer warp's epilogue gets
    epilogue: Callable[..., None]  # (accumulator, place, buffer, operands)
    # Runs before a tile's products, and returns the epilogue's operands. It may start their loads, or the sum.
    prologue: Callable[..., Any] = lambda accumulator, place, operands: operands

    @property
    def k_step(self) -> int:
        return STEP_BYTES * 8 // self.dtype.width

    @property
    def run(self) -> int:
        """K is padded to a multiple of this many steps, which `sum_in_runs` takes at a time."""
        return 2 if self.dtype.width == 8 else 1

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.tile.tokens, self.tile.n // self.matrices


class Work(NamedTuple):
    """What a block's producer and consumers share."""

    x_stages: Tensor
    w_stages: Tensor
    ring: cute.Pointer
    shape: tuple[Uint32, Uint32]  # of the output
    steps: Uint32  # along K, in a tile


@cute.jit
def produce(x: Any, weights: Any, work: Work, product: Constexpr) -> None:
    x_stages, w_stages, ring, shape, steps = work
    tile, each = product.tile, product.output_tile[1] // product.piece
    for i in range(scheduler.count(shape, product.output_tile)):
        place = scheduler.place(shape, product.output_tile, i)
        for k in cutlass.range(steps, unroll=1):
            step = i * steps + k
            pipeline.wait_until_empty(ring, tile, step)
            full, stage = pipeline.announce(ring, tile, step), step % tile.stages
            tma.load(x, (place.row, k * product.k_step), x_stages[None, None, stage], full)
            for p in range_constexpr(tile.n // product.piece):
                piece = cute.local_tile(w_stages[None, None, stage], (product.piece, product.k_step), (p, 0))
                tma.load(weights[p // each], (place.column + p % each * product.piece, k * product.k_step), piece, full)


@cute.jit
def consume(group: Uint32, buffer: cute.Pointer, operands: Any, work: Work, product: Constexpr) -> None:
    """`group` is 0 or 1."""
    x_stages, w_stages, ring, shape, steps = work
    tile, prologue, epilogue = product.tile, product.prologue, product.epilogue
    part = 0 if const_expr(tile.turns) else group  # of the block's tokens
    my_x, mma = cute.local_tile(x_stages, (tile.m, product.k_step), (part, 0, None)), instruction(product)
    # wgmma reads shared memory itself, so these fragments are descriptors and not registers.
    fragments = (
        mma.make_fragment_A(mma.get_slice(0).partition_A(my_x)),
        mma.make_fragment_B(mma.get_slice(0).partition_B(w_stages)),
    )
    total = cute.make_rmem_tensor(mma.partition_shape_C((tile.m, tile.n)), Float32)

    tiles = scheduler.count(shape, product.output_tile)
    for i in range(group - part, tiles, 2 if const_expr(tile.turns) else 1):
        place = scheduler.place(shape, product.output_tile, i)
        place = scheduler.Place(place.row + part * tile.m, *place[1:])
        clear(total)
        prepared = prologue(total, place, operands)
        if const_expr(product.run > 1):
            sum_in_runs(total, fragments, ring, i * steps, steps, product)
        else:
            if tile.turns & (i > 0):
                cute.arch.barrier(barrier_id=1 + group, number_of_threads=2 * GROUP)  # wait for my turn
            sum_at_once(total, fragments, ring, i * steps, steps, tile.turns & (i + 1 < tiles), 2 - group, product)
        epilogue(total, place, buffer, prepared)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the stores that read it


@cute.jit
def sum_at_once(
    total: Tensor,
    fragments: Any,
    ring: cute.Pointer,
    first: Uint32,
    steps: Uint32,
    someone_waits: Boolean,
    their_barrier: Uint32,
    product: Constexpr,
) -> None:
    """The K loop. One more round releases the last stage, which ptxas would otherwise do deep inside the epilogue."""
    for k in cutlass.range(steps + 1, unroll=1):
        if k < steps:
            pipeline.wait_until_full(ring, product.tile, first + k)
            if someone_waits & (k + 1 == steps):  # a step early, so that the tensor cores never pause
                cute.arch.barrier_arrive(barrier_id=their_barrier, number_of_threads=2 * GROUP)
            multiply(total, fragments, first + k, product)
            warpgroup.wait_group(1)  # this step stays in flight, and the one before it has finished
        else:
            warpgroup.wait_group(0)
        if k > 0:
            pipeline.release(ring, product.tile, first + k - 1)
    warpgroup.wait_group(0)  # for ptxas, which cannot tell that the last round did


@cute.jit
def sum_in_runs(total: Tensor, fragments: Any, ring: Any, first: Uint32, steps: Uint32, product: Constexpr) -> None:
    """The K loop in FP8, whose tensor cores truncate a running sum: 7% is lost over 4096 terms of one sign.

    So each run of 256 terms starts from zero, and is added in float32 while the other warpgroup has the tensor cores.
    """
    partial = cute.make_rmem_tensor(total.shape, Float32)
    clear(partial)
    for run in cutlass.range(steps // 2, unroll=1):
        k = first + 2 * run
        for j in range_constexpr(2):
            pipeline.wait_until_full(ring, product.tile, k + j)
            multiply(partial, fragments, k + j, product, add=j > 0)
        for j in range_constexpr(2):
            warpgroup.wait_group(1 - j)
            pipeline.release(ring, product.tile, k + j)
        add_to(total, partial)


def instruction(product: Product, add: bool = True) -> cute.TiledMma:
    """wgmma of 64 tokens, n columns and 32 bytes of K, which adds to its accumulator or overwrites it."""
    dtype, majors = product.dtype, (OperandMajorMode.K, OperandMajorMode.K if product.k_major else OperandMajorMode.MN)
    rest = Float32, (64, product.tile.n, product.k_step // 4), warpgroup.OperandSource.SMEM, *majors
    operation = warpgroup.MmaF8Op(dtype, dtype, *rest) if dtype.width == 8 else warpgroup.MmaF16BF16Op(dtype, *rest)
    mma = cute.make_tiled_mma(operation)
    mma.set(warpgroup.Field.ACCUMULATE, add)
    return mma


def multiply(total: Tensor, fragments: Any, step: Uint32, product: Product, add: bool = True) -> None:
    """Start one step's products."""
    warpgroup.fence()
    for k in range(4):
        x, w = (fragment[None, None, k, step % product.tile.stages] for fragment in fragments)
        cute.gemm(instruction(product, add or k > 0), total, x, w, total)
    warpgroup.commit_group()


def clear(total: Tensor) -> None:
    total.fill(0.0)


def add_to(total: Tensor, partial: Tensor) -> None:
    total.store(total.load() + partial.load())
