"""Quantised weights, from the bytes that a checkpoint stores to pairs of 16-bit values in registers.

A *unit* is 16 bytes of codes, which are 32 weights of MXFP4 or 16 of FP8. It has one scale.

An MXFP4 code is a sign, two bits of exponent and one of fraction. Put in bits 15 and 8 to 6 of a bfloat16, it reads as
its value times 2⁻¹²⁶, subnormals included. That idea is from triton_kernels, which reorders the bits beforehand. Here
they are moved in the kernel, with 15 integer instructions for 8 weights, and one multiplication finishes each pair.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint8, Uint32, cute, range_constexpr
from cutlass.cute import Tensor

from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.launch import Argument, Numbers
from swiglu.kernels.cute.ptx import permute, ptx, type_name, when
from swiglu.kernels.interface import Refusal
from swiglu.kernels.launcher import is_hopper
from swiglu.weight_only import is_packed, is_transposed

UNIT_BYTES = 16
WORD_BYTES = 4  # A scale is copied with the rest of its word, since `cp.async` moves no less.
TOP_BITS = -0x7F7F7F80  # This is 0x80808080.
CANNOT_DECODE = Refusal("it decodes weights on a Hopper, to 16 bits, and needs rows of whole, aligned 16-byte units")
WRONG_AXIS = Refusal("its kernel needs weights that are packed along their other axis")


class Format(NamedTuple):
    unit: int  # The weights in a unit.
    scale_step: int  # The bytes from one unit's scale to the next one's.


MXFP4, FP8 = Format(32, 1), Format(16, 0)


class Stored(NamedTuple):
    """What a planner knows of one or two quantised weights."""

    format: Format
    numbers: dict[str, int]  # These are for `bytes_of`.


def stored(x: torch.Tensor, name: str, weights: Sequence[Any], transposed: bool) -> Stored | Refusal:
    """Describes these pairs of codes and scales, of which the first has this name.

    They must be packed along K, as in forward, or with `transposed` along N, as in dgrad.
    """
    if is_transposed(*weights[0]) != transposed:
        return WRONG_AXIS
    weights = [(w.mT, scales.mT) for w, scales in weights] if transposed else weights
    (w, scales), format = weights[0], MXFP4 if is_packed(weights[0][0]) else FP8
    dtypes = (torch.bfloat16,) if format == MXFP4 else (torch.bfloat16, torch.float16)
    alike = all(each.stride() == w.stride() and theirs.stride() == scales.stride() for each, theirs in weights)
    aligned = all(n % UNIT_BYTES == 0 for n in (w.shape[-1], *w.stride()[:-1], *(t.data_ptr() for t, _ in weights)))
    contiguous = w.stride(-1) == 1 and (scales.shape[-1] == 1 or scales.stride(-1) == 1)
    fits = 0 < min(w.shape) <= max(w.shape) < 2**29 and 0 < min(w.stride()) <= max(w.stride()) < 2**40
    if not (is_hopper(x.device) and x.dtype in dtypes and alike and aligned and contiguous and fits):
        return CANNOT_DECODE
    numbers = {f"{name} rows": w.shape[-2], f"{name} units": w.shape[-1] // UNIT_BYTES}
    for part, t in (("codes", w), ("scales", scales)):
        numbers[f"{name} {part} row bytes"] = t.stride(-2) * t.element_size()
        numbers[f"{name} {part} expert bytes"] = t.stride(0) * t.element_size()
    return Stored(format, numbers)


def bytes_of(argument: Argument, numbers: Numbers, name: str, part: str, step: int) -> Tensor:
    """The part "codes" or "scales" of a weight that `stored` described, as bytes with the modes (row, unit, expert)."""
    shape = Int32(numbers[f"{name} rows"]), Int32(numbers[f"{name} units"]), Int32(1)
    strides = numbers[f"{name} {part} row bytes"], step, numbers[f"{name} {part} expert bytes"]
    return cute.make_tensor(vectors.pointer(Uint8, argument.address), cute.make_layout(shape, stride=strides))


def address(t: Tensor, row: Uint32, unit: Uint32, expert: Uint32 | None) -> Int64:
    """`t` is from `bytes_of`."""
    within = t.iterator.toint() + Int64(row) * t.stride[0] + Int64(unit) * t.stride[1]
    return within if expert is None else within + Int64(expert) * t.stride[2]


class Scale(NamedTuple):
    """One of the four MXFP4 scales in a word."""

    folded: Int32  # It is the word from `fold`.
    word: Callable[[], Int32]  # This gives the word as it is stored, which is seldom needed.
    place: Any  # It is 1 << 8 · the byte's number.

    @classmethod
    def of(cls, word: Int32, place: Any) -> "Scale":
        return cls(fold(word), lambda: word, place)


def fold(word: Int32) -> Int32:
    """Lowers each of four scales to at most 128. Up to there, a scale's product with 2¹²⁶ fits a bfloat16."""
    return word & ~(permute(word, word, 0xBA98) & ~TOP_BITS)


