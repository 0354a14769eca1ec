"""What the public functions refuse, before anything is launched."""

from typing import Any

import torch
from torch import Tensor

from swiglu import backends
from swiglu.layout import check as check_layout

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def swiglu(gate: Tensor, up: Tensor, layout: None, backend: str | None) -> None:
    _floating("gate", gate)
    _twin("up", up, "gate", gate)
    backends.check(backend)


def swiglu_packed(x: Tensor, _: None, layout: str, backend: str | None) -> None:
    _floating("x", x)
    halves("x", x, -1)
    check_layout(layout)
    backends.check(backend)


def gate_up(
    x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Any, b_up: Any, layout: None, backend: str | None, *_: object
) -> None:
    _floating("x", x)
    _weight("w_gate", w_gate, x)
    _twin("w_up", w_up, "w_gate", w_gate)
    _bias("b_gate", b_gate, "w_gate", w_gate)
    _bias("b_up", b_up, "w_up", w_up)
    backends.check(backend)


def gate_up_packed(
    x: Tensor, w: Tensor, w_up: None, b: Any, b_up: None, layout: str, backend: str | None, *_: object
) -> None:
    _floating("x", x)
    _weight("w", w, x)
    halves("w", w, 0)
    _bias("b", b, "w", w)
    check_layout(layout)
    backends.check(backend)


def mlp(*args: Any) -> None:
    """Takes what `gate_up` does, with `w_down` and `b_down` after the other tensors."""
    gate_up(*args[:5], *args[7:])
    _down(args[5], args[6], args[1], None)


def mlp_packed(*args: Any) -> None:
    gate_up_packed(*args[:5], *args[7:])
    _down(args[5], args[6], args[1], args[7])


def _down(w_down: Tensor, b_down: Tensor | None, w: Tensor, layout: str | None) -> None:
    """The last projection fits the first, which is already checked."""
    name, width = ("w", w.shape[0] // 2) if layout else ("w_gate", w.shape[0])
    _alike("w_down", w_down, name, w)
    if w_down.ndim != 2 or w_down.shape[1] != width:
        raise ValueError(
            f"{name} has shape {tuple(w.shape)} but w_down has shape {tuple(w_down.shape)}: expected [out, {width}]"
        )
    _bias("b_down", b_down, "w_down", w_down)


def packed_output(layer: Any, h: Tensor) -> None:
    """A layer that packs gate and up as two halves has not answered with one rank's slice of them."""
    w: Any = getattr(layer, "weight", None)
    if is_dtensor(w) and h.shape[-1] != w.shape[0] and type(w.placements[-1]).__name__ == "Shard":
        raise ValueError(
            f"gate_up_proj returned one rank's {h.shape[-1]} of its {w.shape[0]} columns, which parts gates from their "
            "ups. Gather its output, as ColwiseParallel(output_layouts=Replicate()) does"
        )


def is_dtensor(x: object) -> bool:
    """Without importing `torch.distributed.tensor`, which is slow, and missing from some builds of torch."""
    return type(x).__name__ == "DTensor"


def _floating(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but is a {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"{name} is {x.dtype}, but must be one of {DTYPES}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, but is sparse or nested")


def _alike(name: str, x: Any, other_name: str, other: Any) -> None:
    """`x` has the dtype, device and mesh of `other`, which is already checked."""
    _floating(name, x)
    if x.dtype is not other.dtype:
        raise TypeError(f"{other_name} is {other.dtype} but {name} is {x.dtype}")
    if x.device != other.device:
        raise ValueError(f"{other_name} is on {other.device} but {name} is on {x.device}")
    if is_dtensor(x) != is_dtensor(other):
        sharded, plain = (name, other_name) if is_dtensor(x) else (other_name, name)
        raise TypeError(f"{sharded} is a DTensor but {plain} is not: wrap it with DTensor.from_local")
    if is_dtensor(x) and x.device_mesh != other.device_mesh:
        raise ValueError(f"{other_name} is on {other.device_mesh} but {name} is on {x.device_mesh}")


def _twin(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """`x` has the shape of `other` too."""
    _alike(name, x, other_name, other)
    if x.shape != other.shape:
        raise ValueError(f"{other_name} has shape {tuple(other.shape)} but {name} has shape {tuple(x.shape)}")


def _weight(name: str, w: Tensor, x: Tensor) -> None:
    _alike(name, w, "x", x)
    weight_shape(name, w, x)


def _bias(name: str, b: Tensor | None, w_name: str, w: Tensor) -> None:
    if b is not None:
        _alike(name, b, w_name, w)
        bias_shape(name, b, w_name, w)


# These look only at shapes, so `swiglu.flex` and `swiglu.jax` use them too.


def halves(name: str, x: Any, dim: int) -> None:
    if x.ndim == 0 or x.shape[dim] % 2:
        raise ValueError(
            f"{name} packs gate and up along dimension {dim}, whose size must be even, but has shape {tuple(x.shape)}"
        )


def weight_shape(name: str, w: Any, x: Any) -> None:
    """`w` is a matrix that `x` can be multiplied with."""
    if w.ndim != 2 or x.ndim == 0 or w.shape[1] != x.shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} but {name} has shape {tuple(w.shape)}: expected [..., in] and [out, in]"
        )


def bias_shape(name: str, b: Any, w_name: str, w: Any) -> None:
    if b.ndim != 1 or b.shape[0] != w.shape[0]:
        raise ValueError(
            f"{w_name} has shape {tuple(w.shape)} but {name} has shape {tuple(b.shape)}: expected [{w.shape[0]}]"
        )
