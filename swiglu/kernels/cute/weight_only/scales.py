"""How forward's loop along K gets its MXFP4 scales. FP8's and dgrad's come in other ways, so their chunks are empty.

Their rows are too short and too odd for TMA: gpt-oss's have 90 bytes. And L1 takes a clock or more for each row that a
load touches, so loading a step's scales in each step measured up to 40% slower. Instead, each of the four threads that
share a row of weights loads a quarter of a *chunk* of its scales, a whole chunk ahead, and they shuffle those round.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute

from swiglu.kernels.cute.ptx import ptx
from swiglu.kernels.cute.weight_only.block import BOX_UNITS, Block, Gemm

CHUNK_UNITS = 16
Chunk = list[Int32]  # For each of a thread's two rows, it has a word of four scales.
Coming = list[list[Int32]]  # For each row, it has the two aligned words that those four lie in.

_LOAD_OR_ZERO = """{
    .reg .pred exists;
    setp.gt.s32 exists, {$r1}, 0;
    mov.b32 {$w0}, 0;
    @exists ld.global.L2::128B.b32 {$w0}, [{$r0}];
}"""


def request(block: Block, unit: Uint32, gemm: Gemm) -> Coming:
    """Starts to load the chunk from this unit on."""
    return [
        [ptx(_LOAD_OR_ZERO, 1, (start & -4) + byte, left + (Int32(start) & 3) - byte) for byte in (0, 4)]
        for start, left in (_mine(block, unit) if gemm.has_chunks else ())
    ]


def before_first(coming: Coming) -> Chunk:
    """Something for the loop to carry into its first round, where `for_box` replaces it."""
    return [words[0] for words in coming]


@cute.jit
def for_box(block: Block, box: Uint32, chunk: Any, coming: Any, gemm: Constexpr) -> tuple[Any, Any]:
    """The chunk that holds this box's scales, and the one after it. It must be called for each box in turn."""
    if const_expr(gemm.has_chunks):  # noqa: SIM102
        if box * BOX_UNITS % CHUNK_UNITS == 0:
            chunk = _receive(block, coming, box * BOX_UNITS)
            coming = request(block, box * BOX_UNITS + CHUNK_UNITS, gemm)
    return chunk, coming


def of_box(word: Int32, box: Uint32, half: Any) -> Int32:
    """The four scales of one half of a box's row. `word` is this thread's part of that row's chunk."""
    among_four = (32 - 4) << 8 | 31  # Only the lowest two bits of the lane then count.
    return cute.arch.shuffle_sync(word, 2 * box + half, mask_and_clamp=among_four)


def _mine(block: Block, unit: Uint32) -> list[tuple[Int64, Int32]]:
    """For each row, the address of my part of a chunk, and how many scales the row has from there on."""
    return [(row + Int64(unit), block.units - Int32(block.lane % 4 * 4) - Int32(unit)) for row in block.scales]


def _receive(block: Block, coming: Coming, unit: Uint32) -> Chunk:
    """Past the row's end the scales are zero, since a NaN there would reach the sum."""
    chunk = []
    for words, (start, left) in zip(coming, _mine(block, unit), strict=True):
        shifted = ptx("shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};", 1, *words, Int32(start) * 8)
        chunk.append(shifted & ptx("bmsk.clamp.b32 {$w0}, 0, {$r0};", 1, 8 * cutlass.min(cutlass.max(left, 0), 4)))
    return chunk
