import triton
import triton.language as tl


@triton.jit
def capglu_kernel(gate_ptr, up_ptr, beta_ptr, y_ptr, tokens, width, gate_stride, up_stride):
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    cols = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    inside = (rows < tokens) & (cols < width)
    beta = tl.load(beta_ptr + cols, cols < width)  # one row, which serves the whole tile
    gate = tl.load(gate_ptr + rows * gate_stride + cols, inside).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + cols, inside).to(tl.float32)
    x = up / 4
    # This form of tanh(x) cannot give inf / inf, but it cancels near 0, where a series takes its place.
    t = tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)
    tl.store(y_ptr + rows * width + cols, gate * tl.sigmoid(beta * gate) * 4 * t, inside)


def capglu(gate, up, beta):
    (tokens, width), y = gate.shape, gate.new_empty(gate.shape)
    grid = triton.cdiv(tokens, 16), triton.cdiv(width, 128)
    capglu_kernel[grid](gate, up, beta, y, tokens, width, gate.stride(0), up.stride(0))
    return y
