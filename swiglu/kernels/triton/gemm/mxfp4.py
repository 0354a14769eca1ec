"""MXFP4 weights in a GEMM's main loop: their bytes are loaded where they lie, and decoded to bfloat16 in registers.

A code is a sign, two bits of exponent and one of fraction. Put in bits 15 and 8 to 6 of a bfloat16, it reads as its
value times 2⁻¹²⁶, subnormals included, so two multiplications finish it. That idea is from triton_kernels, which
reorders the bits beforehand. Here one integer multiplication moves a pair of codes into place.

A kernel describes a tile's weights as it does any others, with pointers to their bytes, and adds `mx`: the same three
things for their scales, which are the pointers, a mask, and the stride along K. Triton pipelines only loads of four
bytes or more, and a step has as few as two scales in a row. So each loop loads its scales a step ahead, into registers.
"""

import triton
import triton.language as tl
from torch import Tensor, bfloat16

from swiglu import mxfp4
from swiglu.kernels.interface import Refusal
from swiglu.kernels.triton.activation import HAS_PTX

BLOCK, BLOCK_BYTES = tl.constexpr(mxfp4.BLOCK), tl.constexpr(mxfp4.BLOCK_BYTES)

# $4 is four bytes, $5 to $8 are their scales as pairs of bfloat16, and $0 to $3 get their pairs of weights. A selector
# of 8 makes `prmt` repeat a top bit, which is zero. Ampere multiplies bfloat16 only as an FMA, and adding −0 is exact.
_PAIR = """
    prmt.b32 pair, even, odd, 0x8{odd}8{even};
    mul.lo.u32 pair, pair, 0x1040;
    and.b32 pair, pair, 0x81C081C0;
    fma.rn.bf16x2 pair, pair, rebias, zero;
    fma.rn.bf16x2 pair{even}, pair, ${scale}, zero;"""
