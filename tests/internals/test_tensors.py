"""What the tensor subclasses assume of torch's private names."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from swiglu.torch_internals import tensors

aten = torch.ops.aten


class Plain(torch.Tensor):
    pass


class Answering(torch.Tensor):
    """Notes each operator that is called on it, and answers with itself."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args[0].seen = op
        return args[0]


def wrapper():
    return tensors.wrapper_tensor(Answering, (2, 3), (1, 2), torch.float16, torch.device("cpu"))


def test_a_wrapper_has_the_metadata_and_sees_operators():
    t = wrapper()
    assert (type(t), t.shape, t.stride(), t.dtype) == (Answering, (2, 3), (1, 2), torch.float16)
    t.neg()
    assert t.seen is aten.neg.default and not tensors.is_conversion(t.seen)
    t.to(torch.float32)
    assert tensors.is_conversion(t.seen)


def test_a_subclass_shares_memory_but_no_history():
    memory = torch.zeros(3, requires_grad=True)
    t = tensors.subclass_over(Plain, memory)
    assert (type(t), t.data_ptr(), t.requires_grad) == (Plain, memory.data_ptr(), False)


def test_a_forbidden_pointer_raises_the_message():
    tensors.forbid_data_pointer(t := wrapper(), "no memory here")
    with pytest.raises(RuntimeError, match="no memory here"):
        t.untyped_storage().data_ptr()


def test_the_flag_makes_a_parameter():
    t = torch.zeros(3).as_subclass(Plain)
    assert not isinstance(t, nn.Parameter)
    assert vars(nn.Parameter(t)) == {tensors.PARAMETER_FLAG: True}
    setattr(t, tensors.PARAMETER_FLAG, True)
    assert isinstance(t, nn.Parameter)


def test_swapping_works_on_a_tensor_that_has_a_view():
    a, b = torch.zeros(2), torch.ones(3).as_subclass(Plain)
    view = a[:1]
    tensors.swap_with_python_state(a, b, (Plain, torch.Tensor, {"note": 1}, {}))
    assert (type(a), a.tolist(), a.note) == (Plain, [1, 1, 1], 1)
    assert (type(b), b.tolist(), view.tolist()) == (torch.Tensor, [0, 0], [0])


def test_a_swap_that_torch_refuses_changes_nothing(monkeypatch):
    def refuse(a, b):
        raise RuntimeError("refused")

    monkeypatch.setattr(torch._C, "_swap_tensor_impl", refuse)
    a, b = torch.zeros(2), torch.ones(3).as_subclass(Plain)
    with pytest.raises(RuntimeError, match="refused"):
        tensors.swap_with_python_state(a, b, (Plain, torch.Tensor, {"note": 1}, {}))
    assert (type(a), type(b), vars(a)) == (torch.Tensor, Plain, {})


def test_torch_function_can_be_switched_off():
    t = torch.ones(2).as_subclass(Plain)
    with tensors.without_torch_function():
        assert type(t + 1) is torch.Tensor
    assert type(t + 1) is Plain


def test_a_schema_names_the_arguments_and_those_that_are_written():
    assert tensors.named_arguments(aten.add.out, (1, 2), {"out": 3}) == {"self": 1, "other": 2, "out": 3}
    ops = aten.add.out, aten.add_.Tensor, aten.add.Tensor, aten.t.default
    assert [tensors.written_names(op) for op in ops] == [["out"], ["self"], [], []]


def test_nested_arguments():
    t = torch.ones(())
    assert tensors.leaves(([2, (3,)], {"a": None})) == [2, 3, None]
    assert tensors.map_leaves(torch.Tensor, lambda _: "t", ([t, 2], {"a": t})) == (["t", 2], {"a": "t"})


def test_the_package_imports_without_these_names():
    code = """
import torch, torch.utils._pytree as pytree
del torch._C._swap_tensor_impl, torch._C._set_storage_data_ptr_access_error_msg, pytree.tree_leaves
import swiglu
"""
    subprocess.run([sys.executable, "-c", code], check=True)
