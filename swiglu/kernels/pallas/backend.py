"""The `pallas` backend: the TPU kernels on XLA tensors through torch_xla, and interpreted on CPU tensors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from swiglu.kernels.interface import Activate, ActivateBackward, Backend, GateUp, Options, Plan, Refusal, takes
from swiglu.kernels.pallas import tpu
from swiglu.layout import pack, rows


@functools.cache  # Both routes keep what they compile under the function's identity.
def _kernel(name: str, **options: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(getattr(tpu, name), **options))


def _run(name: str, tensors: list[Any], **options: Any) -> list[Tensor]:
    if tensors[0].device.type == "xla":
        from torch_xla import runtime
        from torch_xla.core.xla_builder import call_jax

        return call_jax(_kernel(name, interpret=runtime.device_type() != "TPU", **options), tuple(tensors))
    # JAX shares a tensor's memory and runs in the background, so it must finish before torch may write there again.
    arrays = [t if t is None else jax.dlpack.from_dlpack(t.detach().resolve_neg().contiguous()) for t in tensors]
    return list(map(torch.from_dlpack, jax.block_until_ready(_kernel(name, interpret=True, **options)(*arrays))))


def _matrices(*tensors: Tensor | None) -> list[Tensor | None]:
    return [t if t is None else rows(torch.atleast_1d(t)) for t in tensors]


def _write(outputs: tuple[Tensor | None, ...], results: list[Any]) -> None:
    for output, result in zip((t for t in outputs if t is not None), results, strict=True):
        output.copy_(result.view(output.shape))


def activate(options: Options, t: Activate) -> None:
    if t.y.numel():
        _write((t.y,), _run("forward", _matrices(t.gate, t.up), layout=options.layout, activation=options.activation))


def activate_backward(options: Options, t: ActivateBackward) -> None:
    if t.dy.numel():
        inputs, outputs = _matrices(t.dy, t.gate, t.up), (t.d_gate, t.d_up, t.y)
        wanted = tuple(output is not None for output in outputs)
        _write(outputs, _run("backward", inputs, layout=options.layout, activation=options.activation, wanted=wanted))


def gate_up(options: Options, t: GateUp) -> None:
    inputs, layout, keep = [rows(t.x), t.w_gate, t.w_up, t.b_gate, t.b_up], options.layout, t.h_gate is not None
    y, *h = _run("gate_up", inputs, layout=layout, activation=options.activation, keep=keep)
    _write((t.y, t.h_gate, t.h_up), [y, pack(h[0], h[1], layout)] if layout and keep else [y, *h])


class PallasBackend(Backend):
    @staticmethod
    @takes("gate", "up", "y")
    def activate(operands: Activate, options: Options) -> Plan[Activate]:
        return functools.partial(activate, options)

    @staticmethod
    @takes("dy", "gate", "up", "d_gate", "d_up", "y")
    def activate_backward(operands: ActivateBackward, options: Options) -> Plan[ActivateBackward]:
        return functools.partial(activate_backward, options)

    @staticmethod
    @takes("x", "w_gate", "w_up", "b_gate", "b_up", "y", "h_gate", "h_up")
    def gate_up(operands: GateUp, options: Options) -> Plan[GateUp]:
        if not (operands.x.numel() and operands.y.numel()):
            return Refusal("its kernel takes no empty tensor")
        return functools.partial(gate_up, options)
