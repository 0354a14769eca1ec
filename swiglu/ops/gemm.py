"""The plain GEMMs around the kernels, which are torch's: the down projection, dgrad and wgrad."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu import torch_internals
from swiglu.formats import E4M3, FP8_ALIGNMENT, FlexTensor
from swiglu.kernels.backends import is_nvidia
from swiglu.layout import addressable, rows
from swiglu.torch_internals import scaled_mm
from swiglu.weight_only import matrix_size
from swiglu.weights.expanded import hidden_from_hooks

# cuBLAS holds the offsets within a tile in 32 bits: at a row stride of 2³⁰ it faults, and from 2³¹ torch refuses.
_MAX_STRIDE = 2**22
# Up to this many tokens, cuBLAS's FP8 GEMM takes half as long again with per-token scales as with per-tensor ones.
FEW_TOKENS = 256


def matrix(t: Tensor) -> Tensor:
    """`t` with one row per token, as cuBLAS can read it."""
    row_stride, column_stride = (t := t if t.ndim == 2 else rows(t)).stride()
    is_too_far = row_stride > _MAX_STRIDE or column_stride > _MAX_STRIDE
    return t.clone(memory_format=torch.contiguous_format) if is_too_far else t


def linear(x: Tensor, w: Tensor, b: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`F.linear`. Given `out`, it also keeps autocast out of it."""
    if out is None:
        return F.linear(x, matrix(w), b if b is None else _unstrided(b))
    _write_product(rows(out), matrix(x), matrix(w).T, b)
    return out


def _unstrided(b: Tensor) -> Tensor:
    return b.contiguous()  # A strided bias would be added after the rounding, and rounded again.


def _write_product(out: Tensor, left: Tensor, right: Tensor, b: Tensor | None) -> Tensor:
    return torch.mm(left, right, out=out) if b is None else torch.addmm(_unstrided(b), left, right, out=out)


