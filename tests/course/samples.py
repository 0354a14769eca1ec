"""A reader's answer, as the text of a notebook cell, for the tests of the course's tools to run and to break."""

from cells import Edit

ROWS = """
import torch
import triton
import triton.language as tl


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def rows_kernel(gate_ptr, up_ptr, out_ptr, width, gate_stride, up_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    gate = tl.load(gate_ptr + row * gate_stride + columns, mask).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, mask).to(tl.float32)
    tl.store(out_ptr + row * width + columns, silu(gate) * up, mask)


def rows(gate, up):
    out = torch.empty(gate.shape, dtype=gate.dtype, device=gate.device)
    grid = (gate.shape[0], triton.cdiv(gate.shape[1], 1024))
    rows_kernel[grid](gate, up, out, gate.shape[1], gate.stride(0), up.stride(0), BLOCK=1024)
    return out
"""

MATMUL = """
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def matmul_kernel(x_desc, w_desc, out_ptr, K, N, TILE: tl.constexpr):
    m, n = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, TILE):
        acc += tl.dot(x_desc.load([m, k]), w_desc.load([n, k]).T)
    i = tl.arange(0, TILE)
    tl.store(out_ptr + (m + i)[:, None] * N + (n + i)[None, :], acc)


def matmul(x, w):
    out = x.new_empty(len(x), len(w))
    descriptors = [TensorDescriptor.from_tensor(t, [64, 64]) for t in (x, w)]
    matmul_kernel[(len(x) // 64, len(w) // 64)](*descriptors, out, x.shape[1], len(w), TILE=64)
    return out
"""

FUNCTION = (
    ROWS
    + """

class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return rows(gate, up)

    @staticmethod
    def backward(ctx, grad):
        gate, up = (t.float() for t in ctx.saved_tensors[:2])
        s = gate.sigmoid()
        return grad * up * s * (1 + gate * (1 - s)), grad * gate * s


answer = SwiGLU.apply
"""
)

OP = (
    ROWS
    + """

@torch.library.custom_op("sample::swiglu", mutates_args=())
def op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return rows(gate, up)


@op.register_fake
def fake(gate, up):
    return torch.empty_like(gate)


def backward(ctx, grad):
    gate, up = (t.float() for t in ctx.saved_tensors)
    s = gate.sigmoid()
    return grad * up * s * (1 + gate * (1 - s)), grad * gate * s


op.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
answer = op
"""
)


def cell(text, *edits):
    return Edit(*edits).apply(text)
