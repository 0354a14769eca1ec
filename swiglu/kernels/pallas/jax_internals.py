"""What the dispatcher needs from JAX that is outside JAX's public API, and so may change in any release.

Nothing private is imported until a kernel is lowered, so a rename in JAX cannot break an import of this package.
The one use outside this file is in `ptx.py`, which builds a `FragmentedArray` with its underscored keyword arguments.
"""

import contextlib
import importlib
from typing import Any


def without_vma_check() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `shard_map` does not check over which mesh axes each value varies (its "VMA").

    If JAX has moved the switch, the check stays on. That matters only inside `shard_map`, where the caller can pass
    `check_vma=False`.
    """
    try:
        return importlib.import_module("jax._src.config")._check_vma(False)
    except (ImportError, AttributeError):
        return contextlib.nullcontext()


def is_partitioned(ctx: Any) -> bool:
    """Returns whether XLA must partition the program over several devices. `ctx` is a lowering rule's context."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(size > 1 for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1
