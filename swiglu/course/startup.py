"""`setup`, with which every chapter begins."""

import functools
import os
import sys

import torch

from swiglu.course import alt_text
from swiglu.course.runtime.mode import NO_TRITON, has_gpu, has_triton, interpreting, may_use_gpu
from swiglu.course.tracing.bounds import Guard

TOO_EARLY = (
    "Triton was imported before course.setup() could choose its mode, so your own launches will fail. Restart the "
    "notebook's kernel and run the set-up cell first. (torch.compile and transformers import Triton too.)"
)


def setup(*, fp8: bool = False) -> torch.device:
    """Run kernels on the GPU if there is one, and in Triton's interpreter if not. Returns the device for tensors.

    Call it before anything imports Triton. With `TRITON_INTERPRET=1` set, it chooses the interpreter even on a GPU.

    Args:
        fp8: Also choose the interpreter on a GPU that has no FP8.
    """
    alt_text.install()
    if not has_triton():
        print(NO_TRITON)
        return torch.device("cpu")
    native = may_use_gpu(fp8)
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
    from swiglu.course.runtime import triton_internals

    triton_internals.watch(Guard())
