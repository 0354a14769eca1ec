"""The table of back ends, and the choice among them."""

import functools
import importlib
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from swiglu.activation import Activation

CUTE_NEEDS = {"nvidia-cutlass-dsl": "4.7.1", "apache-tvm-ffi": "0.1.11", "triton": "3.5"}


class Kernels(Protocol):
    """What a back end's module supplies.

    Each function returns a launcher, which writes to outputs that the caller has allocated. One launcher only ever
    gets tensors of one signature (shapes, strides, dtype, device, addresses modulo 16), so it may keep what it works
    out at its first call. `layout.py` explains the pairs `(x, x_up)`.

    A module may also have `gate_up(layout, activation, may_decline)`. Its launcher takes `(x, w, w_up, b, b_up, y, h,
    h_up)`, and returns False to leave the work to the next back end, or to cuBLAS and `forward`. Likewise
    `down_backward`, whose launcher takes `(d_out, w_down, h, h_up, dh, dh_up, y)`. `flex/ops.py` describes
    the optional FP8 functions.
    """

    def forward(self, layout: str | None, activation: Activation) -> Callable[..., object]:
        """The launcher takes `(x, x_up, y)`."""

    def backward(self, layout: str | None, activation: Activation) -> Callable[..., object]:
        """The launcher takes `(dy, x, x_up, dx, dx_up, y)`. Any of the last three may be None, or be an input."""


class Backend(NamedTuple):
    module: str  # a `Kernels`, imported on first use
    refusal: Callable[[torch.device, torch.dtype], str | None]  # why it cannot run such tensors, if it cannot
    preferred: Callable[[torch.device], bool]  # whether `backend=None` may take it


def _triton_interprets() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def _triton_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed. It has wheels for Linux: pip install triton"
    if dtype == torch.float64:
        return "its kernels compute in float32"
    if device.type == "cpu":
        return None if _triton_interprets() else "it needs a GPU, or TRITON_INTERPRET=1 set before Triton is imported"
    return None if _is_nvidia(device) else "it needs an NVIDIA GPU"


def _triton_preferred(device: torch.device) -> bool:
    # Triton supports compute capability 8.0 and newer.
    return (
        _is_nvidia(device)
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and not _triton_interprets()
    )


@functools.cache
def _cute_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if not _is_nvidia(device) or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or newer, and has no interpreter"
    if dtype == torch.float64:
        return "its kernels compute in float32"
    # Other libraries bring older versions along, which must leave `backend=None` working.
    for package, least in CUTE_NEEDS.items():
        found = next(iter(metadata.distributions(name=package)), None)
        if found is None or TorchVersion(found.version) < least:
            return f"it needs {package} {least} or newer, which has wheels for Linux: pip install '{package}>={least}'"
    from cuda.bindings import driver

    return None if driver.cuDriverGetVersion()[1] >= 12090 else "it needs a driver for CUDA 12.9 or newer"


def _cute_preferred(device: torch.device) -> bool:
    # Only Hopper has been measured, and its products run nowhere else.
    return _is_nvidia(device) and torch.cuda.get_device_capability(device)[0] == 9


def _pallas_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type not in ("xla", "cpu"):
        return "it takes XLA tensors, or CPU tensors to interpret. Its GPU kernels are in swiglu.jax"
    if dtype == torch.float64:
        return "its kernels compute in float32"
    if device.type == "xla" and not (find_spec("jax") and find_spec("flax")):
        return "torch_xla needs JAX and Flax to call a kernel: pip install 'torch_xla[pallas]' flax"
    return None if find_spec("jax") else "JAX is not installed: pip install jax absl-py"


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


# Fastest first.
BACKENDS = {
    "cute": Backend("swiglu.kernels.cute.backend", _cute_refusal, _cute_preferred),
    "triton": Backend("swiglu.kernels.triton.backend", _triton_refusal, _triton_preferred),
    "torch": Backend("swiglu.kernels.torch", lambda device, dtype: None, lambda device: True),
    # On request only, since it has not run on a TPU.
    "pallas": Backend("swiglu.kernels.pallas.backend", _pallas_refusal, lambda device: False),
}


def check(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: expected one of {tuple(BACKENDS)}, or None for the fastest")


@functools.cache
def defaults(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The back ends that `backend=None` may take, fastest first."""
    return [name for name, row in BACKENDS.items() if row.preferred(device) and not row.refusal(device, dtype)]


def _candidates(name: str | None, x: Tensor) -> Iterator[Kernels]:
    check(name)
    # Meta tensors have shapes and no values, so there is no work to hand over.
    for each in ["torch"] if x.is_meta else [name] if name else defaults(x.device, x.dtype):
        if reason := BACKENDS[each].refusal(x.device, x.dtype):
            raise RuntimeError(f"backend={name!r} cannot run {x.dtype} tensors on {x.device}: {reason}")
        yield cast(Kernels, importlib.import_module(BACKENDS[each].module))


def load(name: str | None, x: Tensor) -> Kernels:
    """The named back end, or the fastest one, for tensors like `x`."""
    return next(_candidates(name, x))


def first_willing(function: str, name: str | None, x: Tensor, *options: object) -> Callable[..., bool]:
    """A launcher for one of the optional functions, which tries each back end that `name` allows, fastest first.

    It returns False if none has that function, or all of them decline.
    """
    launchers = [getattr(kernels, function)(*options) for kernels in _candidates(name, x) if hasattr(kernels, function)]

    def launch(*tensors: Tensor | None) -> bool:
        for launcher in launchers:  # noqa: SIM110, since any() of a generator is slower
            if launcher(*tensors) is not False:
                return True
        return False

    return launch
