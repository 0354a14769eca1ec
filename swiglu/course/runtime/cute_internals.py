"""Everything that the course needs from CuTe DSL's private API.

The DSL is optional, so only the functions that need it import it.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

# Decorated functions


def is_decorated(function: FunctionType) -> bool:
    """Whether `cute.jit` or `cute.kernel` returned this function."""
    return hasattr(function, "_dsl_cls")


def is_kernel(decorated: FunctionType) -> bool:
    """Whether it was `cute.kernel`, and not `cute.jit`."""
    return inspect.getclosurevars(decorated).nonlocals.get("executor_name") == "_kernel_helper"


def as_written(decorated: FunctionType) -> FunctionType:
    """Returns a copy of the undecorated function with its original code, which the DSL rewrites as it compiles."""
    function = inspect.unwrap(decorated)
    code = getattr(function, "_original_code", function.__code__)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__annotations__, copy.__module__ = function.__annotations__, function.__module__
    return copy


# Layouts outside a kernel


@contextlib.contextmanager
def scratchpad() -> Iterator[None]:
    """Work with layouts outside a `@cute.jit` function. One made here can be used again in a later block."""
    from cutlass._mlir import ir

    module = _module()
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        yield


@cache
def _module() -> Any:
    from cutlass._mlir import ir

    return ir.Module.create(ir.Location.unknown(ir.Context()))


# Launches and compiled code


class Launch(NamedTuple):
    """A call of `kernel(...).launch(...)`. A size that is known only at run time is None."""

    name: str
    grid: tuple[Any, ...]
    block: tuple[Any, ...]
    body: Callable[[], None]  # Calling this traces the kernel's body on the launch's arguments.


@contextlib.contextmanager
def launches(instead: Callable[[Launch], None] | None = None) -> Iterator[list[Launch]]:
    """Collect the launches that are traced in this block. With `instead`, that is traced in their place."""
    from cutlass.cutlass_dsl.cutlass import KernelLauncher

    seen: list[Launch] = []
    original = KernelLauncher.launch

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        grid, block = (_sizes(kwargs.get(name, 1)) for name in ("grid", "block"))
        body = partial(self.funcBody, *self.func_args, **self.func_kwargs)
        seen.append(Launch(self.funcBody.__name__, grid, block, body))
        if not instead:
            return original(self, *args, **kwargs)
        self._launched = True
        return instead(seen[-1])

    with mock.patch.object(KernelLauncher, "launch", launch):
        yield seen


def _sizes(given: Any) -> tuple[Any, ...]:
    sizes = [getattr(size, "value", size) for size in (given if isinstance(given, tuple | list) else [given])]
    return (*(size if isinstance(size, int) else None for size in sizes), 1, 1)[:3]


def shared_bytes(compiled: Any) -> int:
    """The shared memory that the host code asks for. The DSL adds up a kernel's allocations only as it lowers it."""
    host = str(compiled.ir_module)
    # The size is the third field of a cudaLaunchConfig_t, after the grid and the block.
    field = r"(%\w+) = llvm\.getelementptr %\w+\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64.*\n"
    stored = re.search(field + r"\s*llvm\.store (%\w+), \1 ", host)
    sizes = stored and re.findall(rf"{stored[2]} = (?:llvm\.mlir\.constant\((\d+) : i64)?", host[: stored.start()])
    if not sizes or not sizes[-1]:
        raise ValueError("the size of the kernel's shared memory must be known at compile time")
    return int(sizes[-1])


def message(error: Exception) -> str:
    """What went wrong, without the colours, file names and excerpts that the DSL adds."""
    own = getattr(error, "message", None) if hasattr(error, "suggestion") else None
    if own and "ICE" in own:  # Of an internal compiler error, only the cause says anything useful.
        own = str(getattr(error, "cause", None) or own)
    text = re.sub(r"\x1b\[[0-9;]*m|Operation creation failed:\s*|error: unknown: ", "", own or str(error))
    return " ".join(text.split())[:600] if own else f"{type(error).__name__}: {text.strip()[:600]}"
