"""One computation, reachable by two routes.

The `torch.library` op is the route that everything can see: `torch.compile`, `torch.export`, fake tensors, tensor
subclasses, dispatch modes and `vmap`. It costs about as much as two kernel launches, so a call on plain tensors that
nothing is watching goes straight to the same computation, under the same autograd rule.

On both routes, whatever follows from the tensors' signature (the checks, the back end, the tiles, the compiled kernel)
is worked out by the first call that has this signature, and kept.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from swiglu.activation import Activation, resolve
from swiglu.ops.lazy import functionalised

Tensors = Sequence[Tensor | None]
Run = Callable[..., Any]

MAX_SIGNATURES = 4096  # for each operator

_LIBRARY = torch.library.Library("swiglu", "DEF")
# An op's arguments are of simple types only, so an Activation travels as its fields.
_FIELDS = "str name, float alpha, float? limit, float up_offset, bool approx"
_from_fields = functools.lru_cache(Activation)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def signature(tensors: Tensors) -> list[Hashable] | None:
    """All that a kernel's launch depends on but the addresses. None unless every tensor is just its memory."""
    key: list[Hashable] = []
    try:
        for t in tensors:
            if t is None:
                key.append(None)
            elif type(t) in _PLAIN_TYPES and (address := t.data_ptr()) and not t.is_neg():
                key += t.shape, t.stride(), t.dtype, t.device, address & 15
            else:
                return None
    except RuntimeError:  # sparse, nested and batched tensors have no address or no strides
        return None
    return key


def _watched() -> bool:
    return bool(_C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._is_tracing())


def _has_tangent(t: Tensor | None) -> bool:
    # Forward mode has only level 0, and a compiled graph enters it without telling `forward_ad`.
    return t is not None and not t.is_inference() and forward_ad.unpack_dual(t, level=0).tangent is not None


