"""Compiling a CuTe kernel once, and calling it through tvm-ffi.

The compiled function takes a stream, the tensors' addresses, and one prepared list of numbers that holds every size,
stride and offset. So shapes are dynamic, and a call converts no tensor and does no arithmetic in Python.
"""

import functools
import hashlib
import tempfile
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch
import tvm_ffi
from cutlass import Int64, cute
from torch import _C, Tensor
from triton.runtime.cache import get_cache_manager

from swiglu import activation
from swiglu.layout import split_pairs

DTYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
}

_COMPILER = threading.Lock()  # the DSL keeps its state in globals, and autograd calls from threads of its own


class Plan(NamedTuple):
    host: Callable[..., None]  # traced as host(stream, dtype, each view's address, numbers, form), to launch a kernel
    form: Hashable  # what is compiled in
    numbers: Sequence[int]  # what is not


class Variant(NamedTuple):
    """One compilation."""

    host: Callable[..., None]
    form: Hashable
    dtype: torch.dtype
    sources: tuple[int | None, ...]  # for each view, the argument that it lies in
    length: int  # of numbers: an offset for each view, then the plan's


class Launcher:
    """Runs a kernel on the tensors' device and the current stream. A call returns False if there is no plan.

    Args:
        planner: Gets the first call's tensors, with each packed one split into its gate and up views.
        layout: How the pairs are packed, if they are.
        pairs: The position of each gate-up pair among the tensors, and the dimension that it would be packed along.
    """

    def __init__(self, planner: Callable[..., Plan | None], layout: str | None, pairs: dict[int, int]) -> None:
        self.planner, self.layout, self.pairs = planner, layout, pairs
        self.ready: tuple[Any, ...] | None = None  # empty once the planner has declined

    def __call__(self, *tensors: Any) -> bool:
        if self.ready is None:
            self.ready = self._prepare(tensors)
        if not self.ready:
            return False
        function, numbers, device = self.ready
        if device != _C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(*tensors)
        function(_C._cuda_getCurrentRawStream(device), numbers, *[0 if t is None else t.data_ptr() for t in tensors])
        return True

    def variant(self, tensors: Sequence[Any]) -> tuple[Variant, list[int]] | None:
        """What these tensors need compiled, and the numbers to call it with."""
        views = split_pairs(tensors, self.layout, self.pairs)
        if (plan := self.planner(*views)) is None:
            return None
        sources = tuple(None if v is None else i - (tensors[i] is None) for i, v in enumerate(views))
        offsets = [
            0 if s is None else v.data_ptr() - tensors[s].data_ptr() for v, s in zip(views, sources, strict=True)
        ]
        numbers = [*offsets, *plan.numbers]
        return Variant(plan.host, plan.form, tensors[0].dtype, sources, len(numbers)), numbers

    def _prepare(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        if (found := self.variant(tensors)) is None:
            return ()
        device = tensors[0].get_device()
        major, minor = torch.cuda.get_device_capability(device)
        return load(found[0], f"sm_{major}{minor}{'a' * (major >= 9)}"), tvm_ffi.Shape(found[1]), device


def named(name: str, kernel: Any) -> Any:
    """`kernel`, with this name in profiles in place of one that spells out its arguments' types."""
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    return kernel


def traceable(variant: Variant) -> tuple[Any, ...]:
    """A function and example arguments, for `cute.compile`."""

    @cute.jit
    def entry(stream: Any, numbers: cute.Shape, *arguments: Int64) -> None:
        _enter(variant, stream, numbers, arguments)

    return entry, cute.runtime.make_fake_stream(), (Int64(0),) * variant.length, *[Int64(0)] * len(variant.sources)


def _enter(variant: Variant, stream: Any, numbers: Sequence[Int64], arguments: Sequence[Int64]) -> None:
    addresses = [None if s is None else arguments[s] + numbers[i] for i, s in enumerate(variant.sources)]
    variant.host(stream, DTYPES[variant.dtype], addresses, numbers[len(addresses) :], variant.form)


@functools.cache
def load(variant: Variant, arch: str) -> Callable[..., None]:
    """The compiled function. Object files are kept in Triton's cache, since `cute.compile` keeps none."""
    key = _code(), cutlass.__version__, tvm_ffi.__version__, arch, variant.host.__module__, *variant[1:]
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    with _COMPILER:
        if (path := cache.get_file("kernel.o")) is None:
            compiled = cute.compile(*traceable(variant), options=f"--enable-tvm-ffi --gpu-arch {arch}")
            with tempfile.NamedTemporaryFile(suffix=".o") as file:
                compiled.export_to_c(file.name, "kernel")
                path = cache.put(file.read(), "kernel.o")
        return cute.runtime.load_module(path, enable_tvm_ffi=True).kernel


@functools.cache
def _code() -> str:
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(activation.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