FOUR_BYTES = tl.constexpr(
    """{
    .reg .b32 even, odd, pair, pair<4>, rebias, zero;
    mov.b32 rebias, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    and.b32 even, $4, 0x0F0F0F0F;
    shr.u32 odd, $4, 4;
    and.b32 odd, odd, 0x0F0F0F0F;"""
    + "".join(_PAIR.format(even=i, odd=4 + i, scale=5 + i) for i in range(4))
    + "".join(f"\n    mov.b32 ${i}, pair{i};" for i in range(4))
    + "\n}"
)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """From bytes [..., n/2] and scales [..., n/32] to bfloat16 [..., n]."""
    # A scale is an exponent field. The top bit of the fraction makes 0 into 2⁻¹²⁷, and 255 into NaN.
    scales = scales.to(tl.uint32)
    scales = tl.where(scales == 255, 0x7FC07FC0, tl.maximum(scales * 0x00800080, 0x00400040)).to(tl.uint32)
    scales = tl.reshape(tl.expand_dims(scales, -1) + tl.zeros((BLOCK_BYTES,), tl.uint32), codes.shape)
    if HAS_PTX:
        pairs = tl.inline_asm_elementwise(FOUR_BYTES, "=r,=r,=r,=r,r,r,r,r,r", [codes, scales], tl.uint32, True, 4)
        even, odd = low_half(pairs), low_half(pairs >> 16)
    else:  # The interpreter has no assembly, and takes the same steps one byte at a time.
        pairs = (codes.to(tl.uint32) * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0
        even, odd = low_half(pairs).to(tl.float32), low_half(pairs >> 16).to(tl.float32)
        scale = low_half(scales).to(tl.float32)
        even, odd = (even * 2.0**126 * scale).to(tl.bfloat16), (odd * 2.0**126 * scale).to(tl.bfloat16)
    return tl.interleave(even, odd)


@triton.jit
def low_half(pairs: tl.tensor) -> tl.tensor:
    return pairs.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def locate(
    w_ptr: tl.tensor,
    w_stride: tl.tensor,  # This leads along N.
    mx_ptr: tl.tensor,
    mx_strides: tl.tuple,  # These lead along N and along K.
    col: tl.tensor,
    N: tl.tensor,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # The codes are packed along N.
) -> tuple[tl.tensor, ...]:
    """The pointers, the mask and `mx` for the weights of BN neighbouring columns of the output."""
    if TRANSPOSED:
        at, mx_at = col // BN * (BN // 2) + tl.arange(0, BN // 2), col // BN * (BN // BLOCK) + tl.arange(0, BN // BLOCK)
        mask, mx_mask = at < N // BLOCK * BLOCK_BYTES, mx_at < N // BLOCK
    else:
        at = col + tl.arange(0, BN)
        mx_at, mask, mx_mask = at, at < N, at < N
    mx = mx_ptr + mx_at.to(tl.int64) * mx_strides[0], mx_mask, mx_strides[1]
    return w_ptr + at.to(tl.int64) * w_stride, mask, mx


@triton.jit
def load_along_k(
    rows: tl.tensor, mask: tl.tensor, block: tl.tensor, K: tl.tensor, BK: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """The codes or the scales, which have BYTES for each block, of BK weights from this block on in each row."""
    at = block * BYTES + tl.arange(0, BK // BLOCK * BYTES)
    return tl.load(rows + at, mask & (at < K // BLOCK * BYTES), other=0)


@triton.jit
def load_step(
    part: tl.tuple, start: tl.tensor, K: tl.tensor, BK: tl.constexpr, BYTES: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """The codes or the scales for one step of `accumulate`, with their packed axis last."""
    rows, mask, stride = part
    if TRANSPOSED:
        k = (start + tl.arange(0, BK))[:, None]
        return tl.load(rows[None, :] + k.to(tl.int64) * stride, mask[None, :] & (k < K), other=0)
    else:
        return load_along_k(rows[:, None], mask[:, None], start // BLOCK, K, BK, BYTES)


@triton.jit
def gemv(
    w_rows: tl.tensor,  # This, its mask and the scales' pointers are [warps or 1, rows, 1].
    w_mask: tl.tensor,
    mx_rows: tl.tensor,
    x_rows: tl.tensor,  # This and its mask are [warps or 1, tokens, 1].
    x_mask: tl.tensor,
    x_stride: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
    WARPS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """W·xᵀ for a few tokens, as partial sums [warps, rows, tokens]. Each run of SPLITS warps divides K among itself.

    That is split-K within a program. A warp's own MMA takes as few as 16 rows, so even the down projection has a
    program for every SM, and no second launch has to add the parts.
    """
    first = (tl.arange(0, WARPS) % SPLITS * (BK // BLOCK))[:, None, None]
    acc = tl.zeros((WARPS, w_rows.shape[1], x_rows.shape[1]), tl.float32)
    # The scales are loaded as [rows, warps, blocks]. If they had the codes' layout, Triton would decode in that layout,
    # and pass every weight through shared memory to the tensor cores.
    mx_rows, mx_mask, mx_first = swap(mx_rows), swap(w_mask), swap(first)
    scales = load_along_k(mx_rows, mx_mask, mx_first, K, BK, 1)
    for step in range(tl.cdiv(K, SPLITS * BK)):
        block = first + step * (SPLITS * BK // BLOCK)
        next_scales = load_along_k(mx_rows, mx_mask, mx_first + (step + 1) * (SPLITS * BK // BLOCK), K, BK, 1)
        k = block * BLOCK + tl.arange(0, BK)
        x = tl.load(x_rows + k.to(tl.int64) * x_stride, x_mask & (k < K), other=0.0)
        w = decode(load_along_k(w_rows, w_mask, block, K, BK, BLOCK_BYTES), swap(scales))
        acc, scales = tl.dot(w, tl.permute(x, (0, 2, 1)), acc), next_scales
    return acc


@triton.jit
def swap(t: tl.tensor) -> tl.tensor:
    return tl.permute(t, (1, 0, 2))


def refusal(x: Tensor, *weights: tuple[Tensor, Tensor | None]) -> Refusal | None:
    """Why the kernels cannot multiply x with these weights and their scales, if any are MXFP4 and they cannot."""
    for w, mx in weights:
        if mx is None:
            continue
        if x.dtype != bfloat16:
            return Refusal("its kernels decode MXFP4 to bfloat16 only")
        packed = -2 if mxfp4.is_transposed(w, mx) else -1
        if any(t.stride(packed) != 1 and t.shape[packed] > 1 for t in (w, mx)):
            return Refusal("its kernels need each row of an MXFP4 weight to be contiguous")
    return None
