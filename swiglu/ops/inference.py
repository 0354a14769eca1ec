"""Several operators in a row without gradients, in as little host time as possible: decoding waits for the host.

Inside a model this code runs once a layer, from cold caches, and takes five times as long as it does in a loop. Every
layer has the same signature, so the last one is kept as a guard that torch checks in one call. In a Llama on an H100's
host, that takes 3 µs where reading the signature in Python takes 17.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import _C
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from swiglu.activation import Activation, resolve
from swiglu.ops import gate_up
from swiglu.ops.operator import Prepared, Run, Tensors, _watched, needs_grad, signature
from swiglu.ops.products import matrix

# torch.compile's own check of types, shapes, strides, dtypes, devices and dispatch keys. The keys include this thread's
# state, so it also fails under a dispatch mode, a transform or a tracer.
_Guards = _C._dynamo.guards.TensorGuards


class Shortcut(Prepared):
    """A direct route for a composition of operators, which `prepare` makes into one function."""

    last: tuple[Any, ...] = 0, None, None, None  # how many tensors, their guard, the rest of the key, the function

    def find(
        self, tensors: Tensors, activation: str | Activation, options: tuple[Any, ...], check: Callable[..., None]
    ) -> Run | None:
        """The function for these tensors, unless the call needs gradients or an operator would take it to its op."""
        if is_dynamo_compiling() or needs_grad(tensors) or forward_ad._current_level >= 0:
            return None
        given, (count, guard, rest, run) = [t for t in tensors if t is not None], self.last
        same = len(given) == count > 0 and not _C._is_torch_function_mode_enabled() and guard(*given)
        if same and rest == (activation, options, _alignments(tensors)):
            return run
        if _C._are_functorch_transforms_active() or _watched() or not (known := signature(tensors)):
            return None
        key = activation, options, *known
        if (run := self.prepared.get(key)) is None:
            check(*tensors, *options)
            run = self._remember(key, tensors, resolve(activation), options)
        guard = _Guards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.last = len(given), guard, (activation, options, _alignments(tensors)), run
        return run


def _alignments(tensors: Tensors) -> list[int | None]:
    return [None if t is None else t.data_ptr() & 15 for t in tensors]


def _prepare_mlp(*args: Any) -> Run:
    x, w, w_up, b, b_up, _, _, activation, layout, backend = args
    first = gate_up.prepare(x, w, w_up, b, b_up, activation, layout, backend, gate_up.DROP)
    return lambda x, w, w_up, b, b_up, w_down, b_down: F.linear(first(x, w, w_up, b, b_up)[0], matrix(w_down), b_down)


mlp = Shortcut(_prepare_mlp)
