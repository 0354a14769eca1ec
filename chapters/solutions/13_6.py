import torch
import triton
import triton.language as tl


@triton.jit
def tile(tokens, width):
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    cols = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    return rows, cols, (rows < tokens) & (cols < width)


@triton.jit
def load(ptr, strides, rows, cols, inside):
    return tl.load(ptr + rows * strides[0] + cols * strides[1], inside, other=0.0).to(tl.float32)


@triton.jit
def factors(gate, up, beta):
    """σ(beta · gate) and tanh(up / 4)."""
    x = up / 4
    return tl.sigmoid(beta * gate), tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def forward_kernel(gate_ptr, up_ptr, beta_ptr, y_ptr, tokens, width, strides):
    rows, cols, inside = tile(tokens, width)
    gate, up = load(gate_ptr, strides[0], rows, cols, inside), load(up_ptr, strides[1], rows, cols, inside)
    s, t = factors(gate, up, tl.load(beta_ptr + cols, cols < width))
    tl.store(y_ptr + rows * width + cols, gate * s * 4 * t, inside)


@triton.jit
def backward_kernel(gate_ptr, up_ptr, dy_ptr, beta_ptr, d_gate_ptr, d_up_ptr, sums_ptr, tokens, width, strides):
    rows, cols, inside = tile(tokens, width)
    gate, up = load(gate_ptr, strides[0], rows, cols, inside), load(up_ptr, strides[1], rows, cols, inside)
    dy, beta = load(dy_ptr, strides[2], rows, cols, inside), tl.load(beta_ptr + cols, cols < width)
    s, t = factors(gate, up, beta)
    dz = dy * 4 * t * gate * s * (1 - s)  # zero in the rows past the last token, which `load` filled with zeros
    tl.store(d_gate_ptr + rows * width + cols, dy * 4 * t * s + dz * beta, inside)
    tl.store(d_up_ptr + rows * width + cols, dy * gate * s * (1 - t * t), inside)
    # A row of sums for each row of tiles. Atomics would do too, but their order, and so the last bits, would vary.
    tl.store(sums_ptr + tl.program_id(0) * width + cols, tl.sum(dz * gate, 0, keep_dims=True), cols < width)


def grid(gate):
    return triton.cdiv(gate.shape[0], 16), triton.cdiv(gate.shape[1], 128)


class CapGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, beta):
        ctx.save_for_backward(gate, up, beta)
        y = gate.new_empty(gate.shape)
        forward_kernel[grid(gate)](gate, up, beta, y, *gate.shape, (gate.stride(), up.stride()))
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up, beta = ctx.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        sums, strides = beta.new_empty(grid(gate)[0], len(beta)), (gate.stride(), up.stride(), dy.stride())
        backward_kernel[grid(gate)](gate, up, dy, beta, d_gate, d_up, sums, *gate.shape, strides)
        return d_gate, d_up, sums.sum(0)


trainable = CapGLU.apply
