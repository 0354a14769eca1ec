import triton
import triton.language as tl


@triton.jit
def low_half(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def by_bits(codes):
    pairs = (codes.to(tl.uint32) * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0
    return tl.interleave(low_half(pairs), low_half(pairs >> 16)) * tl.full((), 2.0**126, tl.bfloat16)


@triton.jit
def scaled(w, scales):
    """Multiply each block of 32 in `w` by its scale."""
    blocks = w.reshape(scales.shape[0], scales.shape[1], 32)
    return (blocks * low_half(scales.to(tl.uint16) << 7)[:, :, None]).reshape(w.shape)


@triton.jit
def load_step(row_ptrs, live, step, length, STEP: tl.constexpr):
    at = step * STEP + tl.arange(0, STEP)[None, :]
    return tl.load(row_ptrs + at, live & (at < length), other=0)


@triton.jit
def gate_up_kernel(x_ptr, codes_ptr, scales_ptr, u_ptr, b_ptr, y_ptr, M, N, K: tl.constexpr):
    rows, tokens = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 8)[:, None]
    u = load_step(u_ptr + tokens * 16, tokens < M, 0, 16, 16)
    acc = tl.dot(load_step(b_ptr + rows * 16, rows < 2 * N, 0, 16, 16), u.T)
    for step in range(tl.cdiv(K, 256)):
        codes = load_step(codes_ptr + rows * (K // 2), rows < 2 * N, step, K // 2, 128)
        scales = load_step(scales_ptr + rows * (K // 32), rows < 2 * N, step, K // 32, 8)
        x = load_step(x_ptr + tokens * K, tokens < M, step, K, 256)
        acc = tl.dot(scaled(by_bits(codes), scales), x.T, acc)
    gate, up = tl.split(acc.T.reshape(8, 16, 2))
    cols = tl.program_id(0) * 16 + tl.arange(0, 16)[None, :]
    tl.store(y_ptr + tokens * N + cols, gate * tl.sigmoid(gate) * up, (tokens < M) & (cols < N))


def gate_up(x, codes, scales, u, b):
    (M, K), N = x.shape, len(codes) // 2
    y = x.new_empty(M, N)
    gate_up_kernel[(triton.cdiv(N, 16),)](x, codes, scales, u, b, y, M, N, K, num_warps=2)
    return y
