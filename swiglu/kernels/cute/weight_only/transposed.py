"""Decodes Wᵀ for dgrad, from the same bytes as forward. The stored rows now lie along K, and their blocks across it.

wgmma cannot transpose what it takes from registers, but `ldmatrix` can transpose 16-bit elements on their way there.
Each such element has several codes, for neighbouring rows of Wᵀ. Any two of them may be a thread's two rows, as long as
the epilogue knows which. A warp's rows then share one block, so each term of the sum has one scale for the whole warp.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.decoding import MXFP4, UNIT_BYTES
from swiglu.kernels.cute.ptx import load_transposed, load_vector, load_word, permute
from swiglu.kernels.cute.weight_only import loads
from swiglu.kernels.cute.weight_only.block import Block, Gemm
from swiglu.kernels.cute.weight_only.tiles import Ring

TERMS = 32  # One `ldmatrix` loads this many, as four words with two of every eight.


def my_columns(warp: Uint32, lane: Uint32, gemm: Gemm) -> list[Uint32]:
    """This thread's two rows of Wᵀ, which are columns of the output's tile."""
    if gemm.format == MXFP4:
        first = warp // 2 * MXFP4.unit + lane // 4 * 4 + 2 * _my_byte(warp, lane)
    else:
        first = warp * gemm.format.unit + lane // 4 * 2
    return [first, first + 1]


def _my_byte(warp: Uint32, lane: Uint32) -> Uint32:
    """Two warps share each element of MXFP4. Swapping bytes every eight lanes spares the epilogue bank conflicts."""
    return (warp + lane // 8) % 2


def decoder(block: Block, box: Uint32, first: Any, chunk: Any, gemm: Gemm, ring: Ring) -> Callable[[range], Any]:
    """A `many_tokens.Decoder`, whose units are counted from this first one of the box."""
    unit, width = gemm.format.unit, gemm.stored_width
    in_slot = block.lane * width + block.warp * 16 // unit * UNIT_BYTES
    swizzled = in_slot ^ (in_slot >> 3) & (width - UNIT_BYTES)  # TMA's pattern repeats every eight rows.
    codes = loads.slot(block, box, gemm, ring) + first * unit * width + swizzled
    scales = loads.scales_in_slot(block, box, gemm, ring) + first * unit * loads.scale_bytes(gemm)

    def decode(units: range) -> list[list[Int32]]:
        pairs, multiply = [], _mxfp4 if gemm.format == MXFP4 else _fp8
        for k in range(units.start * unit, units.stop * unit, TERMS):
            pairs += multiply(load_transposed(codes + k * width), scales + k * loads.scale_bytes(gemm), block, gemm)
        return [pairs[0::2], pairs[1::2]]

    return decode


def _mxfp4(words: list[Int32], scales: Uint32, block: Block, gemm: Gemm) -> list[Int32]:
    """Each word's pair in my first row, and then in my second. Lanes i and i + 16 read the scales of the i-th pair."""
    rows = [block.lane % 16 * 2 + i for i in range(2)]
    places = [scales + row * loads.scale_bytes(gemm) + loads.scale_offset(block, row, gemm) for row in rows]
    even, odd = (load_word(place + block.warp // 2, "u8") for place in places)

    def share_out(mine: Int32) -> list[Int32]:
        """From a value for each pair of terms, one for each pair of my weights."""
        by_word = [cute.arch.shuffle_sync(mine, block.lane % 4 + 4 * i) for i in range(len(words))]
        return [each for each in by_word for _ in range(2)]

    selector = Int32(_my_byte(block.warp, block.lane) * 0x1111 + 0x6240)
    mine = [permute(words[i], words[i + 1], selector) for i in range(0, len(words), 2)]
    return decoding.mxfp4_across_blocks(mine, permute(even, odd, 0x5410), share_out)


def _fp8(words: list[Int32], scales: Uint32, block: Block, gemm: Gemm) -> list[Int32]:
    """Each word's pair in my first row, and then in my second."""
    pairs = []
    for i, word in enumerate(words):
        factors = load_vector(scales + (8 * i + block.lane % 4 * 2) * loads.scale_bytes(gemm), Float32, words=2)
        by_row = permute(word, word, 0x3120)
        pairs += [decoding.fp8(by_row >> bit, gemm.dtype, factors) for bit in (0, 16)]
    return pairs
