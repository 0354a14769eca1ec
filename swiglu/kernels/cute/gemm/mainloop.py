"""The main loop of a GEMM, tokens · weights, which hands each finished tile to an epilogue.

One warp is the producer: it only issues TMA loads, as far ahead as the ring allows. Two warpgroups are the consumers,
which issue wgmma. In ping-pong they take whole tiles in turn, so that the tensor cores work for one while the other
runs its epilogue. Otherwise they are cooperative, and each takes half of every tile.

A stage of the weights is made of pieces, each loaded by one TMA copy. For the gate-up GEMM they are a block of Wg
and the same block of Wu, wherever those lie, so no layout is repacked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Uint32, const_expr, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute.gemm import pipeline, scheduler, tma
from swiglu.kernels.cute.gemm.tiles import Tile

WARPGROUP_THREADS = 128


class Gemm(NamedTuple):
    """What is compiled in."""

    dtype: Any
    tile: Tile
    matrices: int  # This many weight matrices lie side by side in the accumulator.
    piece: int  # One TMA copy loads this many columns of one matrix.
    k_major: bool  # The weights are contiguous along K, and not along N.
    buffer_bytes: int  # Each consumer warp's epilogue gets this much shared memory.
    epilogue: Callable[..., None]  # It is called as epilogue(accumulator, coordinate, buffer, operands).
    # This runs before a tile's K loop, and returns the epilogue's operands. It may start their loads, or the sum.
    prologue: Callable[..., Any] = lambda accumulator, coordinate, operands: operands

    @property
    def k_step(self) -> int:
        return STEP_BYTES * 8 // self.dtype.width

    @property
    def steps_per_promotion(self) -> int:
        """K is padded to a multiple of this many steps, which `accumulate_with_promotion` takes at a time."""
        return 2 if self.dtype.width == 8 else 1

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.tile.tokens, self.tile.n // self.matrices


class Work(NamedTuple):
    """What a block's producer and consumers share."""

    x_stages: Tensor
    w_stages: Tensor
    ring: cute.Pointer
    grid: scheduler.Grid
    steps: Uint32  # Each tile takes this many steps along K.


