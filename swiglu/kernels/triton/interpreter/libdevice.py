"""Runs the usual functions of libdevice, NVIDIA's library of maths functions, in the interpreter.

`triton.language.extra.libdevice` holds only empty functions, which the compiler swaps for those of the CUDA backend.
`patch` makes the same swap. The backend's functions then check the types as they would for a GPU, and ask `evaluate`
for a symbol such as `__nv_expf`.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice as placeholders
from triton.language.extra.cuda import libdevice as cuda
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

from swiglu.kernels.triton.interpreter.formats import encode, upcast

_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))

# Each key is a symbol without its prefix, and without the last letter that tells float32 from float64.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "fmod", "ldexp")},
    **{name: getattr(np, name) for name in ("abs", "fabs", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("fdivide", "fdiv_rn", "ddiv_rn"), np.divide),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), np.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), np.sqrt),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda x, y, z: x * y + z),
    "llabs": np.abs,
    "nearbyint": np.rint,
    "finite": np.isfinite,
    "exp10": lambda x: 10.0**x,
    "erf": _erf,
    "erfc": _erfc,
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "round": lambda x: np.trunc(x) + np.copysign(np.abs(x - np.trunc(x)) >= 0.5, x),  # Ties go away from zero.
}


def evaluate(builder: Any, library: str, path: str, symbol: str, args: list, result: Any, pure: bool) -> TensorHandle:
    """Computes a function in float64 and rounds once. The `fast_` forms are therefore as exact as the others."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    function = _FUNCTIONS.get(name) or (_FUNCTIONS.get(name[:-1]) if name[-1] in "fd" else None)
    if function is None:
        raise NotImplementedError(f"libdevice's {symbol} does not run in the interpreter, although it compiles")
    return encode(function(*map(upcast, args)), result.scalar)


def patch(names: dict[str, Any]) -> None:
    """Makes libdevice run for a kernel with these globals, whether they hold the module or its functions."""
    replacements = _patch_modules()
    names.update({name: replacements[f] for name, f in names.items() if inspect.isfunction(f) and f in replacements})


@functools.cache
def _patch_modules() -> dict[Callable, Callable]:
    """Replaces the functions of both modules, and returns what became of each."""
    replacements: dict[Callable, Callable] = {}
    for name, builtin in inspect.getmembers(cuda, tl.core.is_builtin):
        for module in (placeholders, cuda):
            if original := getattr(module, name, None):
                replacements[original] = functools.wraps(original)(_interpreted(builtin))
                setattr(module, name, replacements[original])
    return replacements


def _interpreted(builtin: Callable) -> Callable:
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        try:
            return builtin(*args, **kwargs, _semantic=stock.interpreter_semantic)
        except KeyError as error:  # The key is the tuple of types for which libdevice has no symbol.
            types = ", ".join(map(str, error.args[0]))
            raise TypeError(
                f"libdevice.{builtin.__name__} does not take ({types}). It has no 16-bit floats: use `.to(tl.float32)`."
            ) from None

    return call
