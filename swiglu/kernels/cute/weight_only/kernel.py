"""out = x·Wᵀ + b, or act(x·Wgᵀ + bg) · (x·Wuᵀ + bu), on quantised weights. The first also serves dgrad.

A thread block takes some rows of the weights, and as few tokens as its task has, so a short group costs only the time
to read and decode its expert. If there are too few rows to occupy every SM, the blocks of a cluster divide K.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint8, Uint32, const_expr, cute
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import cpasync

from swiglu.kernels.cute import decoding, vectors
from swiglu.kernels.cute.decoding import FP8
from swiglu.kernels.cute.gemm import matrices, pipeline, tma
from swiglu.kernels.cute.gemm.scheduler import from_lane
from swiglu.kernels.cute.launch import named
from swiglu.kernels.cute.ptx import kept, when
from swiglu.kernels.cute.weight_only import (
    adapter,
    epilogue,
    few_tokens,
    loads,
    many_tokens,
    scales,
    schedulers,
    transposed,
)
from swiglu.kernels.cute.weight_only.block import BOX_COLUMNS, BOX_UNITS, Block, Gemm, step_units
from swiglu.kernels.cute.weight_only.schedulers import Task
from swiglu.kernels.cute.weight_only.tiles import BARRIER_BYTES, Ring
from swiglu.kernels.grouped import TILE_ROWS


class Operands(NamedTuple):
    """Each sequence of weights has gate and up, or just one."""

    x: Any  # The kernel gets a `tma.Copy` of this matrix for each of the tile's numbers of tokens.
    codes: Sequence[Any]  # It gets one for each of these.
    scales: Sequence[Tensor]  # These are from `decoding.bytes_of`.
    biases: Sequence[Tensor | None]
    u: Tensor | None
    factors: Sequence[Tensor | None]  # Their modes are the column, the rank and perhaps the expert.
    outputs: Sequence[Any]  # These are `epilogue.Views`.
    routing: Sequence[Any]  # These are the scheduler's arguments.


@cute.kernel
def kernel(flat: Any, gemm: Constexpr) -> None:
    if cute.arch.thread_idx()[0] == 32:
        prefetch_descriptors(Operands(*flat))
    if const_expr(not gemm.starts_early):
        cute.arch.griddepcontrol_wait()
    dispatch(Operands(*flat), gemm)


def prefetch_descriptors(operands: Operands) -> None:
    for atom, _ in (*operands.codes, *operands.x):
        cpasync.prefetch_descriptor(atom)


def dispatch(operands: Operands, gemm: Gemm) -> None:
    """Branches to the code for the task's number of tokens."""
    task = getattr(schedulers, gemm.scheduler)(gemm.tile.tokens[-1], *operands.routing)
    tokens, sizes = task.end_row - task.first_row, gemm.tile.tokens
    for x, fewer, size in zip(operands.x, (0, *sizes), sizes, strict=False):
        fits = (tokens > fewer) & ((tokens <= size) | (size == sizes[-1]))
        when(fits, functools.partial(run, operands._replace(x=x), task, gemm, gemm.ring(size)))
    # A kernel that ended before the one before it would let the next one start too soon.
    when(tokens == 0, cute.arch.griddepcontrol_wait)


