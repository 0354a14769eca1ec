"""Profile cells for JAX functions: live on the device that they are written for, and recorded or modelled elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from swiglu.bench import timing
from swiglu.course.profiles import records, turns
from swiglu.course.profiles.profile import Profile, Shape, _checked, _row, announced

Functions = Mapping[str, Callable[..., Any]]
Operands = Callable[..., Sequence[Any]]  # from a shape's keys to the shape and dtype of each argument


def has_tpu() -> bool:
    return jax.default_backend() == "tpu"


def has_hopper() -> bool:
    """Whether JAX, and not only torch, can use a Hopper GPU."""
    return getattr(jax.devices()[0], "compute_capability", "").startswith("9.")


def lowered(function: Callable[..., Any], *args: Any, platform: str) -> str:
    """What JAX would hand the compiler of "cpu", "cuda" or "tpu". Nothing runs, so shapes will do as arguments."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def tpu_profile(
    functions: Functions,
    operands: Operands,
    *,
    shapes: Sequence[Shape],
    model: Callable[..., Mapping[str, float]],
    how: str,
) -> Profile:
    """Check and time `functions` on a TPU. Elsewhere `model(**shape)` gives their µs, and `how` says by what rule."""
    if has_tpu():
        status, source = "live", f"Measured now on {jax.devices()[0].device_kind}"
        rows = _measure(functions, operands, shapes)
    else:
        status, source = "modelled", f"Modelled, not measured: {how}"
        rows = [_row(s, {name: timing.Quantiles.of([us]) for name, us in model(**s).items()}, {}) for s in shapes]
    return announced(records.Outcome("this profile", "", status, source, rows), wall=True, has_record=False)


def gpu_profile(
    name: str, functions: Functions, operands: Operands, *, shapes: Sequence[Shape], sources: Sequence[object] = ()
) -> Profile:
    """Check and time `functions` on a Hopper GPU, or replay `records/NAME.json`. A dry run lowers them."""

    def rehearse() -> list[dict]:
        for function in functions.values():
            lowered(function, *operands(**shapes[0]), platform="cuda")
        return [_row(shape, dict.fromkeys(functions, timing.Quantiles.of([100.0])), {}) for shape in shapes]

    settings, measure = {"shapes": list(shapes), "timer": "wall"}, partial(_measure, functions, operands, shapes)
    code = [*functions.values(), operands, *sources]
    return announced(records.obtain(name, code, settings, measure, rehearse, has_hopper(), "JAX"), wall=True)


def _measure(functions: Functions, operands: Operands, shapes: Sequence[Shape]) -> list[dict]:
    """JAX has its own queue, which torch's device timer cannot see, so these are wall times."""
    rows = []
    for shape in shapes:
        arrays = [jax.random.normal(jax.random.key(i), x.shape, x.dtype) for i, x in enumerate(operands(**shape))]
        calls = {name: partial(jax.jit(function), *arrays) for name, function in functions.items()}
        right, problems = _checked({name: partial(_sample, call) for name, call in calls.items()}, ())
        with turns.alone():
            times = timing.wall_times({name: calls[name] for name in right}, wait=jax.block_until_ready)
        rows.append(_row(shape, times, problems))
    return rows


def _sample(call: Callable[[], Any]) -> list[torch.Tensor]:
    """Elements from all over each result: enough to check it, and few enough to fetch."""
    return [torch.from_numpy(np.array(y.ravel()[:: y.size // 2**16 | 1], np.float32)) for y in jax.tree.leaves(call())]
