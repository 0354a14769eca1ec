"""Everything that the course needs from torch's private API."""

from collections.abc import Callable
from typing import Any

import torch
from torch.library import CustomOpDef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Watching operations


class DispatchMode(TorchDispatchMode):
    """Is shown every torch operation in its `with` block, through `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch's compiler, which takes seconds.


def call_cpu_implementation(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs the body of a custom op, even for meta tensors, which would otherwise get its fake rule."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def mutates(op: Any) -> bool:
    """Whether the operation writes to one of its arguments."""
    return op._schema.is_mutable


def holds_tensor(value: Any) -> bool:
    """Whether `value` is a tensor, or a container with a tensor somewhere inside."""
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


# The parts of a custom op


def body(op: CustomOpDef) -> Callable:
    """The function that `torch.library.custom_op` decorated."""
    return op._init_fn


def rules(op: CustomOpDef) -> tuple[Callable | None, ...]:
    """The op's fake rule, backward rule and `setup_context`, each of which may be None."""
    return op._abstract_fn, op._backward_fn, op._setup_context_fn


def reduce(op: CustomOpDef) -> tuple:
    """Tells pickle how to define the op again. Its rules are registered afterwards, because they may name the op."""
    return _custom_op, (op._qualname, body(op), op._schema), rules(op), None, None, _register_rules


def _custom_op(name: str, function: Any, schema: str) -> Any:
    arguments = torch._C.parse_schema(name + schema).arguments
    mutated = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return torch.library.custom_op(name, function, mutates_args=mutated, schema=schema)


def _register_rules(op: Any, rules: tuple) -> None:
    fake, backward, setup_context = rules
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup_context)
