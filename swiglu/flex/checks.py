"""What the flexpoint functions refuse, before anything is launched."""

import math
from typing import Any

import torch
from torch import Tensor

from swiglu.checks import is_dtensor
from swiglu.flex.tensor import FP8, FlexTensor, check_scale
from swiglu.ops.operator import needs_grad

WIDE = (torch.bfloat16, torch.float16, torch.float32)
OUTPUTS = (*FP8, torch.float16, torch.bfloat16)


def tensor(name: str, t: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(t, Tensor) or t.dtype not in dtypes or t.layout is not torch.strided:
        found = f"{t.dtype}, {t.layout}" if isinstance(t, Tensor) else f"a {type(t).__name__}"
        raise TypeError(f"{name} must be a dense tensor of one of {dtypes}, but is {found}")
    if is_dtensor(t):
        raise TypeError(f"swiglu.flex works on one device, but {name} is a DTensor: pass its to_local()")
    if device is not None and t.device != device:
        raise ValueError(f"x is on {device} but {name} is on {t.device}")
    if needs_grad((t,)):
        raise RuntimeError(
            f"swiglu.flex is for inference, but {name} requires a gradient: call it under torch.no_grad()"
        )


def operand(
    name: str, t: Tensor | FlexTensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> tuple[Tensor, Tensor | None]:
    """The data, and the scale if there is one."""
    data, scale = t if isinstance(t, FlexTensor) else (t, None)
    tensor(name, data, dtypes, device)
    if data.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    if isinstance(t, FlexTensor):
        check_scale(f"{name}.scale", t.scale, data, per_row=True)
        tensor(f"{name}.scale", scale, (torch.float32,))
    return data, scale


def given_scale(name: str, scale: Tensor | float | None, data: Tensor, per_row: bool = False) -> Tensor | None:
    if isinstance(scale, (int, float)):
        if not 0 < scale < math.inf:
            raise ValueError(f"{name} must be positive and finite, but is {scale}")
        return torch.full((), scale, dtype=torch.float32, device=data.device)
    if scale is not None:
        check_scale(name, scale, data, per_row)
        tensor(name, scale, (torch.float32,))
    return scale


def output(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, out: Tensor | None, n_tokens: Tensor | None) -> None:
    if dtype not in OUTPUTS:
        raise TypeError(f"the output's dtype must be one of {OUTPUTS}, but is {dtype}")
    if out is not None:
        tensor("out", out, (dtype,), x.device)
        if out.shape != shape:
            raise ValueError(f"the result has shape {shape} but out has shape {tuple(out.shape)}")
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError("out is an expanded tensor, whose elements share memory")
    if n_tokens is not None:
        tensor("n_tokens", n_tokens, (torch.int32, torch.int64), x.device)
        if n_tokens.numel() != 1:
            raise ValueError(f"n_tokens must be one integer, but has shape {tuple(n_tokens.shape)}")
