"""A patched layer of routed experts, and the choice of a route at each of its calls."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swiglu.checkpointing import as_in_forward
from swiglu.functional import experts, swiglu_packed
from swiglu.kernels import backends
from swiglu.lora import LoRA
from swiglu.modules import is_plain
from swiglu.ops.routing import CAST_BY_AUTOCAST, is_autocast_on
from swiglu.patching import quantizing, wrappers
from swiglu.patching.base import Patched, Settings, stands_for
from swiglu.patching.reading import guards
from swiglu.patching.reading.experts import Reading, Stacks, read
from swiglu.patching.transformers_internals import ARGUMENTS, BIASES, GATING, WEIGHTS, experts_implementation
from swiglu.torch_internals import constant_when_compiled, is_dtensor
from swiglu.torch_internals.module_tables import own_tensors, submodules
from swiglu.weights import DTYPES, FrozenWeight, operand_of

_WEIGHTS_AND_BIASES = (*WEIGHTS, *BIASES)


def with_reading(settings: Settings, module: nn.Module, reading: Reading) -> Settings:
    """`settings`, with what was read from this unpatched module and all that the reading depends on."""
    layout, activation, act_fn, _ = reading.gating
    code = guards.methods(type(module), GATING)
    if reading.stacks:
        code += guards.methods(type(module), "forward")
    act_type = type(submodules(module)[act_fn]) if act_fn else None
    if act_type:
        code += guards.methods(act_type, "forward")
    return settings._replace(
        layout=layout,
        activation=activation,
        act_fn=act_fn,
        act_type=act_type,
        code=tuple(dict.fromkeys(code)),
        experts=reading,
    )


class PatchedExperts(Patched):
    """A call runs `swiglu.experts` if it can. If not, it runs the original `forward`, in which the gating is fused.

    The weights are looked up at each call, since offloading, sharding and those adapters that are not fused put others
    in place just for it.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        settings = self.swiglu
        if settings is None or settings.experts is None or (stacks := settings.experts.stacks) is None:
            return super().forward(*args, **kwargs)
        inputs, tensors = _by_position(args, kwargs), self._tensors(stacks)
        if not as_in_forward(self._can_fuse(settings, stacks, inputs, tensors, adapted=False)):
            if not settings.is_quantized:
                return super().forward(*args, **kwargs)
            with quantizing.dequantized(self, WEIGHTS):
                return super().forward(*args, **kwargs)
        return _run(settings, stacks, inputs, tensors, None)

    def can_fuse_adapters(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether `run_with_adapters` may stand in for a call with these arguments."""
        settings: Any = self.swiglu
        # Each patched class has a copy of the function. A subclass on top may have a `forward` of its own.
        is_called = getattr(type(self).forward, "__code__", None) is PatchedExperts.forward.__code__
        if not is_called or (stacks := settings.experts.stacks) is None:
            return False
        return self._can_fuse(settings, stacks, _by_position(args, kwargs), self._tensors(stacks), adapted=True)

    def run_with_adapters(self, args: tuple[Any, ...], kwargs: dict[str, Any], lora: dict[str, LoRA]) -> Tensor:
        settings: Any = self.swiglu
        stacks = settings.experts.stacks
        return _run(settings, stacks, _by_position(args, kwargs), self._tensors(stacks), lora)

    def _tensors(self, stacks: Stacks) -> list[Any]:
        return own_tensors(self, _WEIGHTS_AND_BIASES if stacks.has_bias else WEIGHTS)

    def _can_fuse(
        self, settings: Settings, stacks: Stacks, inputs: tuple[Any, ...], tensors: list[Any], adapted: bool
    ) -> bool:
        if not (self._gates_as_read(settings) and self._runs_as_read(stacks) and _are_routed(inputs, stacks)):
            return False
        if isinstance(tensors[0], FrozenWeight) and settings.is_quantized:
            return _are_quantized(inputs[0], tensors, stacks)
        return _are_plain(inputs[0], tensors) and is_worth_fusing(settings, stacks, inputs[0], adapted)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        settings: Any = self.swiglu
        if settings is None or not as_in_forward(
            self._gates_as_read(settings) and not _runs_as_stock(settings, gate_up)
        ):
            return super()._apply_gate(gate_up)  # type: ignore[misc]
        return swiglu_packed(gate_up, layout=settings.layout, activation=settings.activation, backend=settings.backend)

    def _gates_as_read(self, settings: Settings) -> bool:
        if settings.experts is None or not stands_for(settings, submodules(self).get(settings.act_fn)):
            return False
        return guards.still_set(self, settings.experts.gating.attributes)

    def _runs_as_read(self, stacks: Stacks) -> bool:
        """Whether the original `forward` would run code that was read, and reach the gating above."""
        if GATING in self.__dict__ or type(self)._apply_gate is not PatchedExperts._apply_gate:
            return False
        if stacks.registry is not None:
            name = experts_implementation(self)
            if name not in stacks.implementations or stacks.registry.get(name) is not stacks.implementations[name]:
                return False
        return guards.still_set(self, stacks.flags)

    @classmethod
    def install(cls, module: Any, settings: Settings | None) -> None:
        wrappers.adopt_future_wrappers()
        super().install(module, settings)

    def read_again(self, settings: Settings) -> Settings:
        wrappers.adopt_future_wrappers()  # The process that loads these experts may have patched nothing.
        twin = self.unpatched()
        try:
            reading = read(twin)
        except Exception:  # This runs someone else's code, which must not keep a file from loading.
            return settings
        same = reading.gating[:3] == (settings.layout, settings.activation, settings.act_fn)
        return with_reading(settings, twin, reading) if same else settings


def is_worth_fusing(settings: Settings, stacks: Stacks, like: Tensor, adapted: bool) -> bool:
    """The `torch` backend is slower than transformers' own code, so by default it runs only where it saves work."""
    if settings.backend is not None or settings.recompute or settings.is_quantized:
        return settings.backend != "pallas"  # Pallas has a kernel for the gating only.
    # It spares PEFT from building W + BA, and Llama 4 from running the experts that were not chosen.
    saves_work = like.is_cpu and (adapted or stacks.registry is None)
    return saves_work or _has_kernels(like.device, like.dtype)


def _runs_as_stock(settings: Any, like: Tensor) -> bool:
    """Whether a layer was left to transformers for want of kernels. The `torch` backend's gating would only slow it."""
    if settings.experts.stacks is None or settings.backend is not None or not isinstance(like, Tensor):
        return False
    return not _has_kernels(like.device, like.dtype)


@constant_when_compiled
def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return _default_backend(device, dtype) != "torch"


@cache
def _default_backend(device: torch.device, dtype: torch.dtype) -> str:
    return backends.defaults(device, dtype)[0]


def _by_position(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments in order, or nothing if one has a name that the interface lacks."""
    if not kwargs:
        return args
    names = ARGUMENTS[len(args) : len(args) + len(kwargs)]
    return (*args, *[kwargs[name] for name in names]) if set(names) == set(kwargs) else ()


def _are_routed(inputs: tuple[Any, ...], stacks: Stacks) -> bool:
    """Whether the call has the arguments that the experts were read with."""
    if stacks.registry is None:
        return len(inputs) == 1 and isinstance(inputs[0], Tensor)
    if len(inputs) != 3:
        return False
    x, index, weights = inputs
    if not (isinstance(x, Tensor) and isinstance(index, Tensor) and isinstance(weights, Tensor)):
        return False
    return x.ndim == 2 == index.ndim and index.shape == weights.shape


def _are_plain(x: Tensor, tensors: list[Any]) -> bool:
    """Whether a kernel may read these weights. A subclass may be sharded or quantised, and stock casts mixed dtypes."""
    dtype = x.dtype
    for tensor in tensors:
        if not is_plain(tensor):
            return False
        if tensor.dtype is not dtype and not _autocast_joins(x, tensor):
            return False
    return type(x) is Tensor or not is_dtensor(x)


def _are_quantized(x: Tensor, tensors: list[Any], stacks: Stacks) -> bool:
    """Whether both stacks have one format, with scales along their input. They are decoded to x's dtype."""
    w, w_down = tensors[:2]
    if not (isinstance(w_down, FrozenWeight) and w.codes.dtype is w_down.codes.dtype):
        return False
    if not w.TRANSPOSED is w_down.TRANSPOSED is stacks.transposed:
        return False
    return x.dtype in DTYPES and x.device == w.codes.device and _are_plain(x, tensors[2:])


def _autocast_joins(x: Tensor, weight: Tensor) -> bool:
    return x.dtype in CAST_BY_AUTOCAST and weight.dtype in CAST_BY_AUTOCAST and is_autocast_on(x)


def _run(
    settings: Settings, stacks: Stacks, inputs: tuple[Any, ...], tensors: list[Any], lora: dict[str, LoRA] | None
) -> Tensor:
    run: Any = _run_blocks if stacks.registry is None else _run_routed
    if settings.recompute and torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False)
    if isinstance(tensors[0], FrozenWeight) and settings.is_quantized:
        tensors[0], tensors[1] = operand_of(tensors[0]), operand_of(tensors[1])
    elif stacks.transposed:
        tensors[0], tensors[1] = tensors[0].mT, tensors[1].mT
    return run(settings, lora, *inputs, *tensors)


def _run_routed(settings: Any, lora: Any, x: Tensor, index: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
    dtype = x.dtype
    if weights.dtype is torch.float64 and dtype is not torch.float64:
        weights = weights.float()
    layout, activation, backend = settings.layout, settings.activation, settings.backend
    y = experts(x, index, weights, *tensors, layout=layout, activation=activation, lora=lora, backend=backend)
    return y if y.dtype is dtype else y.to(dtype)  # Stock answers in the input's dtype, even under autocast.


def _run_blocks(settings: Any, lora: Any, x: Tensor, w: Tensor, w_down: Tensor) -> Tensor:
    """Llama 4 hands every token to every expert, multiplied by a score that is zero unless the expert was chosen.

    Without biases, a row of zeros has an output and a gradient of zero. So it is routed to no expert at all.
    """
    blocks = x.reshape(w.shape[0], -1, w.shape[2])
    expert = torch.arange(w.shape[0], device=x.device)[:, None, None]
    index = torch.where(blocks.any(-1, keepdim=True), expert, -1)
    weights = torch.ones_like(index, dtype=torch.float32)
    layout, activation, backend = settings.layout, settings.activation, settings.backend
    y = experts(blocks, index, weights, w, w_down, layout=layout, activation=activation, lora=lora, backend=backend)
    return y.flatten(0, 1)