def run(operands: Operands, task: Task, gemm: Gemm, ring: Ring) -> None:
    block, weight_rows = my_block(operands, task, gemm, ring)
    pipeline.create(block.barriers, ring.stages, 1, gemm.tile.warps)
    if gemm.starts_early and not gemm.tile.preloads:
        cute.arch.griddepcontrol_wait()
    if gemm.tile.triggers or gemm.scheduler == "grouped":
        cute.arch.griddepcontrol_launch_dependents()

    def tile_of_tokens(i: Uint32) -> None:
        row = task.first_row + i * ring.tokens
        here = block._replace(x_row=task.x_row + i * ring.tokens, steps_before=i * block.steps)
        total = product(operands, here, weight_rows, row, gemm, ring)
        if task.weight is not None:
            by_row(total, lambda value, half: Float32(cutlass.select_(task.present, value * task.weight, Float32(0))))
        epilogue.share(total, block, gemm)
        live = cutlass.min(task.end_row - row, Uint32(ring.tokens))
        epilogue.finish(tuple(operands.outputs), block, task.column_tile, row, live, gemm)

    if gemm.scheduler == "grouped" and gemm.tile.tokens[-1] == ring.tokens < TILE_ROWS:
        each_tile((task.end_row - task.first_row + ring.tokens - 1) // ring.tokens, tile_of_tokens, gemm)
    else:
        tile_of_tokens(Uint32(0))
        if gemm.cluster > 1:  # No block may end while its shared memory is being read.
            epilogue.meet(gemm)


@cute.jit
def each_tile(count: Uint32, body: Constexpr, gemm: Constexpr) -> None:
    """A group that outgrows the tile reads its weights again, most likely from L2."""
    for i in cutlass.range(count, unroll=1):
        body(Uint32(i))
        cute.arch.fence_proxy("async.shared", space="cta")  # TMA will overwrite what the epilogue wrote.
        epilogue.meet(gemm)


def product(operands: Operands, block: Block, weight_rows: Any, first_row: Uint32, gemm: Gemm, ring: Ring) -> Tensor:
    """This block's part of the sum. The block that has the start of K adds the adapter and the biases."""
    coming, leads = scales.request(block, Uint32(0), gemm), block.first_unit == 0
    loads.start(block, gemm, ring)
    total = cute.make_rmem_tensor(many_tokens.instruction(gemm, ring).partition_shape_C((64, ring.tokens)), Float32)
    total.fill(0.0)
    biases = [bias_of(b, row, block.expert) for b, row in zip(both(operands.biases), weight_rows, strict=True)]
    if scales_the_sum := gemm.format == FP8 and not gemm.transposed:
        channel_scales = [cute.make_tensor(vectors.pointer(Float32, address), 1)[0] for address in block.scales]
    (few_tokens if ring.has_few_tokens else many_tokens).accumulate(total, block, coming, gemm, ring)
    cute.arch.sync_threads()  # The epilogue may now take the ring's memory.
    if scales_the_sum:
        by_row(total, lambda value, half: value * channel_scales[half])
    if operands.u is not None:  # Before the loop, this would make ptxas serialise wgmma.
        stacks = [f if block.expert is None else f[None, None, block.expert] for f in both(operands.factors)]
        factors = tuple(factor[row, None] for factor, row in zip(stacks, weight_rows, strict=True))
        when(leads, lambda: adapter.add(total, operands.u, factors, first_row, block.lane, gemm.rank))
    if any(b is not None for b in operands.biases):
        added = [Float32(cutlass.select_(leads, bias.to(Float32), Float32(0))) for bias in biases]
        by_row(total, lambda value, half: value + added[half])
    return total


def my_block(operands: Operands, task: Task, gemm: Gemm, ring: Ring) -> tuple[Block, list[Uint32]]:
    """The block, and this thread's two rows of the weights."""
    warp, lane = from_lane(cute.arch.warp_idx(), 0), Uint32(cute.arch.thread_idx()[0]) % 32
    (n, units), first = sizes_of(operands, gemm), task.column_tile * gemm.columns
    rows = [first, first + gemm.columns // 2 if gemm.activation is None else first]
    first_unit, steps = part_of_k(Uint32(units), task, gemm, ring)
    if gemm.transposed:
        columns, my_scales = transposed.my_columns(warp, lane, gemm), operands.scales[0]
        my_rows = [cutlass.min(first + column, Uint32(n) - 1) for column in columns]
    else:
        columns = [half + 8 * warp + lane // 4 for half in (0, gemm.tile.rows // 2)]
        my_rows = [cutlass.min(row + columns[0], Uint32(n) - 1) for row in rows]
        my_scales = [
            decoding.address(matrix, row, first_unit + lane % 4 * 4, task.expert)
            for matrix, row in zip(both(operands.scales), my_rows, strict=True)
        ]
    if ring.has_few_tokens:
        lane, my_scales = kept(lane), list(map(kept, my_scales))
    shared = from_lane(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint(), 0)
    barriers = cute.make_ptr(Int64, Int32(shared + shared_bytes(gemm) - BARRIER_BYTES), cutlass.AddressSpace.smem)
    weights = both(operands.codes), rows, task.expert, columns, my_scales
    along_k = first_unit, steps, units - Int32(first_unit)
    return Block(warp, lane, shared, barriers, operands.x, *weights, *along_k), my_rows


def sizes_of(operands: Operands, gemm: Gemm) -> tuple[Int32, Int32]:
    """N, and K in units."""
    rows, units, _ = operands.scales[0].shape
    unit = gemm.format.unit
    return (units * unit, (rows + unit - 1) // unit) if gemm.transposed else (rows, units)


def part_of_k(units: Uint32, task: Task, gemm: Gemm, ring: Ring) -> tuple[Uint32, Uint32]:
    """This block's first unit, and its steps. A block with nothing to add still takes one, which keeps it simple."""
    splits, per_step = gemm.tile.splits, step_units(ring)
    share = (units + BOX_UNITS * splits - 1) // (BOX_UNITS * splits) * BOX_UNITS
    first_unit = Uint32(cute.arch.block_idx()[0]) % splits * share
    mine = cutlass.min(Int32(units) - Int32(first_unit), Int32(share))
    mine = mine if task.present is None else mine * Int32(task.present)
    steps = from_lane(Uint32(cutlass.max(mine, 1) + per_step - 1) // per_step, 0)
    return first_unit, cutlass.max(steps, Uint32(1))  # This shows the compiler that the loop runs.


def both(sides: Sequence[Any]) -> list[Any]:
    """What a thread's two rows of weights get."""
    return [sides[0], sides[-1]]


def bias_of(biases: Tensor | None, row: Uint32, expert: Uint32 | None) -> Any:
    return Float32(0) if biases is None else matrices.of_expert(biases, expert)[row]


def by_row(total: Tensor, update: Callable[[Float32, int], Float32]) -> None:
    """Updates each sum, given which half of the tile its row of weights is in."""
    for i in range(cute.size(total)):
        total[i] = update(total[i], i // 2 % 2)


def shared_bytes(gemm: Gemm) -> int:
    rings = [gemm.ring(tokens).size(gemm.tile.rows) for tokens in gemm.tile.tokens]
    return max(*rings, gemm.tile.tokens[-1] * epilogue.row_bytes(gemm)) + BARRIER_BYTES


def launch(stream: Any, gemm: Gemm, operands: Operands, tasks: Int64) -> None:
    """`tasks` is the grid's z, which the scheduler reads."""

    def loader(ring: Ring) -> tma.Copy:
        load, box = cpasync.CopyBulkTensorTileG2SOp(), (ring.x_rows, BOX_COLUMNS)
        return tuple(cpasync.make_tiled_tma_atom(load, operands.x, loads.x_box(gemm, ring), box))

    x = tuple(loader(gemm.ring(tokens)) for tokens in gemm.tile.tokens)
    codes = tuple(tma.loader(each, loads.codes_box(gemm)) for each in operands.codes)
    kind = "gate_up" if gemm.activation else "dgrad" if gemm.transposed else "down"
    name = f"swiglu_cute_weight_only_{gemm.scheduler}_{kind}"
    named(name, kernel)(tuple(operands._replace(x=x, codes=codes)), gemm).launch(
        grid=[gemm.cluster, (sizes_of(operands, gemm)[0] + gemm.columns - 1) // gemm.columns, Int32(tasks)],
        block=[gemm.tile.threads, 1, 1],
        cluster=[gemm.cluster, 1, 1] if gemm.cluster > 1 else None,
        smem=shared_bytes(gemm),
        min_blocks_per_mp=gemm.tile.blocks,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )
