"""One JAX primitive that stands for a kernel until the platform is known.

Tracing sees only shapes. Each platform has a lowering rule of its own, so a program exported for a TPU from a CPU host
holds the real kernels. `lax.platform_dependent` does the same, but traces every platform's kernel on every host, and
cannot say why a call is refused. The kernels are imported only when a program is lowered for their platform.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from swiglu.kernels.pallas import jax_internals, xla

_kernel_p = Primitive("swiglu_kernel")
_kernel_p.multiple_results = True


def call(
    name: str, arrays: tuple[Array | None, ...], backend: str | None, for_gemm: bool, **options: Any
) -> list[Array]:
    """Computes `xla.<name>(*arrays, **options)` with a kernel, if the platform has one.

    `for_gemm` marks the forward and the backward of `gate_up`, neither of which uses a kernel on a GPU.
    """
    per_token = 1 if name == "gate_up" else len(arrays)  # This many leading arrays have one row per token.

    @jax.custom_batching.custom_vmap
    def bind(*arrays: Array | None) -> list[Array]:
        present, tree = jax.tree.flatten(arrays)
        return _kernel_p.bind(
            *present, name=name, tree=tree, backend=backend, for_gemm=for_gemm, options=tuple(options.items())
        )

    @bind.def_vmap
    def _(size: int, batched: list[Any], *arrays: Any) -> tuple[list[Array], list[bool]]:
        def unbatched(*arrays: Any) -> list[Array]:
            return call(name, arrays, backend, for_gemm, **options)

        if any(batched[per_token:]):  # Each example has its own weights, so each needs its own launch.
            results = jax.lax.map(
                lambda own: unbatched(*(x if o is None else o for x, o in zip(arrays, own, strict=True))),
                [x if b else None for x, b in zip(arrays, batched, strict=True)],
            )
        else:  # The batch is folded into the tokens, which keeps the blocks large.
            tokens = arrays[0].shape[-2]
            merged = [
                x if x is None else jnp.broadcast_to(x, (size, *x.shape[-2:])).reshape(size * tokens, x.shape[-1])
                for x in arrays[:per_token]
            ]
            results = [y.reshape(size, tokens, y.shape[-1]) for y in unbatched(*merged, *arrays[per_token:])]
        return results, [True] * len(results)

    return bind(*arrays)


@_kernel_p.def_abstract_eval
def _(*avals: Any, name: str, tree: Any, options: Any, **_: Any) -> list[Any]:
    plain = partial(getattr(xla, name), **dict(options))
    return list(jax.make_jaxpr(plain)(*tree.unflatten(avals)).out_avals)


def _refusal(platform: str | None, ctx: Any, name: str, x: Any, layout: str | None, for_gemm: bool) -> str | None:
    """Returns the reason why no kernel can run `x` on this platform, or None if one can."""
    if x.dtype == jnp.float64:
        return "its kernels compute in float32"
    if jax_internals.is_partitioned(ctx):
        return "XLA cannot partition a kernel over devices; call it inside jax.shard_map"
    if platform == "cpu":
        return None
    if platform == "tpu":
        from swiglu.kernels.pallas.tpu import chip

        return chip.gemm_refusal(x.dtype) if name == "gate_up" else None
    if platform != "cuda":
        return "it has kernels only for TPUs and NVIDIA GPUs"
    if for_gemm:
        return "it has no fused GEMM for GPUs"
    from swiglu.kernels.pallas import gpu

    return gpu.refusal(x, layout)


def _choose(platform: str | None, ctx: Any, name: str, layout: str | None, backend: str | None, for_gemm: bool) -> Any:
    """Returns the launcher of this platform's kernel, or else the plain JAX function that takes the same arguments."""
    if any(aval.size == 0 for aval in ctx.avals_in):
        return getattr(xla, name)
    x = ctx.avals_in[1 if name == "backward" else 0]  # In backward, dy comes before x.
    if reason := _refusal(platform, ctx, name, x, layout, for_gemm):
        if backend:
            raise RuntimeError(
                f"backend='pallas' cannot run {x.str_short()} on {platform or 'this platform'}: {reason}"
            )
        return getattr(xla, name)
    if platform == "cuda":
        from swiglu.kernels.pallas import gpu

        return getattr(gpu, name)
    from swiglu.kernels.pallas import tpu

    if backend is None and name != "gate_up" and tpu.choose_block(name, x, layout) is None:
        # The launcher would have XLA copy the halves apart first, whereas XLA's own fusion reads them in place.
        return getattr(xla, name)
    return partial(getattr(tpu, name), interpret=platform == "cpu")


def _lower(
    platform: str | None, ctx: Any, *args: Any, name: str, tree: Any, backend: str | None, for_gemm: bool, options: Any
) -> Any:
    options = dict(options)
    launcher = _choose(platform, ctx, name, options["layout"], backend, for_gemm)
    # shard_map has checked this call's types already, and Pallas's interpreter would not pass that check inside.
    with jax_internals.without_vma_check():
        return mlir.lower_fun(lambda *arrays: launcher(*tree.unflatten(arrays), **options))(ctx, *args)


@_kernel_p.def_impl
def _(*arrays: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):  # The public functions are jitted, so this runs only under `disable_jit`.
        return jax.jit(partial(_kernel_p.bind, **params))(*arrays)


def _no_second_order(*args: Any, **params: Any) -> None:
    raise RuntimeError("swiglu's kernels have no second-order gradients; backend='xla' does")


ad.primitive_jvps[_kernel_p] = _no_second_order
for _platform in (None, "cpu", "tpu", "cuda"):
    mlir.register_lowering(_kernel_p, partial(_lower, _platform), _platform)
