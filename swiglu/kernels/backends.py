"""The table of backends, and the choice among them, which is made once for each plan."""

import contextlib
import functools
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from swiglu.kernels import plans
from swiglu.kernels.interface import Backend, Launch, Operands, Plan, Refusal
from swiglu.kernels.torch import TorchBackend

CUTE_NEEDS = {"nvidia-cutlass-dsl": "4.7.1", "apache-tvm-ffi": "0.1.11", "triton": "3.5"}


class Row(NamedTuple):
    load: Callable[[], Backend]  # This imports the kernel language, so it waits for the first call.
    refusal: Callable[[torch.device, torch.dtype], str | None]  # Why it cannot run such tensors, if it cannot.
    preferred: Callable[[torch.device], bool]  # Whether `backend=None` may take it.


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _cute() -> Backend:
    from swiglu.kernels.cute.backend import CuteBackend

    return CuteBackend()


@functools.cache
def _cute_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if not is_nvidia(device) or torch.cuda.get_device_capability(device) < (8, 0):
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
    # Only Hopper has been measured, and its GEMMs run nowhere else.
    return is_nvidia(device) and torch.cuda.get_device_capability(device)[0] == 9


def _triton() -> Backend:
    from swiglu.kernels.triton.backend import TritonBackend

    return TritonBackend()


def _triton_interprets() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def _triton_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed. It has wheels for Linux: pip install triton"
    if dtype == torch.float64:
        return "its kernels compute in float32"
    if device.type != "cpu" and not is_nvidia(device):
        return "it needs an NVIDIA GPU"
    import triton

    # Triton's own functions, such as tl.zeros, were made for one mode or the other when it was imported.
    if _triton_interprets() == isinstance(triton.language.zeros, triton.JITFunction):
        return (
            "TRITON_INTERPRET was changed after Triton had been imported. Set it at the start of the program: "
            "torch.compile and transformers import Triton too"
        )
    if _triton_interprets():
        return None
    if device.type == "cpu":
        return "it needs a GPU, or TRITON_INTERPRET=1 set before Triton is imported"
    return _missing_build_tool()


@functools.cache
def _missing_build_tool() -> str | None:
    """Triton builds its launchers from C. This looks for the compiler and the headers where Triton does."""
    from triton import knobs

    if knobs.build.impl:
        return None
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc or clang, or name one in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = [sysconfig.get_path("include", scheme), *knobs.build.backend_dirs]
    folders += [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.environ.get(name, "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return "Triton needs Python's headers: install python3-dev, or your system's equivalent"
    return None


def _triton_preferred(device: torch.device) -> bool:
    # Triton supports compute capability 8.0 and newer.
    return (
        is_nvidia(device)
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and not _triton_interprets()
    )


def _pallas() -> Backend:
    from swiglu.kernels.pallas.backend import PallasBackend

    return PallasBackend()


def _pallas_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type not in ("xla", "cpu"):
        return "it takes XLA tensors, or CPU tensors to interpret. Its GPU kernels are in swiglu.jax"
    if dtype == torch.float64:
        return "its kernels compute in float32"
    if device.type == "xla" and not (find_spec("jax") and find_spec("flax")):
        return "torch_xla needs JAX and Flax to call a kernel: pip install 'torch_xla[pallas]' flax"
    return None if find_spec("jax") else "JAX is not installed: pip install jax absl-py"


# The fastest comes first. Pallas runs on request only, since it has not run on a TPU.
BACKENDS = {
    "cute": Row(_cute, _cute_refusal, _cute_preferred),
    "triton": Row(_triton, _triton_refusal, _triton_preferred),
    "torch": Row(TorchBackend, lambda device, dtype: None, lambda device: True),
    "pallas": Row(_pallas, _pallas_refusal, lambda device: False),
}


def check(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: expected one of {tuple(BACKENDS)}, or None for the fastest")


def defaults(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The backends that `backend=None` may take, fastest first."""
    return [name for name, row in BACKENDS.items() if row.preferred(device) and not row.refusal(device, dtype)]


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    """Plan as if this backend were not installed, to measure or to test what its absence costs."""
    row = BACKENDS[name]
    BACKENDS[name] = row._replace(refusal=lambda device, dtype: "it has been switched off")
    plans.clear()
    try:
        yield
    finally:
        BACKENDS[name] = row
        plans.clear()


def offer(name: str | None, like: Tensor, ask: Callable[[Backend], Plan[Operands]]) -> Plan[Operands]:
    """Ask each backend that `name` allows for tensors like this one. Returns the first launcher, or every reason."""
    check(name)
    if like.is_meta:  # Meta tensors have shapes and no values, so there is no work to hand over.
        name = "torch"
    if name and (reason := BACKENDS[name].refusal(like.device, like.dtype)):
        raise RuntimeError(f"backend={name!r} cannot run {like.dtype} tensors on {like.device}: {reason}")
    reasons = []
    for candidate in [name] if name else defaults(like.device, like.dtype):
        if not isinstance(plan := ask(BACKENDS[candidate].load()), Refusal):
            return plan
        reasons.append(f"backend={candidate!r} cannot take this call: {plan.reason}")
    return Refusal("; ".join(reasons))


def require(name: str | None, like: Tensor, ask: Callable[[Backend], Plan[Operands]]) -> Launch[Operands]:
    """`offer`, for a kernel that nothing can stand in for."""
    if isinstance(plan := offer(name, like, ask), Refusal):
        raise RuntimeError(f"{plan.reason}. Use backend=None")
    return plan
