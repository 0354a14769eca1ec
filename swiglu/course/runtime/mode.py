"""Choosing between the GPU and Triton's interpreter. Triton makes that choice once, when it is first imported."""

import functools
import importlib.util
import inspect
import os
import sys
from typing import Any

import torch

NO_TRITON = (
    "Triton is not installed. On Linux, run `pip install triton`. It has no wheel for macOS or Windows: there, use a "
    "Linux container, WSL or a hosted notebook. The parts of the course that use only torch work without it."
)
TOO_EARLY = (
    "Triton was imported before course.setup() could choose its mode, so your own launches will fail. Restart the "
    "notebook's kernel and run the set-up cell first. (torch.compile and transformers import Triton too.)"
)


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether this process interprets its kernels. Asking imports Triton."""
    from swiglu.course.runtime import internals

    return internals.interpreting()


def has_gpu(fp8: bool = False) -> bool:
    """Whether there is a GPU that Triton supports: an NVIDIA one from Ampere on, or from Ada on for FP8."""
    least = (8, 9) if fp8 else (8, 0)
    return torch.cuda.is_available() and torch.version.cuda is not None and torch.cuda.get_device_capability() >= least


def is_kernel(value: Any) -> bool:
    """Whether `value` came from `triton.jit`, in either mode, or from a decorator around it."""
    return any(base.__name__ in ("KernelInterface", "InterpretedFunction") for base in type(value).__mro__)


def is_cute(value: Any) -> bool:
    """Whether `value` came from `cute.jit` or `cute.kernel`, or is an object whose `__call__` did."""
    function = getattr(value, "__func__", value) if inspect.isroutine(value) else type(value).__call__
    return inspect.isfunction(function) and hasattr(function, "_dsl_cls")


def is_cute_kernel(value: Any) -> bool:
    """Whether `value` came from `cute.kernel`, and not from `cute.jit`."""
    wrapper = inspect.isfunction(value) and is_cute(value)
    return wrapper and inspect.getclosurevars(value).nonlocals.get("executor_name") == "_kernel_helper"


def setup(*, fp8: bool = False) -> torch.device:
    """Run kernels on the GPU if there is one, and in Triton's interpreter if not. Returns the device for tensors.

    Call it before anything imports Triton. With `TRITON_INTERPRET=1` set, it chooses the interpreter even on a GPU.
    With `fp8`, it also does so on a GPU that has no FP8.
    """
    if not has_triton():
        print(NO_TRITON)
        return torch.device("cpu")
    native = has_gpu(fp8) and os.environ.get("TRITON_INTERPRET") != "1"
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "0" if native else "1"
    os.environ["TRITON_INTERPRET"] = "1" if interpreting() else "0"
    if interpreting():
        _guard_launches()
        device, where = torch.device("cpu"), "in Triton's interpreter, on the CPU: right answers, but no speed"
        if torch.cuda.is_available() and not has_gpu():
            where += " (the course's kernels need an NVIDIA GPU from Ampere on)"
        elif has_gpu() and not has_gpu(fp8):
            where += " (this GPU has no FP8, which came with Ada and Hopper, so profiles are replayed too)"
    elif has_gpu(fp8):
        device, where = torch.device("cuda"), f"on the GPU: {torch.cuda.get_device_name()}"
    else:
        print(TOO_EARLY)
        return torch.device("cpu")

    from swiglu.course.runtime import known_answer

    known_answer.check(device)
    print(f"Kernels run {where}.\nKnown-answer check passed.")
    return device


@functools.cache
def _guard_launches() -> None:
    from swiglu.course.runtime import internals
    from swiglu.course.tracing import bounds

    internals.watch(bounds.Guard())
