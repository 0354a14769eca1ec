"""Tells how this process runs kernels, and what kind of kernel a value is.

Triton chooses between compiling and interpreting once, when it is first imported. So only `interpreting` imports it.
"""

import importlib.util
import inspect
import os
from typing import Any

import torch

from swiglu.course.runtime import cute_internals

NO_TRITON = (
    "Triton is not installed. On Linux, run `pip install triton`. It has no wheel for macOS or Windows: there, use a "
    "Linux container, WSL or a hosted notebook. The parts of the course that use only torch work without it."
)


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether this process interprets its kernels. Asking imports Triton."""
    importlib.import_module("swiglu.kernels.triton.interpreter")  # This comes first, to refuse too old a Triton.
    from swiglu.course.runtime import triton_internals

    return triton_internals.interpreting()


def has_gpu(fp8: bool = False) -> bool:
    """Whether there is a GPU that Triton supports: an NVIDIA one from Ampere on, or from Ada on for FP8."""
    least = (8, 9) if fp8 else (8, 0)
    return torch.cuda.is_available() and torch.version.cuda is not None and torch.cuda.get_device_capability() >= least


def may_use_gpu(fp8: bool = False) -> bool:
    """Whether there is such a GPU, and the interpreter has not been asked for in its place."""
    return has_gpu(fp8) and os.environ.get("TRITON_INTERPRET") != "1"


def is_kernel(value: Any) -> bool:
    """Whether `value` came from `triton.jit`, in either mode, or from a decorator around it."""
    # The classes are compared by name, because importing them would fix Triton's mode.
    return any(base.__name__ in ("KernelInterface", "InterpretedFunction") for base in type(value).__mro__)


def is_cute(value: Any) -> bool:
    """Whether `value` came from `cute.jit` or `cute.kernel`, or is an object whose `__call__` did."""
    function = getattr(value, "__func__", value) if inspect.isroutine(value) else type(value).__call__
    return inspect.isfunction(function) and cute_internals.is_decorated(function)


def is_cute_kernel(value: Any) -> bool:
    """Whether `value` came from `cute.kernel`, and not from `cute.jit`."""
    return inspect.isfunction(value) and is_cute(value) and cute_internals.is_kernel(value)