def any_large(words: Sequence[Int32]) -> Boolean:
    """Whether `fold` might change a scale anywhere in this warp. Such a block has a weight of 7 or more."""
    either = words[0]
    for word in words[1:]:
        either |= word
    return cute.arch.vote_any_sync(either & TOP_BITS != 0)


def mxfp4(words: Sequence[Int32], scales: Sequence[Scale], is_large: Boolean) -> list[Int32]:
    """The pair of weights in each byte of these words. Each word has its scale. `is_large` is from `any_large`."""
    decoded = mxfp4_apart([ptx(_EXCHANGE, 1, word) for word in words], scales, is_large)
    return [decoded[4 * i + byte] for i in range(len(words)) for byte in (0, 2, 1, 3)]


def mxfp4_apart(words: Sequence[Int32], scales: Sequence[Scale], is_large: Boolean) -> list[Int32]:
    """The same in fewer instructions, but a word's i-th pair is its weights i and i + 4."""
    factors = {id(scale): _dot(scale.folded, scale.place << _EXPONENT, 126 << _EXPONENT) for scale in scales}
    pairs = cute.make_rmem_tensor((4, len(words)), Int32)
    for i, (word, scale) in enumerate(zip(words, scales, strict=True)):
        for j, pair in enumerate(ptx(_FOUR_PAIRS, 4, word)):
            pairs[j, i] = ptx(_TIMES_LOW_HALF, 1, pair, factors[id(scale)])
    _finish_large_scales(pairs, tuple(scales), is_large)
    return [pairs[j, i] for i in range(len(words)) for j in range(4)]


def mxfp4_across_blocks(words: Sequence[Int32], two_scales: Int32, share_out: Callable[[Int32], Any]) -> list[Int32]:
    """`mxfp4_apart`, where the two weights of a pair have different scales.

    Each lane has two scales, in the halves of a word. From a value in each lane, `share_out` gives one for each pair.
    """
    pairs = cute.make_rmem_tensor(4 * len(words), Int32)
    for i, pair in enumerate(pair for word in words for pair in ptx(_FOUR_PAIRS, 4, word)):
        pairs[i] = pair

    def multiply(factors: Int32) -> None:
        for i, factor in enumerate(share_out(factors)):
            pairs[i] = ptx("mul.rn.bf16x2 {$w0}, {$r0}, {$r1};", 1, pairs[i], factor)

    multiply(fold(two_scales) + 126 * 0x10001 << _EXPONENT)
    when(any_large([two_scales]), lambda: multiply(_left_out(two_scales & 255) | _left_out(two_scales >> 16) << 16))
    return [pairs[i] for i in range(4 * len(words))]


def paired_apart(pairs: Sequence[Int32]) -> list[Int32]:
    """Eight neighbouring 16-bit values, paired as `mxfp4_apart` pairs its weights."""
    return [permute(pairs[i], pairs[i + 2], halves) for i in (0, 1) for halves in (0x5410, 0x7632)]


