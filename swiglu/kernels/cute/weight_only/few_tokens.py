"""The loop along K for up to 16 tokens, where the time is that of reading and decoding the weights.

With `mma.sync`, x comes from registers too, so a sum's terms may come in any order. Each of the four threads that share
a row takes two whole units of a box, decodes them in the cheapest order, and loads x to match.
"""

import functools
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Uint32, const_expr, cute
from cutlass.cute import Tensor

from swiglu.kernels.costs import STEP_BYTES
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.decoding import MXFP4, Scale
from swiglu.kernels.cute.ptx import load_vector, mma
from swiglu.kernels.cute.weight_only import loads, scales
from swiglu.kernels.cute.weight_only.block import BOX_COLUMNS, Block, Gemm
from swiglu.kernels.cute.weight_only.scales import Chunk
from swiglu.kernels.cute.weight_only.tiles import Ring

VECTOR, VECTOR_BYTES = 8, 16  # A thread loads this many values of x at once.


@cute.jit
def accumulate(total: Tensor, block: Block, coming: Any, gemm: Constexpr, ring: Constexpr) -> None:
    """A step is a box of codes. `coming` is the first chunk of scales."""
    chunk = scales.before_first(coming)
    for i in cutlass.range(block.steps, unroll=1):
        step = Uint32(i)
        chunk, coming = scales.for_box(block, step, chunk, coming, gemm)
        loads.refill(block, step, step > 0, gemm, ring)
        if const_expr(gemm.format != MXFP4):
            _multiply(total, block, step, chunk, False, gemm, ring)
        elif decoding.any_large(chunk):  # The usual case gets a copy of the code with no branch in it.
            _multiply(total, block, step, chunk, True, gemm, ring)
        else:
            _multiply(total, block, step, chunk, False, gemm, ring)
        loads.release(block, step, ring)


def _multiply(total: Tensor, block: Block, step: Uint32, chunk: Chunk, is_large: bool, gemm: Gemm, ring: Ring) -> None:
    quarter, vectors = block.lane % 4, gemm.format.unit // VECTOR
    x, codes = _my_x(block, step, gemm, ring), loads.my_units(block, step, 2 * quarter, gemm, ring)
    scale_words = [scales.of_box(word, step, quarter // 2) for word in chunk] or [None, None]
    loads.wait(block, step, ring)
    for unit in range(2):
        decode = functools.partial(_decode, byte=quarter % 2 * 2 + unit, is_large=is_large, gemm=gemm)
        upper, lower = map(decode, [load_vector(codes(half, unit)) for half in range(2)], scale_words)
        for vector in range(vectors):
            for eighth in range(ring.tokens // 8):
                tokens = load_vector((x ^ (unit * vectors + vector) * VECTOR_BYTES) + eighth * 8 * STEP_BYTES)
                tokens = decoding.paired_apart(tokens) if gemm.format == MXFP4 else tokens
                for pair in (4 * vector, 4 * vector + 2):
                    weights = upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]
                    mma(total, eighth, weights, tokens[pair % 4 : pair % 4 + 2], gemm.dtype)


def _my_x(block: Block, step: Uint32, gemm: Gemm, ring: Ring) -> Uint32:
    """The address of the first vector of x that meets my units, in my token of the first eight."""
    column, token = block.lane % 4 * 2 * gemm.format.unit, block.lane // 4 if ring.x_rows > 1 else 0
    row = column // BOX_COLUMNS * ring.box_bytes + token * STEP_BYTES
    swizzled = column % BOX_COLUMNS // VECTOR ^ row // STEP_BYTES % 8
    return loads.x_stage(block, step, ring) + (row + swizzled * VECTOR_BYTES)


def _decode(words: list[Int32], scale_word: Any, byte: Uint32, is_large: bool, gemm: Gemm) -> list[Int32]:
    """The pairs of a unit, whose scale is this byte of the word."""
    if gemm.format != MXFP4:
        return [decoding.fp8(word >> bit, gemm.dtype) for word in words for bit in (0, 16)]
    scale = Scale(
        decoding.fold(scale_word) if is_large else scale_word, lambda: scale_word, Int32(1) << Int32(8 * byte)
    )
    return decoding.mxfp4_apart(words, [scale] * len(words), Boolean(is_large))
