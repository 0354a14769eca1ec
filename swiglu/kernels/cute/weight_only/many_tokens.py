"""The loop along K for over 16 tokens. wgmma takes the weights from registers, and x from shared memory.

It wants two rows from each thread, and every fourth pair of a row, which in MXFP4 is one byte of each word. So the four
threads that share a row all read a unit, and each picks its bytes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, const_expr, cute
from cutlass.cute import Tensor
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.decoding import MXFP4, Scale
from swiglu.kernels.cute.gemm import tma
from swiglu.kernels.cute.ptx import load_vector, load_word, permute, when
from swiglu.kernels.cute.weight_only import loads, scales, transposed
from swiglu.kernels.cute.weight_only.block import BOX_COLUMNS, Block, Gemm, step_units
from swiglu.kernels.cute.weight_only.scales import Chunk
from swiglu.kernels.cute.weight_only.tiles import Ring

Decoder = Callable[[range], list[list[Int32]]]  # It gives this thread's pairs of some units, in each of its two rows.


def instruction(gemm: Gemm, ring: Ring) -> cute.TiledMma:
    rest = warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K
    mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(gemm.dtype, Float32, (64, ring.tokens, 16), *rest))
    mma.set(warpgroup.Field.ACCUMULATE, True)
    return mma


@cute.jit
def accumulate(total: Tensor, block: Block, coming: Any, gemm: Constexpr, ring: Constexpr) -> None:
    """A round takes a box of codes, so that most addresses are constants. `coming` is the first chunk of scales."""
    chunk, boxes = scales.before_first(coming), block.steps // ring.steps_per_box
    for box in cutlass.range(boxes, unroll=1):
        chunk, coming = scales.for_box(block, Uint32(box), chunk, coming, gemm)
        _steps(total, block, Uint32(box), 0, ring.steps_per_box, chunk, gemm, ring)
    if const_expr(ring.steps_per_box > 1):  # K may end within a box.
        warpgroup.wait_group(0)
        chunk, coming = scales.for_box(block, boxes, chunk, coming, gemm)
        for i in cutlass.range(block.steps % ring.steps_per_box, unroll=1):
            _steps(total, block, boxes, Uint32(i), 1, chunk, gemm, ring)
    warpgroup.wait_group(0)
    loads.release(block, block.steps - 1, ring)


def _steps(
    total: Tensor, block: Block, box: Uint32, first: Any, count: int, chunk: Chunk, gemm: Gemm, ring: Ring
) -> None:
    """So many of a box's steps, from `first` on."""
    decoder, units = _mxfp4_decoder if gemm.format == MXFP4 else _fp8_decoder, step_units(ring)
    decode = (transposed.decoder if gemm.transposed else decoder)(block, box, first * units, chunk, gemm, ring)
    for i in range(count):
        _step(total, block, box * ring.steps_per_box + first + i, range(i * units, (i + 1) * units), decode, gemm, ring)


def _step(total: Tensor, block: Block, step: Uint32, units: range, decode: Decoder, gemm: Gemm, ring: Ring) -> None:
    """A step has several parts, and each is decoded while the tensor cores multiply the one before it."""
    mma, is_later = instruction(gemm, ring), Boolean(True) if units[0] else step > 0
    layout = tma.swizzled(gemm.dtype, (ring.tokens, BOX_COLUMNS, ring.boxes))
    stage = tma.at(loads.pointer(loads.x_stage(block, step, ring)), gemm.dtype, layout)
    x, k, size = mma.make_fragment_B(mma.get_slice(0).partition_B(stage)), 0, len(units) // max(ring.boxes, 2)
    loads.wait(block, step, ring)
    for part, start in enumerate(range(0, len(units), size)):
        upper, lower = decode(units[start : start + size])
        fragments = [_fragment((upper[i], lower[i], upper[i + 1], lower[i + 1]), gemm) for i in range(0, len(upper), 2)]
        warpgroup.fence()
        for weights in fragments:
            cute.gemm(mma, total, weights, x[None, None, k % 4, k // 4], total)
            k += 1
        warpgroup.commit_group()
        warpgroup.wait_group(1)
        if part == 0:  # Only now has wgmma finished with the step before.
            when(is_later, lambda: loads.release(block, step - 1, ring))
        if part == 1:
            loads.refill(block, step, is_later, gemm, ring)


def _mxfp4_decoder(block: Block, box: Uint32, first: Any, chunk: Chunk, gemm: Gemm, ring: Ring) -> Decoder:
    """Its units are counted from this first one of the box."""
    address, selector = loads.my_units(block, box, first, gemm, ring), Int32(block.lane % 4 * 0x11 + 0x40)
    is_large = decoding.any_large(chunk)

    def four_scales(word: Int32, which: int) -> Int32:
        return Int32(Uint32(scales.of_box(word, box, which + first // 4)) >> first % 4 * 8)

    folded = [[four_scales(word, which) for which in range(2)] for word in map(decoding.fold, chunk)]

    def scale(half: int, unit: int) -> Scale:
        return Scale(folded[half][unit // 4], functools.partial(four_scales, chunk[half], unit // 4), 1 << unit % 4 * 8)

    def my_bytes(words: Sequence[Int32]) -> Int32:
        return permute(permute(words[0], words[1], selector), permute(words[2], words[3], selector), 0x5410)

    def decode(units: range) -> list[list[Int32]]:
        both = [(half, unit) for half in range(2) for unit in units]
        loaded = [load_vector(address(*each)) for each in both]
        pairs = decoding.mxfp4(list(map(my_bytes, loaded)), [scale(*each) for each in both], is_large)
        return [pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]]

    return decode


def _fp8_decoder(block: Block, box: Uint32, first: Any, chunk: Chunk, gemm: Gemm, ring: Ring) -> Decoder:
    address = loads.my_units(block, box, first, gemm, ring, byte=block.lane % 4 * 2)

    def decode(units: range) -> list[list[Int32]]:
        loaded = [[load_word(address(half, unit) + k, "u16") for unit in units for k in (0, 8)] for half in range(2)]
        return [[decoding.fp8(codes, gemm.dtype) for codes in row] for row in loaded]

    return decode


def _fragment(pairs: Sequence[Int32], gemm: Gemm) -> Tensor:
    words = cute.make_rmem_tensor(4, Int32)
    for i, pair in enumerate(pairs):
        words[i] = pair
    return cute.make_tensor(cute.recast_ptr(words.iterator, dtype=gemm.dtype), cute.make_layout(((2, 2, 2), 1)))