@cute.jit
def _finish_large_scales(pairs: Tensor, scales: Constexpr, is_large: Boolean) -> None:
    """Multiplies by what `fold` left out, which most warps skip."""
    if is_large:
        for i in range_constexpr(len(scales)):
            scale = _dot(scales[i].word(), scales[i].place, 0)
            for j in range_constexpr(4):
                pairs[j, i] = ptx(_TIMES_LOW_HALF, 1, pairs[j, i], _left_out(scale))


def _left_out(scale: Int32) -> Int32:
    """The factor that `fold` leaves out of a scale, as a bfloat16. The scale 255 stands for NaN."""
    return Int32(cutlass.select_(scale == 255, Int32(0x7FC0), cutlass.max(scale, 128) - 1 << _EXPONENT))


def _dot(word: Int32, factors: Any, addend: int) -> Int32:
    """`dp4a` takes out a byte, shifts it and adds to it at once, and not on the pipe that the codes keep busy."""
    return ptx("dp4a.u32.u32 {$w0}, {$r0}, {$r1}, {$r2};", 1, word, Int32(factors), Int32(addend))


def fp8(two_codes: Int32, dtype: Any, scales: Sequence[Float32] | None = None) -> Int32:
    """The pair in the low half of a word. The hardware converts FP8 only to float16, which holds every code."""
    pair = ptx("{ .reg .b16 low; cvt.u16.u32 low, {$r0}; cvt.rn.f16x2.e4m3x2 {$w0}, low; }", 1, two_codes)
    if dtype == cutlass.Float16 and scales is None:
        return pair
    both = ptx(_UPCAST, 2, pair, result=Float32)
    even, odd = both if scales is None else (each * scale for each, scale in zip(both, scales, strict=True))
    return ptx(f"cvt.rn.{type_name(dtype)}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};", 1, even, odd)


_EXPONENT = 7  # A bfloat16's exponent starts at this bit.

# This exchanges four codes, so that each byte's two lie 16 bits apart. The bytes then come in the order 0, 2, 1, 3.
_EXCHANGE = """{
    .reg .b32 shifted, half_done;
    shl.b32 shifted, {$r0}, 12;
    lop3.b32 half_done, shifted, {$r0}, 0x0F0F0000, 0xE4;
    shr.u32 shifted, {$r0}, 12;
    lop3.b32 {$w0}, shifted, half_done, 0x0000F0F0, 0xE4;
}"""
# A sign has to move six bits further than the rest of its code. So each `lop3` takes the signs of four codes from one
# shifted copy of the word, and their other bits from another.
_FOUR_PAIRS = """{
    .reg .b32 signs, rest, four;
    shl.b32 signs, {$r0}, 8;
    shl.b32 rest, {$r0}, 2;
    lop3.b32 four, signs, rest, 0x88008800, 0xE4;
    and.b32 {$w1}, four, 0x81C081C0;
    shl.b32 four, four, 4;
    and.b32 {$w0}, four, 0x81C081C0;
    shr.u32 rest, {$r0}, 6;
    lop3.b32 four, {$r0}, rest, 0x88008800, 0xE4;
    and.b32 {$w3}, four, 0x81C081C0;
    shl.b32 four, four, 4;
    and.b32 {$w2}, four, 0x81C081C0;
}"""
_TIMES_LOW_HALF = """{
    .reg .b16 low, high;
    .reg .b32 twice;
    mov.b32 {low, high}, {$r1};
    mov.b32 twice, {low, low};
    mul.rn.bf16x2 {$w0}, {$r0}, twice;
}"""
_UPCAST = """{
    .reg .b16 even, odd;
    mov.b32 {even, odd}, {$r0};
    cvt.f32.f16 {$w0}, even;
    cvt.f32.f16 {$w1}, odd;
}"""
