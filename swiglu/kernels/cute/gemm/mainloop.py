"""The main loop of a GEMM, tokens · weights, which hands each finished tile to an epilogue.

One warp is the producer: it only issues TMA loads, as far ahead as the ring allows. Two warpgroups are the consumers,
which issue wgmma. In ping-pong they take whole tiles in turn, so that the tensor cores work for one while the other
runs its epilogue. Otherwise they are cooperative, and each takes half of every tile.

A grouped GEMM is the same loop with another scheduler, and perhaps with one operand gathered in place of its TMA loads.
An adapter is a few more steps before the others, which pass through the same ring but may be shorter.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, const_expr, cute, range_constexpr
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute.decoding import Format
from swiglu.kernels.cute.gemm import loaders, pipeline
from swiglu.kernels.cute.gemm.scheduler import Dense, Scheduler, TileCoordinate, from_lane
from swiglu.kernels.cute.gemm.staging import SLAB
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
    scheduler: Callable[..., Scheduler] = Dense  # It is called with this record, and then the launch's sizes.
    x_k_major: bool = True
    gathered: str | None = None  # It may be "x" or "weights".
    rank: int = 0  # This is the adapter's, if there is one.
    format: Format | None = None  # Given this, the weights are quantised, and `decoder.py` loads them.

    @property
    def without_tma(self) -> set[str]:
        """The operands that threads write into the stages."""
        return {name for name in (self.gathered, "weights" if self.format else None) if name}

    @property
    def k_step(self) -> int:
        return STEP_BYTES * 8 // self.dtype.width

    @property
    def rank_step(self) -> int:
        """An adapter's step takes this many terms, so that no time goes on loading or multiplying zeros."""
        return math.gcd(self.rank, self.k_step)

    @property
    def rank_steps(self) -> int:
        return self.rank // self.rank_step

    @property
    def factor_piece(self) -> int:
        """A factor is contiguous along N, and one TMA copy loads this many of its columns."""
        return math.gcd(self.output_tile[1], loaders.MN_PIECE)

    @property
    def steps_per_promotion(self) -> int:
        """K is padded to a multiple of this many steps, which `accumulate_with_promotion` takes at a time."""
        return 2 if self.dtype.width == 8 else 1

    def steps(self, k: Int32) -> Uint32:
        # Told that the K loop always runs, LLVM keeps an epilogue's first instructions behind the wait for wgmma.
        multiple = self.steps_per_promotion
        return cutlass.max((Uint32(k) + self.k_step * multiple - 1) // (self.k_step * multiple), Uint32(1)) * multiple

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.tile.tokens, self.tile.n // self.matrices


class Work(NamedTuple):
    """What a block's producer and consumers share."""

    x_stages: Tensor
    w_stages: Tensor
    ring: cute.Pointer
    scheduler: Scheduler
    adapter_stages: tuple[Tensor, ...]  # These are the same stages, as u and the factor lie in them, or nothing.


@cute.jit
def produce(producer: Any, start: Constexpr, load_tile: Constexpr, gemm: Constexpr) -> None:
    """Runs a `loaders.Loader` or a `decoder.Decoder` over the block's tiles, of which there must be one.

    Each carries one number from tile to tile, which `start` returns first. Finding a tile takes several divisions, in
    which the ring would run dry. So each lane finds one of the next 32.
    """
    scheduler, lane = producer.work.scheduler, Uint32(cute.arch.lane_idx())
    last, locate = scheduler.tiles - 1, scheduler.coordinate
    batch = locate(min(lane, last))
    step, following = Uint32(0), from_lane(batch, Uint32(0))
    carried = start(producer, following, gemm)
    for i in range(last + 1):
        if (i + 1) % 32 == 0:
            batch = locate(min(i + 1 + lane, last))
        coordinate, following = following, from_lane(batch, (i + 1) % 32)
        step, carried = load_tile(producer, coordinate, following, step, carried, gemm)
    if const_expr(bool(gemm.without_tma)):  # A thread must outlive its copies.
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


@cute.jit
def consume(group: Uint32, buffer: cute.Pointer, operands: Any, work: Work, gemm: Constexpr) -> None:
    """`group` says which of the two consumer warpgroups this is."""
    x_stages, w_stages, ring, scheduler, adapter_stages = work
    tile, prologue, epilogue = gemm.tile, gemm.prologue, gemm.epilogue
    part = 0 if const_expr(tile.ping_pong) else group  # Which half of a cooperative tile's tokens is mine.
    fragments, for_adapter = my_fragments((x_stages, w_stages), part, gemm), gemm._replace(k_major=False)
    adapter_fragments = my_fragments(adapter_stages, part, for_adapter) if const_expr(gemm.rank > 0) else ()
    total = cute.make_rmem_tensor(instruction(gemm).partition_shape_C((tile.m, tile.n)), Float32)

    tiles, locate, steps_of = scheduler.tiles, scheduler.coordinate, scheduler.steps
    first = (group - part) * (gemm.rank_steps + steps_of(Uint32(0)))  # Steps are numbered through all tiles.
    for i in range(group - part, tiles, 2 if const_expr(tile.ping_pong) else 1):
        coordinate, steps = my_part(locate(i), part * tile.m), steps_of(i)
        clear(total)
        prepared = prologue(total, coordinate, operands)
        if const_expr(gemm.steps_per_promotion > 1):
            accumulate_with_promotion(total, fragments, ring, first, steps, gemm)
        else:
            if tile.ping_pong & (i > 0):
                cute.arch.barrier(barrier_id=1 + group, number_of_threads=2 * WARPGROUP_THREADS)  # Wait for my turn.
            someone_waits = tile.ping_pong & (i + 1 < tiles)
            accumulate_adapter(total, adapter_fragments, ring, first, for_adapter)
            first += gemm.rank_steps
            accumulate(total, fragments, ring, first, steps, someone_waits, 2 - group, gemm)
        epilogue(total, coordinate, buffer, prepared)
        first += steps + gemm.rank_steps + steps_of(i + 1) if const_expr(tile.ping_pong) else steps
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # Shared memory must outlive the stores that read it.


def my_fragments(stages: tuple[Tensor, ...], part: Uint32, gemm: Gemm) -> tuple[Tensor, Tensor]:
    """wgmma reads shared memory itself, so these fragments are descriptors and not registers."""
    (x_stages, w_stages), mma = stages, instruction(gemm)
    my_x = cute.local_tile(x_stages, (gemm.tile.m, cute.size(x_stages, mode=[1])), (part, 0, None))
    whole = mma.get_slice(0)
    return mma.make_fragment_A(whole.partition_A(my_x)), mma.make_fragment_B(whole.partition_B(w_stages))


def accumulate_adapter(total: Tensor, fragments: Any, ring: cute.Pointer, first: Uint32, gemm: Gemm) -> None:
    """The adapter's steps. The last stays in flight, and `accumulate` releases its stage."""
    for j in range(gemm.rank_steps):
        pipeline.wait_until_full(ring, gemm.tile, first + j)
        multiply(total, fragments, first + j, gemm)
        if j > 0:
            warpgroup.wait_group(1)
            pipeline.release(ring, gemm.tile, first + j - 1)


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
            if const_expr(bool(gemm.without_tma)):  # Otherwise wgmma might see only what TMA wrote.
                cute.arch.fence_proxy("async.shared", space="cta")
            if someone_waits & (k + 1 == steps):  # Pass the turn a step early, so that the tensor cores never pause.
                cute.arch.barrier_arrive(barrier_id=their_barrier, number_of_threads=2 * WARPGROUP_THREADS)
            multiply(total, fragments, first + k, gemm)
            warpgroup.wait_group(1)  # This step stays in flight, and the one before it has finished.
        else:
            warpgroup.wait_group(0)
        if (k > 0) | (gemm.rank > 0):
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
    dtype = gemm.dtype
    majors = [OperandMajorMode.K if k_major else OperandMajorMode.MN for k_major in (gemm.x_k_major, gemm.k_major)]
    rest = Float32, (SLAB, gemm.tile.n, gemm.k_step // 4), warpgroup.OperandSource.SMEM, *majors
    operation = warpgroup.MmaF8Op(dtype, dtype, *rest) if dtype.width == 8 else warpgroup.MmaF16BF16Op(dtype, *rest)
    mma = cute.make_tiled_mma(operation)
    mma.set(warpgroup.Field.ACCUMULATE, add)
    return mma


def multiply(total: Tensor, fragments: Any, step: Uint32, gemm: Gemm, add: bool = True) -> None:
    """Issue one step's wgmma instructions."""
    warpgroup.fence()
    for k in range(cute.size(fragments[0], mode=[2])):
        x, w = (fragment[None, None, k, step % gemm.tile.stages] for fragment in fragments)
        cute.gemm(instruction(gemm, add or k > 0), total, x, w, total)
    warpgroup.commit_group()


def my_part(coordinate: TileCoordinate, rows_above: Uint32) -> TileCoordinate:
    if coordinate.expert is not None:  # It was loaded from memory, so the compiler cannot tell that all lanes agree.
        coordinate = from_lane(coordinate, 0)
    return coordinate._replace(row=coordinate.row + rows_above)


def clear(total: Tensor) -> None:
    total.fill(0.0)


def add_to(total: Tensor, partial: Tensor) -> None:
    total.store(total.load() + partial.load())