def needs_grad(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for t in tensors:
            if getattr(t, "requires_grad", False):
                return True
    return False


def allocator(make: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[Tensor], Tensor]:
    """`make`, which allocates an output for tensors of x's signature, without the dispatcher's share of its cost."""
    if not x.is_cuda:
        return make
    example = make(x)
    shape, strides, dtype, device = tuple(example.shape), example.stride(), example.dtype, x.get_device()
    # What torch.compile's own code allocates with. It uses the current device.
    empty = _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda x: empty(shape, strides, dtype) if _C._cuda_getDevice() == device else make(x)


def present(*tensors: Tensor | None) -> list[Tensor]:
    """An op cannot return None, so it returns a list of the tensors that exist. `scatter` is the inverse."""
    return [t for t in tensors if t is not None]


def scatter(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if w else None for w in wanted]


def _no_second_order(ctx: Any, *grads: Tensor | None) -> Tensors:
    raise RuntimeError("swiglu's kernels have no second-order gradients; the functions in swiglu.reference do")


def _function(name: str, *methods: Callable[..., Any]) -> Any:
    members = {method.__name__: staticmethod(method) for method in methods}
    return type(name, (torch.autograd.Function,), {"generate_vmap_rule": True, **members})


def _outputs(result: Tensor | list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, list) else result


class Prepared:
    """What `prepare` has made of each signature."""

    def __init__(self, prepare: Callable[..., Run]) -> None:
        self.prepare = prepare
        self.prepared: dict[Hashable, Run] = {}

    def _remember(self, key: Hashable, tensors: Tensors, activation: Activation, options: tuple[Any, ...]) -> Run:
        if len(self.prepared) >= MAX_SIGNATURES:
            self.prepared.clear()
        run = self.prepared[key] = self.prepare(*tensors, activation, *options)
        return run


class Operator(Prepared):
    """Registers `swiglu::name`. Call it as `operator(tensors, activation, options)`.

    Args:
        name: The op's name, as profilers and graphs show it.
        tensors, options, returns: The three parts of the op's schema.
        prepare: `(*tensors, activation, *options)` to a function from tensors of the same signature to fresh outputs.
            That function is kept, so it must hold on to no tensor.
        allocate: The same arguments, to the same outputs left unwritten. It is the fake-tensor rule.
        save: `(ctx, tensors, output)`, run after a call that needs gradients.
        gradient: `(ctx, *grads)` to one gradient for each tensor; `ctx.activation` and `ctx.options` are set.
            None for an op that writes to its arguments, whose caller refuses tensors that need gradients.
        per_token: How many of the first tensors share the outputs' leading dimensions, for `vmap`.
    """

    def __init__(
        self,
        name: str,
        *,
        tensors: str,
        options: str,
        returns: str,
        prepare: Callable[..., Run],
        allocate: Callable[..., Any],
        save: Callable[[Any, Tensors, Any], None] = lambda ctx, tensors, output: None,
        gradient: Callable[..., Tensors] | None = _no_second_order,
        per_token: int = 0,
    ) -> None:
        super().__init__(prepare)
        self.save, self.per_token = save, per_token
        self.gradient = gradient or _no_second_order
        self.count = tensors.count(",") + 1
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
        _LIBRARY.define(f"{name}({tensors}, {_FIELDS}, {options}) -> {returns}", tags=tags)
        self.op = getattr(torch.ops.swiglu, name).default
        self._register_op(name, allocate, differentiable=gradient is not None)
        self._register_direct(name)

    def __call__(
        self,
        tensors: Tensors,
        activation: str | Activation,
        options: tuple[Any, ...],
        check: Callable[..., None] = lambda *args: None,
    ) -> Any:
        """`check(*tensors, *options)` may look only at the signature, and is skipped for one that it has passed."""
        route = self.op
        if is_dynamo_compiling():
            pass
        elif _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            # torch.func needs an autograd.Function. Forward mode meets an error there, where `run` would drop tangents.
            route = self.transformable.apply
        elif not _watched() and (known := signature(tensors)):
            key = activation, options, *known
            if (run := self.prepared.get(key)) is None:
                check(*tensors, *options)
                run = self._remember(key, tensors, resolve(activation), options)
            return self.direct(*tensors, (run, activation, options)) if needs_grad(tensors) else run(*tensors)
        check(*tensors, *options)
        a = resolve(activation)
        return route(*tensors, a.name, a.alpha, a.limit, a.up_offset, a.approx, *options)

    def _register_direct(self, name: str) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            *tensors, (run, activation, ctx.options) = args
            ctx.activation = activation
            output = _outputs(run(*tensors))
            self.save(ctx, tensors, output)
            return output

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return *self.gradient(ctx, *grads), None

        # Function.apply first looks for transforms, which is already done. This is the C++ method that it ends in.
        self.direct = super(torch.autograd.Function, _function(name, forward, backward)).apply  # type: ignore[misc]

    def _register_op(self, name: str, allocate: Callable[..., Any], differentiable: bool) -> None:
        def parts(args: tuple[Any, ...]) -> tuple[Tensors, Activation, tuple[Any, ...]]:
            return args[: self.count], _from_fields(*args[self.count : self.count + 5]), args[self.count + 5 :]

        def known_run(args: tuple[Any, ...]) -> Run | None:
            tensors, activation, options = parts(args)
            if known := signature(tensors):
                key = activation, options, *known
                return self.prepared.get(key) or self._remember(key, tensors, activation, options)
            return None

        def compute_afresh(*args: Any) -> Any:
            tensors, activation, options = parts(args)
            return self.prepare(*tensors, activation, *options)(*tensors)

        def compute(*args: Any) -> Any:
            return run(*args[: self.count]) if (run := known_run(args)) else compute_afresh(*args)

        def autograd(*args: Any) -> Any:
            transformed = _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
            if transformed and any(_has_tangent(t) for t in args[: self.count]):
                raise NotImplementedError("swiglu's kernels have no jvp; the functions in swiglu.reference do")
            if needs_grad(args[: self.count]):
                output = self.transformable.apply(*args)
                return list(output) if isinstance(output, tuple) else output
            # A compiled graph arrives here on every call. torch.library.register_autograd would dispatch once more.
            if not (transformed or _watched()) and (run := known_run(args)):
                return run(*args[: self.count])
            with _C._AutoDispatchBelowAutograd():
                return self.op(*args)

        def fake(*args: Any) -> Any:
            tensors, activation, options = parts(args)
            return allocate(*tensors, activation, *options)

        def forward(*args: Any) -> Any:
            return _outputs(self.op(*args))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            tensors, ctx.activation, ctx.options = parts(inputs)
            self.save(ctx, tensors, output)

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return *self.gradient(ctx, *grads), *[None] * (5 + len(ctx.options))

        _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, functionalised(compute_afresh), "XLA")
        torch.library.register_fake(self.op, fake, lib=_LIBRARY)
        if differentiable:
            _LIBRARY.impl(name, autograd, "Autograd")
            torch.library.register_vmap(self.op, self._vmap, lib=_LIBRARY)
        self.transformable = _function(name, forward, setup_context, backward)

    def _vmap(self, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
        dims = [dim if isinstance(dim, int) else None for dim in in_dims]
        if all(dim is None for dim in dims[self.per_token :]):
            # The batch is just one more leading dimension.
            batched = [
                t if t is None else t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
                for t, dim in zip(args[: self.per_token], dims, strict=False)
            ]
            return self.op(*batched, *args[self.per_token :]), 0
        outputs = [
            self.op(*(arg if dim is None else arg.select(dim, i) for arg, dim in zip(args, dims, strict=True)))
            for i in range(info.batch_size)
        ]
        if isinstance(outputs[0], Tensor):
            return torch.stack(outputs), 0
        return [torch.stack(output) for output in zip(*outputs, strict=True)], 0
