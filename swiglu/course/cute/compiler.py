"""Compiling a `@cute.jit` launcher for a named GPU, which need not be present."""

import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import cute

from swiglu.course import errors
from swiglu.course.compiler import GPUS, CompileError, CompileReport
from swiglu.course.cute import internals

_TYPES = {torch.float32: cutlass.Float32, torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}
_TYPES |= {torch.int32: cutlass.Int32, torch.int64: cutlass.Int64}


@dataclass(frozen=True, repr=False)
class CuteReport(CompileReport):
    """A `CompileReport` of a CuTe kernel. A size in `grid` is None where it is known only at run time."""

    @property
    def barriers(self) -> list[str]:
        """The distinct operations on mbarriers, such as "init", "arrive.expect_tx" and "try_wait"."""
        pattern = r"(?<![.:\w])mbarrier\.(\w+(?:\.expect_tx)?)"
        return sorted(set(re.findall(pattern, "\n".join(self.instructions()))))

    def _rows(self) -> dict[str, str]:
        return super()._rows() | ({"mbarriers": ", ".join(self.barriers)} if self.barriers else {})


def fake(value: Any) -> Any:
    """For a torch tensor, a CuTe one with no data: its very shape and strides, and its alignment up to 16 bytes."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype not in _TYPES:
        raise TypeError(f"the course's CuTe tools take {', '.join(map(str, _TYPES))}, and not {value.dtype}")
    aligned = math.gcd(16, value.storage_offset() * value.itemsize)
    return cute.runtime.make_fake_tensor(_TYPES[value.dtype], tuple(value.shape), value.stride(), assumed_align=aligned)


@contextlib.contextmanager
def explained(launcher: Callable, gpu: str) -> Iterator[None]:
    """Turn whatever compiling raises into a `CompileError` with the reader's lines, and without colours or paths."""
    try:
        yield
    except CompileError:
        raise
    except Exception as error:
        name = getattr(launcher, "__name__", type(launcher).__name__)
        lines = [f"{name} does not compile for {gpu}.", internals.message(error), *errors.where(error)]
        raise CompileError("\n".join(lines)) from None


def compile_report(launcher: Callable, /, *args: Any, gpu: str = "H100", **kwargs: Any) -> CuteReport:
    """Compile a launcher of one kernel. Torch tensors go through `fake`, and all other arguments as they are."""
    capability = GPUS[gpu][0]
    arch = f"sm_{capability}{'a' * (capability >= 90)}"
    args, kwargs = tuple(map(fake, args)), {name: fake(value) for name, value in kwargs.items()}
    with tempfile.TemporaryDirectory() as folder, internals.launches() as launches, explained(launcher, gpu):
        options = f"--gpu-arch {arch} --keep-ptx --keep-cubin --dump-dir {folder}"
        compiled = cute.compile(launcher, *args, options=options, **kwargs)
    if len(launches) != 1:
        raise CompileError(f"The function must launch one kernel, with `kernel(...).launch(...)`, not {len(launches)}.")
    (launch,) = launches
    warps = math.ceil(math.prod(size or 1 for size in launch.block) / 32)
    shared = internals.shared_bytes(compiled)
    return CuteReport(launch.name, gpu, launch.grid, warps, shared, compiled.__ptx__, compiled.__cubin__)
