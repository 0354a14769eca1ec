"""A small MLP's eager step is one autograd node. The rest of the contract tests that, and here two must match it."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from swiglu.ops import gemm, mlp_joined

from .harness import Op, assert_same, backends, dtypes, every_pair, joining_up_to, leaves, ops, own_nodes, randn

MLP = Op("mlp", None)
ONE, TWO = ["mlpBackward"], ["downBackward", "gate_upBackward"]


def test_only_a_small_call_outside_a_checkpoint_is_one_node():
    inputs = leaves(MLP.inputs((5,), width=48, hidden=32))
    held = 2 * (32 * 48 + 5 * 32)
    with joining_up_to(held):
        assert own_nodes(MLP(*inputs)) == ONE
        assert own_nodes(checkpoint(MLP, *inputs, use_reentrant=False)) == TWO
    with joining_up_to(held - 1):
        assert own_nodes(MLP(*inputs)) == TWO


SHAPES = {
    "vector": lambda x: x[0, 0],
    "matrix": lambda x: x[0],
    "batch": lambda x: x,
    "transposed batch": lambda x: x.transpose(0, 1),
}


@every_pair(
    ops("mlp"),
    backends,
    dtypes,
    pytest.mark.parametrize("shape", SHAPES),
    pytest.mark.parametrize("bias", [False, True]),
)
def test_one_node_gives_the_bits_of_two(op, backend, dtype, shape, bias):
    x, *parameters = op.inputs((2, 3), dtype=dtype, bias=bias)
    inputs = [SHAPES[shape](x), *parameters]
    assert_same_by_either_route(op, inputs, range(len(inputs)), range(len(inputs)), backend)


@ops("mlp", layouts=(None, "interleaved"))
def test_one_node_gives_the_bits_of_two_whatever_is_trained_or_asked_for(op):
    inputs = op.inputs((2, 3))
    for i in range(len(inputs)):
        assert_same_by_either_route(op, inputs, {0, i}, [0, i], "torch")
        assert_same_by_either_route(op, inputs, {1, i}, [1, i], "torch")
        assert_same_by_either_route(op, inputs, range(len(inputs)), [i], "torch")


def assert_same_by_either_route(op, inputs, trained, asked_for, backend):
    dy, results = randn(*inputs[0].shape, dtype=inputs[0].dtype), []
    for nbytes, nodes in ((mlp_joined.MOST_BYTES_HELD, ONE), (-1, TWO)):
        own = [t.detach().requires_grad_(i in trained) for i, t in enumerate(inputs)]
        with joining_up_to(nbytes):
            y = op(*own, backend=backend)
        assert own_nodes(y) == nodes
        results.append([y, *torch.autograd.grad(y, [own[i] for i in asked_for], dy)])
    assert_same(*results)


def test_the_result_can_be_changed_in_place():
    inputs = leaves(MLP.inputs((2, 3), dtype=torch.float32))
    dy = torch.randn_like(inputs[0])
    doubled = torch.autograd.grad(MLP(*inputs).mul_(2), inputs, dy)
    assert_same(doubled, torch.autograd.grad(MLP(*inputs), inputs, 2 * dy))


def test_h_is_freed_before_any_weights_gradient(monkeypatch):
    inputs, h, freed, wgrad = leaves(MLP.inputs((6,), width=48)), [], [], gemm.wgrad

    def note(tensor):
        h.extend([weakref.ref(tensor.untyped_storage())] * (tensor.shape == (6, 48)))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = MLP(*inputs, backend="torch")
    monkeypatch.setattr(gemm, "wgrad", lambda *args: freed.append([ref() is None for ref in h]) or wgrad(*args))
    y.backward(torch.ones_like(y))
    assert freed == [[True, True]] * 3


def test_a_gradient_of_the_down_weights_gradient_raises():
    x, w_gate, w_up, w_down = leaves(MLP.inputs(bias=False))
    y = MLP(x, w_gate, w_up, w_down)
    (first,) = torch.autograd.grad(y.sum(), w_down, create_graph=True)
    with pytest.raises(RuntimeError, match="second-order"):
        torch.autograd.grad(first.sum() + y.sum(), x)
