"""What is saved, what is computed, and what is left alone."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import swiglu
from swiglu.ops import recompute

from .harness import (
    DEVICE,
    SILU,
    Op,
    all_ops,
    assert_same,
    backends,
    exact,
    frobenius,
    joining_up_to,
    leaves,
    ops,
    randn,
    some_ops,
    step,
    verify,
)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(), saved


@backends
@all_ops
def test_nothing_given_or_saved_is_written_and_backward_runs_twice(backend, op):
    inputs = leaves(op.inputs((20,)))
    originals = [t.clone() for t in inputs]
    y, saved = saved_by(lambda: op(*inputs, backend=backend))
    dy = torch.randn_like(y)
    copies = [t.clone() for t in (y, dy, *saved)]
    first = torch.autograd.grad(y, inputs, dy, retain_graph=True)
    assert_same(torch.autograd.grad(y, inputs, dy), first)
    assert_same([*inputs, y, dy, *saved], originals + copies)


@backends
def test_one_tensor_as_gate_and_up(backend):
    def through(function):
        return lambda x: function(*[x.exp()] * 2)  # exp's backward reads its own output

    x = randn(4, 32, dtype=torch.float32)
    got, dy = step(through(lambda g, u: swiglu.swiglu(g, u, backend=backend)), [x])
    torch.testing.assert_close(got, step(through(lambda g, u: exact(g, u, SILU)), [x], dy)[0], rtol=1e-5, atol=1e-5)


@backends
@all_ops
def test_what_is_saved(backend, op):
    inputs = leaves(op.inputs((20,), 48))
    _, saved = saved_by(lambda: op(*inputs, backend=backend))
    extra = sum(t.numel() for t in saved if t.data_ptr() not in {i.data_ptr() for i in inputs})
    assert extra == (2 * 20 * 48 if op.kind in ("gate_up", "mlp") else 0)


@backends
def test_the_mlp_frees_its_pre_activations_before_the_last_gemms(backend):
    op = Op("mlp", None)
    inputs = leaves(op.inputs((20,), 48))
    with joining_up_to(-1):
        y = op(*inputs, backend=backend)
    h = [StorageWeakRef(t.untyped_storage()) for t in y.grad_fn.saved_tensors[:2]]
    freed = []

    def look(grads):
        gc.collect()  # Triton's interpreter leaves its arguments in reference cycles
        freed.extend(ref.expired() for ref in h)

    y.grad_fn.next_functions[1][0].register_prehook(look)
    assert not any(ref.expired() for ref in h)
    y.backward(torch.randn_like(y))
    assert freed == [True, True]


@some_ops
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_what_is_kept_for_a_signature_holds_no_tensor(backend, op):
    inputs = op.inputs((71,), 80)  # a shape that no other test has prepared
    results, dy = step(lambda *args: op(*args, backend=backend), inputs)
    storages = [StorageWeakRef(t.untyped_storage()) for t in (*inputs, *results, dy)]
    del inputs, results, dy
    # Autograd's thread may still hold its last task. It lets go of that before it takes on another.
    torch.zeros((), device=DEVICE, requires_grad=True).exp().backward()
    gc.collect()
    assert all(storage.expired() for storage in storages)


@backends
@some_ops
def test_each_gradient_alone(backend, op):
    inputs = op.inputs((20,), dtype=torch.float32)
    (_, *want), dy = step(lambda *args: op(*args, backend=backend), inputs)
    for i, gradient in enumerate(want):
        some = [t.detach().requires_grad_(j == i) for j, t in enumerate(inputs)]
        op(*some, backend=backend).backward(dy)
        assert [t.grad is not None for t in some] == [j == i for j in range(len(some))]
        torch.testing.assert_close(some[i].grad, gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "trainable", "gemms"),
    [
        ("gate_up", [0], 2),
        ("gate_up", [1], 1),
        ("mlp", [0], 3),
        ("mlp", [3], 1),
        ("mlp", [0, 1, 2, 3], 6),
        ("recompute", [0], 5),
        ("recompute", [2], 4),
        ("recompute", [3], 3),
        ("recompute", [0, 1, 2, 3], 8),
    ],
)
def test_only_the_gemms_that_are_needed_run(kind, trainable, gemms):
    op = Op(kind, None)
    inputs = [t.requires_grad_(i in trainable) for i, t in enumerate(op.inputs(dtype=torch.float32, bias=False))]
    y = op(*inputs, backend="torch")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        y.sum().backward()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    operands = [event.input_shapes[first[event.name] :] for event in profile.events() if event.name in first]
    assert sum(m * k * n for (m, k), (_, n), *_ in operands) == gemms * 5 * 48 * 32


@backends
@some_ops
def test_second_order_gradients_raise(backend, op):
    inputs = leaves(op.inputs(dtype=torch.float32))
    y = op(*inputs, backend=backend)
    (gradient,) = torch.autograd.grad(y.sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="second-order"):
        (gradient.square().sum() + y.sum()).backward()


@backends
@some_ops
def test_forward_mode_raises_and_never_drops_a_tangent(backend, op):
    first, *rest = op.inputs(dtype=torch.float32)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        op(torch.autograd.forward_ad.make_dual(first, torch.ones_like(first)), *rest, backend=backend)


@backends
@some_ops
def test_an_input_changed_before_backward_is_noticed(backend, op):
    first, *rest = (t * 1 for t in leaves(op.inputs()))
    y = op(first, *rest, backend=backend)
    first.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@backends
@some_ops
def test_the_output_may_be_changed_in_place(backend, op):
    verify(op, op.inputs((2, 3)), function=lambda *args: op(*args, backend=backend).mul_(2).mul_(0.5))


@backends
@some_ops
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_bits(backend, op, reentrant):
    inputs = op.inputs((20,))
    want, dy = step(lambda *args: op(*args, backend=backend), inputs)
    inputs = leaves(inputs)
    checkpoint(lambda *args: op(*args, backend=backend), *inputs, use_reentrant=reentrant).backward(dy)
    assert_same([t.grad for t in inputs], want[1:])


@backends
@ops("gate_up", "mlp", "recompute", layouts=(None, "gate_up"))
@pytest.mark.parametrize("checkpointed", [False, True])
def test_autocast_with_a_frozen_input_and_float32_weights(backend, op, checkpointed):
    x, *weights = op.inputs((20,), dtype=torch.float32)

    def function(*weights):
        with torch.autocast(DEVICE, torch.bfloat16):
            if checkpointed:
                return checkpoint(op, x, *weights, backend=backend, use_reentrant=False)
            return op(x, *weights, backend=backend)

    got, dy = step(function, weights)
    want, _ = step(lambda *args: op(x.bfloat16(), *args, backend=backend), [w.bfloat16() for w in weights], dy)
    assert_same(got, [want[0], *(g.float() for g in want[1:])])


@backends
@some_ops
def test_a_float32_forward_whose_backward_runs_under_autocast(backend, op):
    inputs = op.inputs((20,), dtype=torch.float32)
    (_, *want), dy = step(lambda *args: op(*args, backend=backend), inputs)
    y = op(*(inputs := leaves(inputs)), backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):  # F.linear's backward would multiply in bfloat16 here too
        got = torch.autograd.grad(y, inputs, dy)
    assert all(g.dtype == torch.float32 and frobenius(g, w.double()) < 2**-7 for g, w in zip(got, want, strict=True))


@backends
def test_autocast_leaves_elementwise_inputs_as_they_are(backend):
    op = Op("swiglu", None)
    with torch.autocast(DEVICE, torch.bfloat16):
        verify(op, op.inputs(dtype=torch.float32), backend=backend)


@backends
@some_ops
def test_inference_mode(backend, op):
    inputs = leaves(op.inputs((20,)))
    with torch.no_grad():
        want = op(*inputs, backend=backend)
    with torch.inference_mode():
        got = op(*(t.clone() for t in inputs), backend=backend)
    assert not want.requires_grad
    assert_same([got], [want])
    assert frobenius(got, op.exact(*(t.detach().double() for t in inputs))) < 2**-7


@backends
@ops("recompute")
def test_chunks_cost_no_accuracy(backend, op, monkeypatch):
    for name in ("MAX_COLUMNS", "ELEMENTS", "MIN_TOKENS", "TILE"):
        monkeypatch.setattr(recompute, name, 64)
    inputs = op.inputs((70,), 1000, 64)  # two chunks of tokens and sixteen of the width, both ragged
    got = verify(op, inputs, backend=backend, floor=0, dy=(dy := randn(70, 64)))
    whole, _ = step(lambda *args: Op("mlp", op.layout)(*args, backend=backend), inputs, dy)
    want, _ = step(op.exact, [t.double() for t in inputs], dy)
    ratios = [frobenius(g, w) / frobenius(m, w) for g, m, w in zip(got, whole, want, strict=True)]
    assert max(ratios) <= 1.1, ratios
