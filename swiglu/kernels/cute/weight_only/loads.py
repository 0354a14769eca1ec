"""How TMA fills the ring with x and with the codes, both as they are stored.

Several blocks share an SM and hide each other's start and epilogue, or else one has a very large accumulator. Either
leaves no registers for a producer, so the warps take turns at it. Steps count from the start of the block's part of K.

The experts' x is sorted beforehand. Gathering it here with `cp.async` measured up to 37% slower than that copy and TMA.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint8, Uint32, cute

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.decoding import MXFP4, UNIT_BYTES, WORD_BYTES
from swiglu.kernels.cute.gemm import pipeline, tma
from swiglu.kernels.cute.ptx import copy_or_zeros, when
from swiglu.kernels.cute.weight_only.block import BOX_COLUMNS, BOX_UNITS, Block, Gemm, step_units
from swiglu.kernels.cute.weight_only.tiles import Ring


def start(block: Block, gemm: Gemm, ring: Ring) -> None:
    """Fills the whole ring. A block that preloads waits for the kernel before it only now, and only for x."""
    if gemm.tile.preloads:
        _for_each_stage(_load_weights, block, gemm, ring)
        cute.arch.griddepcontrol_wait()
    _for_each_stage(_load_x if gemm.tile.preloads else _fill, block, gemm, ring)


@cute.jit
def _for_each_stage(load: Constexpr, block: Block, gemm: Constexpr, ring: Constexpr) -> None:
    for step in cutlass.range(block.warp, cutlass.min(block.steps, Uint32(ring.stages)), gemm.tile.warps, unroll=1):
        load(block, Uint32(step), gemm, ring)


def refill(block: Block, step: Uint32, is_later: Boolean, gemm: Gemm, ring: Ring) -> None:
    """During a step that is later than the first, one warp fills the stage of the step before it again."""
    ahead, my_turn = step + (ring.stages - 1), step % gemm.tile.warps == block.warp
    when(is_later & (ahead < block.steps) & my_turn, lambda: _fill(block, ahead, gemm, ring))


def wait(block: Block, step: Uint32, ring: Ring) -> None:
    pipeline.wait_until_full(block.barriers, ring, block.steps_before + step)


def release(block: Block, step: Uint32, ring: Ring) -> None:
    cute.arch.sync_warp()  # One lane arrives for the reads of all.
    pipeline.release(block.barriers, ring, block.steps_before + step)


def _fill(block: Block, step: Uint32, gemm: Gemm, ring: Ring) -> None:
    _load_weights(block, step, gemm, ring)
    _load_x(block, step, gemm, ring)


def _load_weights(block: Block, step: Uint32, gemm: Gemm, ring: Ring) -> None:
    """Tells the step's barrier what TMA will bring, and loads a box of codes if this step is the first to need it."""
    in_ring, unit = block.steps_before + step, block.first_unit + step * step_units(ring)
    full, starts_box = pipeline.full(block.barriers, ring, in_ring), step % ring.steps_per_box == 0
    rows = ring.boxes * ring.x_rows + Int32(starts_box) * gemm.tile.rows

    def load_scales() -> None:
        _copy_scales(block, unit, scales_in_slot(block, step // ring.steps_per_box, gemm, ring), gemm)
        pipeline.await_copies(block.barriers, ring, in_ring)

    def load_codes() -> None:
        first = slot(block, step // ring.steps_per_box, gemm, ring)
        for half, (copy, corner) in enumerate(_corners(block, unit, gemm)):
            tma.load(copy, corner, _half_of_codes(first + half * _half_bytes(gemm), gemm), full)

    pipeline.wait_until_empty(block.barriers, ring, in_ring)
    if gemm.transposed:
        when(starts_box, load_scales)
    pipeline.expect_tx(block.barriers, ring, in_ring, rows * STEP_BYTES)
    when(starts_box, load_codes)


def _load_x(block: Block, step: Uint32, gemm: Gemm, ring: Ring) -> None:
    """The same warp has loaded the step's weights, and so has seen the stage empty."""
    in_ring, stage = block.steps_before + step, x_stage(block, step, ring)
    column = (block.first_unit + step * step_units(ring)) * gemm.format.unit
    for box in range(ring.boxes):
        to = tma.at(pointer(stage + box * ring.box_bytes), gemm.dtype, x_box(gemm, ring))
        tma.load(block.x, (block.x_row, column + box * BOX_COLUMNS), to, pipeline.full(block.barriers, ring, in_ring))


def x_box(gemm: Gemm, ring: Ring) -> cute.ComposedLayout:
    """It has the usual swizzle, even if it has fewer rows than that spans."""
    swizzle = tma.swizzled(gemm.dtype, (ring.tokens, BOX_COLUMNS)).inner
    return cute.make_composed_layout(swizzle, 0, cute.make_layout((ring.x_rows, BOX_COLUMNS), stride=(BOX_COLUMNS, 1)))


def x_stage(block: Block, step: Uint32, ring: Ring) -> Uint32:
    return block.shared + (block.steps_before + step) % ring.stages * ring.stage_bytes


def my_units(block: Block, box: Uint32, first: Any, gemm: Gemm, ring: Ring, byte: Any = 0) -> Callable[..., Uint32]:
    """Returns a function from a half of the tile, and a unit's distance from `first`, to its address in my row.

    The swizzle is an exclusive or, so the distances must be less than the lowest bit of `first`.
    """
    row, swizzle = 8 * block.warp + block.lane // 4, block.lane // 4 * UNIT_BYTES
    start = (slot(block, box, gemm, ring) + (row * STEP_BYTES + swizzle + byte)) ^ first * UNIT_BYTES
    return lambda half, unit: (start ^ unit * UNIT_BYTES) + half * _half_bytes(gemm)


def pointer(address: Uint32) -> cute.Pointer:
    return cute.make_ptr(Uint8, Int32(address), cutlass.AddressSpace.smem, assumed_align=128)


def slot(block: Block, box: Uint32, gemm: Gemm, ring: Ring) -> Uint32:
    return block.shared + ring.stages * ring.stage_bytes + box % ring.slots * ring.slot_bytes(gemm.tile.rows)


def codes_box(gemm: Gemm) -> tuple[int, int]:
    """The rows and bytes of the stored matrix that fill half a slot."""
    return _half_bytes(gemm) // gemm.stored_width, gemm.stored_width


def _half_bytes(gemm: Gemm) -> int:
    return gemm.tile.rows // 2 * STEP_BYTES


def _half_of_codes(address: Uint32, gemm: Gemm) -> cute.Tensor:
    return tma.at(pointer(address), Uint8, tma.swizzled(Uint8, codes_box(gemm)))


def _corners(block: Block, unit: Uint32, gemm: Gemm) -> list[tuple[Any, tuple[Uint32, ...]]]:
    """For each half of a slot, its copy and the corner of its box of codes. Transposed, the halves divide K."""
    corners = [(row, unit * UNIT_BYTES) for row in block.rows]
    if gemm.transposed:
        byte = block.rows[0] // gemm.format.unit * UNIT_BYTES
        corners = [(unit * gemm.format.unit + half * codes_box(gemm)[0], byte) for half in range(2)]
    expert = () if block.expert is None else (block.expert,)
    return [(copy, (*corner, *expert)) for copy, corner in zip(block.codes, corners, strict=True)]


def scales_in_slot(block: Block, box: Uint32, gemm: Gemm, ring: Ring) -> Uint32:
    """Transposed codes are followed by `scale_bytes` for each of their stored rows."""
    return slot(block, box, gemm, ring) + 2 * _half_bytes(gemm)


def scale_bytes(gemm: Gemm) -> int:
    """`cp.async` moves aligned words, and a tile's four scales of MXFP4 may straddle two."""
    return 2 * WORD_BYTES if gemm.format == MXFP4 else WORD_BYTES


def scale_offset(block: Block, row: Uint32, gemm: Gemm) -> Uint32:
    """Where the first scale lies among a row's bytes. It is the same for every fourth row."""
    return Uint32(_first_scale(block, row, gemm)) % WORD_BYTES


def _first_scale(block: Block, row: Uint32, gemm: Gemm) -> Int64:
    return decoding.address(block.scales, row, block.rows[0] // gemm.format.unit, block.expert)


def _copy_scales(block: Block, unit: Uint32, to: Uint32, gemm: Gemm) -> None:
    """One warp copies the scales of the box that starts at this unit. Past the end of K, they are zeros."""
    (all_rows, all_units, _), words = block.scales.shape, scale_bytes(gemm) // WORD_BYTES
    row, word = unit * gemm.format.unit + block.lane // words, block.lane % words
    source = (_first_scale(block, row, gemm) & -WORD_BYTES) + Int64(word * WORD_BYTES)
    in_row = source <= decoding.address(block.scales, row, Uint32(all_units) - 1, block.expert)
    for below in range(0, BOX_UNITS * gemm.format.unit, 32 // words):
        mine, exists = to + block.lane * WORD_BYTES + below * scale_bytes(gemm), Int32(row) < all_rows - below
        copy_or_zeros(mine, source + below * block.scales.stride[0], WORD_BYTES, in_row & exists)
