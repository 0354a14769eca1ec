import torch
import triton
import triton.language as tl


@triton.jit
def low_half(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def expand_kernel(codes_ptr, scales_ptr, w_ptr, n):
    blocks = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    codes = tl.load(codes_ptr + blocks * 16 + tl.arange(0, 16)[None, :], blocks < n).to(tl.uint32)
    scales = tl.load(scales_ptr + blocks, blocks < n).to(tl.uint32)
    pairs = (codes * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0
    w = tl.interleave(low_half(pairs), low_half(pairs >> 16))
    # The fraction's top bit turns zero into 2⁻¹²⁷, and infinity into NaN.
    scales = low_half(scales << 7 | tl.where((scales == 0) | (scales == 255), 0x40, 0))
    w = w * tl.full((), 2.0**126, tl.bfloat16) * scales
    tl.store(w_ptr + blocks * 32 + tl.arange(0, 32)[None, :], w, blocks < n)


def expand(codes, scales):
    w = codes.new_empty(len(codes), 2 * codes.shape[1], dtype=torch.bfloat16)
    expand_kernel[(triton.cdiv(scales.numel(), 64),)](codes, scales, w, scales.numel())
    return w