@cute.jit
def produce(x: Any, weights: Any, work: Work, gemm: Constexpr) -> None:
    x_stages, w_stages, ring, grid, steps = work
    tile, each = gemm.tile, gemm.output_tile[1] // gemm.piece
    for i in range(scheduler.count(grid, gemm.output_tile)):
        coordinate = scheduler.coordinate(grid, gemm.output_tile, i)
        for k in cutlass.range(steps, unroll=1):
            step = i * steps + k
            pipeline.wait_until_empty(ring, tile, step)
            full, stage = pipeline.expect_tx(ring, tile, step), step % tile.stages
            tma.load(x, (coordinate.row, k * gemm.k_step), x_stages[None, None, stage], full)
            for p in range_constexpr(tile.n // gemm.piece):
                piece = cute.local_tile(w_stages[None, None, stage], (gemm.piece, gemm.k_step), (p, 0))
                column = coordinate.column + p % each * gemm.piece
                tma.load(weights[p // each], (column, k * gemm.k_step), piece, full)


@cute.jit
def consume(group: Uint32, buffer: cute.Pointer, operands: Any, work: Work, gemm: Constexpr) -> None:
    """`group` says which of the two consumer warpgroups this is."""
    x_stages, w_stages, ring, grid, steps = work
    tile, prologue, epilogue = gemm.tile, gemm.prologue, gemm.epilogue
    part = 0 if const_expr(tile.ping_pong) else group  # Which half of a cooperative tile's tokens is mine.
    my_x, mma = cute.local_tile(x_stages, (tile.m, gemm.k_step), (part, 0, None)), instruction(gemm)
    # wgmma reads shared memory itself, so these fragments are descriptors and not registers.
    fragments = (
        mma.make_fragment_A(mma.get_slice(0).partition_A(my_x)),
        mma.make_fragment_B(mma.get_slice(0).partition_B(w_stages)),
    )
    total = cute.make_rmem_tensor(mma.partition_shape_C((tile.m, tile.n)), Float32)

    tiles = scheduler.count(grid, gemm.output_tile)
    for i in range(group - part, tiles, 2 if const_expr(tile.ping_pong) else 1):
        coordinate = scheduler.coordinate(grid, gemm.output_tile, i)
        coordinate = scheduler.TileCoordinate(coordinate.row + part * tile.m, *coordinate[1:])
        clear(total)
        prepared = prologue(total, coordinate, operands)
        if const_expr(gemm.steps_per_promotion > 1):
            accumulate_with_promotion(total, fragments, ring, i * steps, steps, gemm)
        else:
            if tile.ping_pong & (i > 0):
                cute.arch.barrier(barrier_id=1 + group, number_of_threads=2 * WARPGROUP_THREADS)  # Wait for my turn.
            someone_waits = tile.ping_pong & (i + 1 < tiles)
            accumulate(total, fragments, ring, i * steps, steps, someone_waits, 2 - group, gemm)
        epilogue(total, coordinate, buffer, prepared)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # Shared memory must outlive the stores that read it.


@cute.jit
def accumulate(
    total: Tensor,
    fragments: Any,
    ring: cute.Pointer,
    first: Uint32,
    steps: Uint32,
    someone_waits: Boolean,
    their_barrier: Uint32,
    gemm: Constexpr,
) -> None:
    """The K loop. One more round releases the last stage, which ptxas would otherwise do deep inside the epilogue."""
    for k in cutlass.range(steps + 1, unroll=1):
        if k < steps:
            pipeline.wait_until_full(ring, gemm.tile, first + k)
            if someone_waits & (k + 1 == steps):  # Pass the turn a step early, so that the tensor cores never pause.
                cute.arch.barrier_arrive(barrier_id=their_barrier, number_of_threads=2 * WARPGROUP_THREADS)
            multiply(total, fragments, first + k, gemm)
            warpgroup.wait_group(1)  # This step stays in flight, and the one before it has finished.
        else:
            warpgroup.wait_group(0)
        if k > 0:
            pipeline.release(ring, gemm.tile, first + k - 1)
    warpgroup.wait_group(0)  # ptxas cannot tell that the last round has already waited.


@cute.jit
def accumulate_with_promotion(
    total: Tensor, fragments: Any, ring: Any, first: Uint32, steps: Uint32, gemm: Constexpr
) -> None:
    """The K loop in FP8, whose tensor cores truncate a running sum: 7% is lost over 4096 terms of one sign.

    So every 256 terms start from zero, and are added in float32 while the other warpgroup has the tensor cores.
    """
    partial = cute.make_rmem_tensor(total.shape, Float32)
    clear(partial)
    for pair in cutlass.range(steps // 2, unroll=1):
        k = first + 2 * pair
        for j in range_constexpr(2):
            pipeline.wait_until_full(ring, gemm.tile, k + j)
            multiply(partial, fragments, k + j, gemm, add=j > 0)
        for j in range_constexpr(2):
            warpgroup.wait_group(1 - j)
            pipeline.release(ring, gemm.tile, k + j)
        add_to(total, partial)


def instruction(gemm: Gemm, add: bool = True) -> cute.TiledMma:
    """wgmma of 64 tokens, n columns and 32 bytes of K, which adds to its accumulator or overwrites it."""
    dtype, majors = gemm.dtype, (OperandMajorMode.K, OperandMajorMode.K if gemm.k_major else OperandMajorMode.MN)
    rest = Float32, (64, gemm.tile.n, gemm.k_step // 4), warpgroup.OperandSource.SMEM, *majors
    operation = warpgroup.MmaF8Op(dtype, dtype, *rest) if dtype.width == 8 else warpgroup.MmaF16BF16Op(dtype, *rest)
    mma = cute.make_tiled_mma(operation)
    mma.set(warpgroup.Field.ACCUMULATE, add)
    return mma


def multiply(total: Tensor, fragments: Any, step: Uint32, gemm: Gemm, add: bool = True) -> None:
    """Issue one step's wgmma instructions."""
    warpgroup.fence()
    for k in range(4):
        x, w = (fragment[None, None, k, step % gemm.tile.stages] for fragment in fragments)
        cute.gemm(instruction(gemm, add or k > 0), total, x, w, total)
    warpgroup.commit_group()


def clear(total: Tensor) -> None:
    total.fill(0.0)


def add_to(total: Tensor, partial: Tensor) -> None:
    total.store(total.load() + partial.load())
