"""Loads x for the experts' gate-up GEMM, where each row of a tile is some token's row of x.

Hopper's TMA moves only rectangles, so warps copy these rows with `cp.async`, and write the swizzle that TMA would. The
rows' tokens are listed in shared memory, since there are no registers to spare for them.
"""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute.ptx import copy_or_zeros, load_word, store_word, when
from swiglu.kernels.cute.weight_only.block import VECTOR, VECTOR_BYTES, Block, Gemm, swizzled
from swiglu.kernels.cute.weight_only.tiles import TOKEN_BYTES, Ring

VECTORS = STEP_BYTES // VECTOR_BYTES  # A row of a box has this many.


def list_tokens(block: Block, end_row: Uint32, ring: Ring) -> None:
    """All threads call this. Rows past the group's end repeat its last token, and their sums are never stored."""
    (_, tokens), me = block.x, 32 * block.warp + block.lane
    row = cutlass.min(block.x_row + me, end_row - 1)
    when(me < ring.tokens, lambda: store_word(block.token_list + me * TOKEN_BYTES, tokens[row]))
    cute.arch.sync_threads()


def copy(block: Block, stage: Uint32, first_column: Uint32, gemm: Gemm, ring: Ring) -> None:
    """This warp's share of a step. Its lanes cover whole rows, and the copiers take turns down the tile."""
    (x, _), copiers, lanes_per_row = block.x, gemm.tile.copiers, ring.boxes * VECTORS
    rows_per_warp, vector = 32 // lanes_per_row, block.lane % lanes_per_row
    first_row = block.warp // gemm.tile.turns * rows_per_warp + block.lane // lanes_per_row
    column = first_column + vector * VECTOR
    source, row_bytes = x.iterator.toint() + 2 * Int64(column), Uint32(2 * x.stride[0])
    box = stage + vector // VECTORS * ring.box_bytes
    to, exists = box + first_row * STEP_BYTES + vector % VECTORS * VECTOR_BYTES, Int32(column) < x.shape[1]
    assert ring.tokens % (copiers * rows_per_warp) == 0 and ring.tokens <= gemm.tile.threads
    for below in range(0, ring.tokens, copiers * rows_per_warp):
        token = Uint32(load_word(block.token_list + (first_row + below) * TOKEN_BYTES))
        place = swizzled(to + below % 8 * STEP_BYTES) + below // 8 * 8 * STEP_BYTES
        copy_or_zeros(place, source + Int64(token) * Int64(row_bytes), VECTOR_BYTES, exists)