def adapted_linear(
    x: Tensor, w: Tensor, b: Tensor | None, u: Tensor | None, factor: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """`linear`, plus u · factor if they are given. The large GEMM comes last, so its sum is rounded only once."""
    if u is None or factor is None:
        return linear(x, w, b, out)
    if out is None:
        return add_dgrad(rows(linear(u, factor.T, b)), x, w.T).view(*x.shape[:-1], w.shape[0])
    _write_product(rows(out), matrix(u), matrix(factor), b).addmm_(matrix(x), matrix(w).T)
    return out


def plan_linear(w: Tensor, b: Tensor | None) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """`linear` for weights of one signature, which nearly always need none of its care."""
    return F.linear if matrix(w) is w and (b is None or b.is_contiguous()) else linear


def flops(per_token: Tensor, *weights: Tensor | None) -> int:
    """Those of multiplying every token with each of these matrices, either way round."""
    return 2 * math.prod(per_token.shape[:-1]) * sum(matrix_size(w) for w in weights if w is not None)


def wgrad(d_out: Tensor | None, x: Tensor | None, wanted: object) -> Tensor | None:
    """The weight gradient of a linear layer whose input was `x`."""
    return matrix(d_out).T @ matrix(x) if wanted and d_out is not None and x is not None else None


def bias_gradient(d_out: Tensor | None, wanted: object) -> Tensor | None:
    return rows(d_out).sum(0) if wanted and d_out is not None else None


def add_dgrad(total: Tensor | None, d_out: Tensor, w: Tensor) -> Tensor:
    """total + d_out·w, where `total` is the caller's to overwrite."""
    d_out, w = matrix(d_out), matrix(w)
    if total is None:
        return d_out @ w
    # In place saves addmm its copy of `total`. But vmap has no rule for that, FlopCounterMode does not count it, and
    # autocast does not cast for it, so a backward run under autocast would meet a total of another dtype.
    watched = torch.compiler.is_compiling() or torch_internals.is_watched()
    if watched or torch.is_grad_enabled() or total.dtype != d_out.dtype:
        with hidden_from_hooks(w):
            return total.addmm(d_out, w)
    return total.addmm_(d_out, w)


def add_dgrad_unrounded(total: Tensor | None, d_out: Tensor, w: Tensor) -> Tensor:
    """`add_dgrad` with a total in float32 or float64."""
    dtype, beta = torch.promote_types(w.dtype, torch.float32), 0 if total is None else 1
    total = w.new_empty((d_out.shape[0], w.shape[1]), dtype=dtype) if total is None else total
    if w.is_cuda and w.dtype != dtype:
        if writes_accumulator(w.device, w.dtype):
            return torch.addmm(total, d_out, w, out_dtype=dtype, beta=beta, out=total)
        # Upcasting would lose the tensor cores, so each term is rounded, and only their sum is not.
        term = torch.mm(d_out, w, out=w.new_empty(total.shape))
        return total.add_(term) if beta else total.copy_(term)
    d_out, w = d_out.to(dtype), w.to(dtype)
    # torch_xla would take an addmm with beta=0 to the CPU.
    return torch.addmm(total, d_out, w, out=total) if beta else torch.mm(d_out, w, out=total)


def writes_accumulator(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can write a 16-bit GEMM's float32 accumulator out as it is."""
    if not is_nvidia(device):
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(device) >= (8, 0)


def require_fp8(device: torch.device, backend: str | None) -> None:
    """Another maker's GPU has no kernel of ours at all, so there `backend=None` is the torch backend."""
    if backend != "torch" and is_nvidia(device) and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        raise RuntimeError(
            f"{torch.cuda.get_device_name(device)} has no FP8: it has compute capability {capability[0]}."
            f"{capability[1]}, and FP8 needs 8.9 (Ada, Hopper) or newer. backend='torch' emulates it, slowly"
        )


class ScaledLinear:
    """`F.linear` on FP8 operands of one signature: by cuBLAS into bfloat16, or else emulated in float32."""

    def __init__(self, x: Tensor, w: Tensor, backend: str | None) -> None:
        x = rows(x)
        self.in_cublas = (
            backend != "torch"
            and is_nvidia(x.device)
            and torch_internals.HAS_SCALED_MM
            and x.dtype == w.dtype == E4M3
            and all(size > 0 and size % FP8_ALIGNMENT == 0 for size in w.shape)
            and len(x) > 0
            and all(addressable(t) and t.stride(0) <= _MAX_STRIDE for t in (x, w))
        )
        self.dtype = torch.bfloat16 if self.in_cublas else torch.float32

    def __call__(self, x: FlexTensor, w: FlexTensor, b: Tensor | None, one: Tensor | None = None) -> Tensor:
        """`x` is a matrix. Given a scale of 1 on the device, cuBLAS leaves the scaling to later steps."""
        if not self.in_cublas:
            with torch.autocast(x.data.device.type, enabled=False):
                out = FlexTensor(F.linear(x.data.float(), w.data.float()), x.scale).dequantize() * w.scale.flatten()
            return out if b is None else out + b
        if one is not None:
            if x.scale.numel() == 1:
                out = scaled_mm(x.data, w.data.T, x.scale.view(()), one)
            else:
                out = scaled_mm(x.data, w.data.T, one, one).mul_(x.scale)
            out.mul_(w.scale.T)
            return out if b is None else out.add_(b)
        if x.scale.numel() == w.scale.numel() == 1:
            x_scale, w_scale = x.scale.view(()), w.scale.view(())
        else:
            x_scale, w_scale = _for_each_row(x), _for_each_row(w).T
        bias = None if b is None else _for_cublas(b.bfloat16())
        return scaled_mm(x.data, w.data.T, _for_cublas(x_scale), _for_cublas(w_scale), bias)


def _for_each_row(t: FlexTensor) -> Tensor:
    """Its scales as a column. They nearly always are one, and even a view costs the host microseconds."""
    shape = t.data.shape[0], 1
    return t.scale if t.scale.shape == shape else t.scale.reshape(-1, 1).expand(shape)


def _for_cublas(vector: Tensor) -> Tensor:
    """Scales and biases must be contiguous, and start on a 16-byte boundary."""
    if vector.is_contiguous() and vector.data_ptr() % 16 == 0 and 0 not in vector.stride():
        return vector
    return vector.new_empty(vector.shape).copy_(vector)
