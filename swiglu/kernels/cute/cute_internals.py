"""What the library assumes of CuTe DSL beyond its documentation. Both things only shorten the first call."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_JAX_SUPPORT = "cutlass.jax"


@contextlib.contextmanager
def without_jax() -> Iterator[None]:
    """If this block is the first to import the DSL, `cutlass.jax` is not imported until someone uses it.

    It imports JAX wherever that is installed, which takes as long as the rest of the DSL.
    """
    stand_in = ModuleType(_JAX_SUPPORT)
    if "cutlass" not in sys.modules:
        sys.modules.setdefault(_JAX_SUPPORT, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(_JAX_SUPPORT) is stand_in:
            del sys.modules[_JAX_SUPPORT]
            vars(stand_in)["__getattr__"] = _from_jax_support


def _from_jax_support(name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect modules ask for these.
        raise AttributeError(name)
    return getattr(importlib.import_module(_JAX_SUPPORT), name)


def only_for_export() -> dict[str, bool]:
    """Keywords that keep `cute.compile` from building host code to call, since an export builds its own."""
    try:
        from cutlass.base_dsl.dsl import BaseDSL

        return {"no_jit_engine": True} if "no_jit_engine" in inspect.signature(BaseDSL.generate_mlir).parameters else {}
    except (ImportError, AttributeError):
        return {}
