"""A patched MLP, like Llama's or Phi-3's."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from swiglu import recognise
from swiglu.checks import is_dtensor
from swiglu.flex import FlexMLP
from swiglu.nn import gated_mlp, is_hooked, plain_linear
from swiglu.ops.operator import needs_grad
from swiglu.patching.base import Patched, Settings, runs_own_forward

_FP8 = "swiglu_fp8"


def stands_for(settings: Settings, act_fn: Any) -> bool:
    """Whether `act_fn` is still the activation that was read, and nobody would miss the call."""
    unchanged = "forward" not in act_fn.__dict__ or settings.act_from_hub or runs_own_forward(act_fn)
    return unchanged and not is_hooked(act_fn) and type(act_fn) is settings.act_type


class PatchedMLP(Patched):
    """Each call looks at the submodules afresh, since adapters, hooks and sharding may come at any time.

    In FP8 it computes with a `FlexMLP` that the state dict does not show. The projections keep their parameters, which
    wait in host memory: they are what is saved, and what `unpatch` brings back.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # `_modules` directly: each trip through nn.Module.__getattr__ costs about a microsecond.
        settings, layers = self.swiglu, self._modules
        if _FP8 in layers and not self._still_plain():
            self._leave_fp8()
        if settings is None or not stands_for(settings, layers[settings.act_fn]):
            return super().forward(*args, **kwargs)
        (x,) = (*args, *kwargs.values()) if kwargs else args
        if _FP8 in layers:
            if torch.is_grad_enabled() and needs_grad((x, *self.parameters())):
                raise RuntimeError("patch(fp8=True) is for inference: call the model under torch.no_grad()")
            return layers[_FP8](x)  # type: ignore[misc]
        gate: Any = layers["gate_up_proj" if settings.layout else "gate_proj"]
        up, down = None if settings.layout else layers["up_proj"], layers["down_proj"]
        assert down is not None
        return gated_mlp(x, gate, up, down, settings.layout, settings.activation, settings.recompute, settings.backend)

    def uninstall(self) -> None:
        self._drop_fp8()
        super().uninstall()

    def enter_fp8(self) -> None:
        """Raises ValueError, and changes nothing, if this MLP has no FP8 form."""
        self._quantise(None)
        self._on_load = self.register_load_state_dict_post_hook(_quantise_again)

    def _quantise(self, device: torch.device | None) -> None:
        assert self.swiglu is not None
        tensors = recognise.weights(self, self.swiglu.layout)
        if tensors[0].dtype == torch.float64:
            raise ValueError("its weights are float64")
        moved = (None if t is None else t.detach().to(device) for t in tensors)
        found = recognise.Found._make((*moved, self.swiglu.activation))
        narrow = FlexMLP._from_weights(found, False, self.swiglu.backend)
        for name, buffer in list(narrow.named_buffers()):
            narrow.register_buffer(name, buffer, persistent=False)
        self._modules[_FP8] = narrow.train(self.training)
        self._move_projections(torch.device("cpu"))

    def _projections(self) -> list[Any]:
        assert self.swiglu is not None
        return [self._modules[name] for name in recognise.projections(self.swiglu.layout is not None)]

    def _still_plain(self) -> bool:
        assert self.swiglu is not None
        for layer in self._projections():
            if not (tensors := plain_linear(layer)) or is_dtensor(tensors[0]):
                return False
        return stands_for(self.swiglu, self._modules[self.swiglu.act_fn])

    def _fp8_device(self) -> torch.device:
        return self.get_buffer(f"{_FP8}.down_weight").device

    def _move_projections(self, device: torch.device) -> None:
        for layer in self._projections():
            # In the mode that they were made in: a parameter that is moved in the other one is unusable afterwards.
            with torch.inference_mode(any(p.is_inference() for p in layer.parameters())):
                layer.to(device)

    def _drop_fp8(self) -> None:
        if _FP8 in self._modules:
            self._move_projections(self._fp8_device())
            del self._modules[_FP8]
            vars(self).pop("_on_load").remove()

    def _leave_fp8(self) -> None:
        warnings.warn(
            f"{type(self).__name__} has left FP8 for its original weights, because a layer in it was wrapped, hooked "
            "or sharded. Merge the adapters or remove the hooks, and call swiglu.patch(model, fp8=True) again",
            stacklevel=2,
        )
        self._drop_fp8()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # At once: an adapter that is added and merged between two calls would leave no trace but stale FP8 weights.
        if isinstance(value, nn.Module) and _FP8 in self._modules and value in self._projections():
            self._leave_fp8()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if _FP8 in self._modules and self._fp8_device().type != "meta":
            self._move_projections(torch.device("cpu"))  # `model.cuda()` took them along
        return self


def _quantise_again(mlp: PatchedMLP, incompatible_keys: object) -> None:
    mlp._quantise(mlp._fp8_device())
