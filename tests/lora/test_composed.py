"""A step is planned as a few composed ops, and in eager mode is one autograd node."""

import weakref

import pytest
import torch
from contract.harness import DEVICE, own_nodes
from torch.utils.checkpoint import checkpoint

from swiglu.kernels import plans
from swiglu.ops import gemm
from swiglu.ops.gate_up import GateUp
from swiglu.ops.lora import experts
from swiglu.ops.operator import Allocator
from swiglu.ops.skinny import Skinny

from .harness import CASES, DENSE, ROUTED, Dense, Routed, assert_same, both, everything, leaves, step, usual, verify


def in_two_nodes(function):
    return lambda t: checkpoint(function, t, use_reentrant=False)


def test_an_eager_call_is_one_node_and_a_checkpointed_one_is_two():
    t = leaves(DENSE.inputs())
    assert own_nodes(DENSE.on()(t)) == ["lora_mlpBackward"]
    assert own_nodes(in_two_nodes(DENSE.on())(t)) == ["downBackward", "lora_gate_upBackward"]


@pytest.mark.parametrize(
    "case", [DENSE, CASES["packed"], Dense((0, 3, 0)), Dense((0, 0, 8))], ids=lambda c: str(c.ranks)
)
def test_one_node_gives_the_bits_of_two_whatever_is_trained(case):
    t = case.inputs()
    for trained in (everything(t), *[["x", name] for name in t], *[[name] for name in t]):
        assert_same(step(case.on(), t, trained), step(in_two_nodes(case.on()), t, trained))


def test_a_warm_step_looks_up_three_plans_and_reads_no_signature(monkeypatch):
    t, found, find = DENSE.inputs(), [], plans.find
    plans.clear()
    want = step(DENSE.on(), t)
    monkeypatch.setattr(plans, "find", lambda op, *rest: found.append(op.name) or find(op, *rest))
    for owner, name in ((plans, "signature"), (Skinny, "run"), (GateUp, "run")):
        monkeypatch.setattr(owner, name, None)
    assert_same(step(DENSE.on(), t), want)
    assert found == ["lora_mlp", "lora_down_backward", "lora_gate_up_backward"]


@pytest.mark.parametrize("route", [lambda function: function, in_two_nodes], ids=["one node", "two nodes"])
def test_a_plan_made_for_one_tensor_in_two_places_serves_two_tensors(route):
    case = Dense((8, 8, 8))
    t = case.inputs(dtype=torch.float64, adapters=torch.float64)

    def tied(t):
        return case(t | {"w_up": t["w_gate"], "A_up": t["A_gate"], "B_up": t["B_gate"]}, backend="torch")

    plans.clear()
    out = route(tied)(leaves(t))
    out.backward(torch.ones_like(out))
    verify(case, t, function=route(case.on()))


def test_one_node_frees_h_before_any_weights_gradient(monkeypatch):
    t, h, freed, wgrad = DENSE.inputs((6,), 40, 56), [], [], gemm.wgrad

    def note(tensor):
        h.extend([weakref.ref(tensor.untyped_storage())] * (tensor.shape == (6, 56)))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = DENSE(leaves(t, everything(t)), backend="torch")
    monkeypatch.setattr(gemm, "wgrad", lambda *args: freed.append([ref() is None for ref in h]) or wgrad(*args))
    out.backward(torch.ones(out.shape, dtype=out.dtype, device=DEVICE))
    assert freed == [[True, True]] * 3


@both
def test_a_second_order_gradient_raises_though_x_is_not_saved(case):
    t = leaves(case.inputs(), ["x"])
    (first,) = torch.autograd.grad(case(t, backend="torch").sum(), t["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="second-order"):
        torch.autograd.grad(first.sum() + t["x"].sum(), t["x"])


routed = pytest.mark.parametrize("case", [CASES["gpt_oss"], Routed((3, 0)), Routed((0, 8))], ids=lambda c: str(c.ranks))


def test_experts_are_one_node_unless_they_are_checkpointed_or_a_stack_is_trained():
    t, three = ROUTED.inputs(), ["experts_downBackward", "lora_experts_gate_upBackward", "lora_packBackward"]
    assert own_nodes(ROUTED.on()(leaves(t))) == ["lora_expertsBackward"]
    assert own_nodes(in_two_nodes(ROUTED.on())(leaves(t))) == three
    assert own_nodes(ROUTED.on()(leaves(t, [*usual(t), "w_down"]))) == three


@routed
def test_the_experts_one_node_gives_the_bits_of_three_whatever_is_trained_or_asked_for(case):
    t = case.inputs((4,))
    names = [name for name in everything(t) if not name.startswith("w_")]
    out = case.on()(trained := leaves(t, names))
    for name in names:
        assert_same(step(case.on(), t, ["x", name]), step(in_two_nodes(case.on()), t, ["x", name]))
        alone = step(in_two_nodes(case.on()), t, [name], dy := torch.ones_like(out))
        assert_same(step(case.on(), t, [name], dy), alone)
        assert_same(torch.autograd.grad(out, trained[name], dy, retain_graph=True)[0], alone[name])


@routed
def test_the_experts_one_node_allocates_and_frees_in_the_order_of_three(case, monkeypatch):
    t, new, buffers, history = case.inputs((4,)), Allocator.new, [], []

    def noted(self, beside):
        history.append((self.shape, [i for i, buffer in enumerate(buffers) if buffer() is not None]))
        buffers.append(weakref.ref((tensor := new(self, beside)).untyped_storage()))
        return tensor

    def warm_step():
        for _ in range(2):
            del buffers[:], history[:]
            step(case.on(), t)
        return history.copy()

    monkeypatch.setattr(Allocator, "new", noted)
    monkeypatch.setattr(plans, "_entries", {})  # Plans keep the method that they found.
    monkeypatch.setattr(plans, "_last", {})
    got = warm_step()
    monkeypatch.setattr(experts.OneNode, "plan", lambda t, o: None)
    assert got and got == warm_step()


def test_a_warm_step_of_experts_looks_up_six_plans(monkeypatch):
    t, found, find = ROUTED.inputs(), [], plans.find
    step(ROUTED.on(), t)
    monkeypatch.setattr(plans, "find", lambda op, *rest: found.append(op.name) or find(op, *rest))
    step(ROUTED.on(), t)
    down = ["lora_skinny", "experts_down_backward", "lora_skinny"]
    assert found == ["lora_experts", *down, "lora_experts_dgrad", "lora_unpack"]
