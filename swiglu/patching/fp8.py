"""Putting an MLP's projections into FP8, and taking them out. `weights/` keeps each weight true from then on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swiglu import recognise
from swiglu.formats import FP8_ALIGNMENT
from swiglu.patching.base import Settings
from swiglu.patching.reading.formula import CAST
from swiglu.patching.transaction import Transaction
from swiglu.torch_internals.module_tables import registered_function, state_dict_hook_tables
from swiglu.weights import DTYPES, FP8Weight, QuantizedWeight


def refusal(mlp: nn.Module, settings: Settings) -> str | None:
    """Why this MLP has no FP8 form, if it has none."""
    layers = settings.projection_names()
    try:
        weights = [recognise.linear(mlp, name)[0] for name in layers]
    except ValueError as reason:
        return str(reason)
    for name, weight in zip(layers, weights, strict=True):
        if not isinstance(weight, nn.Parameter):
            return f"{name}'s weight is not a parameter"
        if weight.dtype not in DTYPES:
            return f"its weights are {str(weight.dtype).removeprefix('torch.')}"
        if not weight.numel():
            return f"{name} is empty"
    if settings.extras and CAST in settings.extras.all_steps() and len({weight.dtype for weight in weights}) > 1:
        return f"it casts to the dtype of {layers[-1]}, which is not that of the other projections"
    for width in (weights[0].shape[1], weights[-1].shape[0]):
        if width % FP8_ALIGNMENT:
            return f"FP8 GEMMs need input and output widths that are a multiple of {FP8_ALIGNMENT}, not {width}"
    return None


def enter(mlp: nn.Module, settings: Settings, transaction: Transaction) -> None:
    """Quantises one weight at a time, so the device never needs room for more than one extra."""
    layers: list[Any] = [getattr(mlp, name) for name in settings.projection_names()]
    for layer in layers:
        if not isinstance(layer.weight, QuantizedWeight):
            transaction.on_failure(partial(_restore, layer.weight))
            FP8Weight.convert(layer.weight)
    # The projections have the hooks since each can be saved or loaded alone, and the MLP since they can be replaced.
    for module in (mlp, *layers):
        _log_hooks(module, transaction)
        _remove_hooks(module)
        module.register_state_dict_post_hook(_save_originals)
        module.register_load_state_dict_pre_hook(_assign_in_place)


def leave(model: nn.Module, transaction: Transaction) -> None:
    """Restores every quantised weight under `model`, however deeply adapters have wrapped its layer."""
    for weight in model.parameters():
        if isinstance(weight, QuantizedWeight) and (store := weight.store):
            transaction.on_failure(partial(type(weight).convert, weight, store))
            try:
                weight.restore()
            except torch.OutOfMemoryError:
                for spare in transaction.spare:
                    spare.release()
                weight.restore()
            transaction.spare.append(store)
    for module in model.modules():
        if any(_our_hooks(module)):
            _log_hooks(module, transaction)
            _remove_hooks(module)


def _restore(weight: Tensor) -> None:
    if isinstance(weight, QuantizedWeight):
        weight.restore()


# Saved modules name these two hooks, so their names must stay.
def _save_originals(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict holds the originals, in host memory, unless `keep_vars` asks for the parameters themselves."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if isinstance(entry := state.get(prefix + name), QuantizedWeight) and entry.store and entry is not parameter:
            state[prefix + name] = entry.on_host()


@torch.no_grad()
def _assign_in_place(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    """`assign=True` would replace a quantised layer's parameters, and free memory that a CUDA graph reads.

    This loads them in place, and leaves torch to assign each parameter to itself.
    """
    if not metadata.get("assign_to_params_buffers"):
        return
    for layer_name, layer in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        parameters = dict(layer.named_parameters(layer_name, recurse=False))
        if any(isinstance(parameter, QuantizedWeight) for parameter in parameters.values()):
            for key, parameter in parameters.items():
                values = state.get(key)
                if isinstance(values, Tensor) and values.shape == parameter.shape and not values.is_meta:
                    state[key] = _assigned(parameter, values)


def _assigned(parameter: Tensor, values: Tensor) -> Tensor:
    # Host memory is where a state dict keeps the originals, so finding them there is no reason to move the layer.
    device = parameter.device if values.device.type == "cpu" else values.device
    if isinstance(parameter, QuantizedWeight):
        parameter.assign(values, device)
        return parameter
    if (parameter.dtype, parameter.device) != (values.dtype, device):
        return values.to(device)
    with torch.inference_mode(parameter.is_inference()):
        parameter.detach().copy_(values.detach())
    return parameter


def _our_hooks(module: nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    for table in state_dict_hook_tables(module):
        for key, hook in list(table.items()):
            if registered_function(hook) in (_save_originals, _assign_in_place):
                yield table, key


def _remove_hooks(module: nn.Module) -> None:
    for table, key in _our_hooks(module):
        del table[key]


def _log_hooks(module: nn.Module, transaction: Transaction) -> None:
    for table in state_dict_hook_tables(module):
        transaction.on_failure(partial(_refill, table, dict(table)))


def _refill(table: dict[int, Any], entries: dict[int, Any]) -> None:
    table.clear()
    table.update(entries)
