import triton
import triton.language as tl


@triton.jit
def add_steps(acc, left_ptr, right_ptr, rows, cols, M, K, terms, STEP: tl.constexpr):
    """Add a tile of left @ right, which are [M, terms] and [terms, K]."""
    for start in range(0, terms, STEP):
        t = start + tl.arange(0, STEP)
        left = tl.load(left_ptr + rows * terms + t[None, :], (rows < M) & (t[None, :] < terms), other=0.0)
        right = tl.load(right_ptr + t[:, None] * K + cols, (t[:, None] < terms) & (cols < K), other=0.0)
        acc = tl.dot(left, right, acc)
    return acc


@triton.jit
def dgrad_kernel(d_out_ptr, w_ptr, d_u_ptr, a_ptr, dx_ptr, M, N, K, R):
    rows = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    cols = tl.program_id(0) * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    acc = add_steps(acc, d_u_ptr, a_ptr, rows, cols, M, K, R, 16)
    acc = add_steps(acc, d_out_ptr, w_ptr, rows, cols, M, K, N, 32)
    tl.store(dx_ptr + rows * K + cols, acc, (rows < M) & (cols < K))


def dgrad(d_out, w, d_u, a):
    (M, N), (R, K) = d_out.shape, a.shape
    dx = d_out.new_empty(M, K)
    dgrad_kernel[triton.cdiv(K, 64), triton.cdiv(M, 64)](d_out, w, d_u, a, dx, M, N, K, R)
    return dx
