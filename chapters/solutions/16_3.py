import torch
import triton
import triton.language as tl


@triton.jit
def quantise_kernel(w_ptr, codes_ptr, scales_ptr, n):
    blocks = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    w = tl.load(w_ptr + blocks * 32 + tl.arange(0, 32)[None, :], blocks < n, other=0.0).to(tl.float32)
    amax = tl.max(tl.abs(w), 1, keep_dims=True)
    # A quarter more carries a significand of 1.75 or above into the exponent.
    scale = tl.maximum(((amax.to(tl.int32, bitcast=True) + 0x200000) >> 23) - 2, 0)
    size = tl.abs(w) * ((254 - scale) << 23).to(tl.float32, bitcast=True)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    code |= w.to(tl.int32, bitcast=True) >> 28 & 8
    even, odd = tl.split(code.reshape(64, 16, 2))
    tl.store(codes_ptr + blocks * 16 + tl.arange(0, 16)[None, :], even | odd << 4, blocks < n)
    tl.store(scales_ptr + blocks, scale, blocks < n)


def quantise(w):
    codes, scales = (w.new_empty(len(w), w.shape[1] // n, dtype=torch.uint8) for n in (2, 32))
    quantise_kernel[(triton.cdiv(scales.numel(), 64),)](w, codes, scales, scales.numel())
    return codes, scales
