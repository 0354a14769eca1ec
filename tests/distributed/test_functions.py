"""The public functions on DTensors."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from contract.harness import Op, all_ops, elementwise_ops, launches, ops, product_ops, step
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DTensor

import swiglu
from swiglu import Activation, flex

from .harness import (
    S0,
    S1,
    S2,
    P,
    R,
    assert_close,
    backends,
    halves,
    inputs_of,
    place,
    tensor_parallel,
    traffic,
    verify,
)
from .ranks import WORLD, grid, line, on_ranks

MLP = Op("mlp", None)


def paired(op, dim=0):
    """The sharding of the width that leaves each gate beside its up."""
    return halves(dim) if op.layout in ("gate_up", "up_gate") else [S0, S1, S2][dim]


@backends
@elementwise_ops
@on_ranks
def test_elementwise_in_every_placement(op, backend):
    for leading, width in (((4, 4), 16), ((3, 1), 7)):
        inputs = inputs_of(op, leading, width)
        for placements in itertools.product((R, S0, S1, S2, P), repeat=len(inputs)):
            verify(op, inputs, placements, backend)


@elementwise_ops
@on_ranks
def test_elementwise_shards_stay_where_they_are(op):
    for at, result in ((R, R), (S1, S1), (paired(op, 2), S2)):
        assert verify(op, inputs_of(op), [at, at]).placements == (result,)
        assert traffic(op, inputs_of(op), [at, at]) == ({}, {})


@backends
@product_ops
@on_ranks
def test_tensor_parallel(op, backend):
    for bias in (True, False):
        y = verify(op, inputs_of(op, bias=bias), tensor_parallel(op, column=paired(op)), backend)
        assert y.placements == (S2 if op.kind == "gate_up" else R,)


@product_ops
@on_ranks
def test_one_all_reduce_each_way(op):
    forward, backward = traffic(op, inputs_of(op), tensor_parallel(op, column=paired(op)))
    assert forward == ({} if op.kind == "gate_up" else {"all_reduce": 1})
    assert backward == {"all_reduce": 1}


@ops("mlp", "recompute", layouts=(None, "gate_up"))
@on_ranks
def test_sequence_parallel_gathers_and_scatters(op):
    placements = tensor_parallel(op, x=S1, column=paired(op))
    assert verify(op, inputs_of(op), placements).placements == (S1,)
    both = {"all_gather_into_tensor": 1, "reduce_scatter_tensor": 1}
    assert traffic(op, inputs_of(op, bias=False), placements) == (both, both)


@backends
@product_ops
@on_ranks
def test_uneven_and_empty_shards_and_halves_that_shard_0_would_part(op, backend):
    for leading, width, x in (((4, 4), 16, R), ((3, 5), 7, S1), ((1,), 1, S0), ((), 6, R), ((0, 3), 4, S1)):
        verify(op, inputs_of(op, leading, width), tensor_parallel(op, x), backend)


@product_ops
@on_ranks
def test_products_in_random_placements(op):
    inputs = inputs_of(op, (3, 4), 6)
    for _ in range(12):
        *placements, dy_at = ([R, P, S0, S1, S2][torch.randint(2 + t.ndim, ())] for t in (*inputs, inputs[0]))
        verify(op, inputs, placements, dy_at=dy_at)


@product_ops
@on_ranks
def test_sharded_tokens_and_partial_inputs_and_gradients(op):
    inputs = inputs_of(op)
    assert verify(op, inputs, tensor_parallel(op, S0, R, R)).placements == (S0,)
    assert traffic(op, inputs, tensor_parallel(op, S0, R, R))[0] == {}
    verify(op, inputs, tensor_parallel(op, P, paired(op)), dy_at=P)


@pytest.mark.parametrize("dp", [1, 2])
@all_ops
@on_ranks
def test_two_dimensional_meshes(op, dp):
    mesh = grid(dp)
    if op.kind == "swiglu":
        cases = [[at, at] for at in ((S0, paired(op, 2)), (S0, S0), (S2, S2), (P, S1))]
    else:
        cases = [
            tensor_parallel(op, (S0, R), (R, paired(op)), (R, S1), (R, R)),  # data and tensor parallel
            tensor_parallel(op, (S0, S1), (R, S0), (R, S1), (R, R)),  # and sequence parallel
            tensor_parallel(op, (R, P), (S0, S0), (S1, S1), (S0, R)),  # the width divided twice
        ]
    for placements in cases:
        verify(op, inputs_of(op), placements, mesh=mesh)
    verify(op, inputs_of(op, (3, 5), 7), cases[1], mesh=mesh)
    verify(op, inputs_of(op, (3, 5), 7), cases[2], mesh=mesh)


@ops("swiglu", "gate_up", "mlp", "recompute", layouts=(None, "gate_up", "interleaved"))
@on_ranks
def test_the_kernels_get_only_their_shard(op):
    placements = [paired(op, 2)] * 2 if op.kind == "swiglu" else tensor_parallel(op, column=paired(op))
    with launches() as started:
        verify(op, inputs_of(op, (2, len(op.kind)), 24 * WORLD), placements, "triton")
    assert {operands.y.shape[-1] for _, operands in started if operands.y is not None} == {24}


@all_ops
@on_ranks
def test_without_gradients_and_under_autocast(op):
    inputs = inputs_of(op)
    placements = [S1, S1] if op.kind == "swiglu" else tensor_parallel(op, column=paired(op))
    placed = [place(t, at).requires_grad_() for t, at in zip(inputs, placements, strict=False)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(op(*placed), op(*inputs))
    with torch.autocast("cpu", torch.bfloat16):
        got, want = op(*placed), op(*inputs)
    assert got.dtype == want.dtype
    assert_close(got, want, 0.05)
    got.sum().backward()
    assert all(t.grad.dtype == torch.float32 for t in placed)


@on_ranks
def test_transposed_shards():
    op, inputs = Op("swiglu", None), list(torch.randn(2, 4, 3, 5))
    placed = [place(t, S0).requires_grad_() for t in inputs]
    y = op(*(t.mT for t in placed)).flatten(1)  # which trusts the result's strides
    want, dy = step(lambda *args: op.exact(*(t.mT for t in args)).flatten(1), inputs)
    for got, expected in zip((y, *torch.autograd.grad(y, placed, place(dy, S0))), want, strict=True):
        assert_close(got, expected)


@backends
@ops("swiglu", "gate_up", "mlp", "recompute", layouts=(None, "interleaved"))
@on_ranks
def test_results_of_collectives_that_are_still_running(op, backend):
    def pending(t):
        result = all_reduce(t / WORLD, "sum", dist.group.WORLD)
        assert isinstance(result, AsyncCollectiveTensor)
        return result

    inputs = inputs_of(op)
    want, dy = step(op.exact, inputs)
    with torch.no_grad():
        assert_close(op(pending(inputs[0]), *inputs[1:], backend=backend), want[0])
    leaves = [pending(t).requires_grad_() for t in inputs]
    y = op(*leaves, backend=backend)
    for got, expected in zip((y, *torch.autograd.grad(y, leaves, pending(dy))), want, strict=True):
        assert_close(got, expected)
    whole = [DTensor.from_local(pending(t), line(), [R]) for t in inputs]
    assert_close(op(*whole, backend=backend), want[0])


# Every rank compiles each case twice, so without a GPU the ops take turns at the two layouts.
COMPILED = [Op("swiglu", "gate_up"), Op("gate_up", None), Op("mlp", "gate_up"), Op("recompute", None)]
if torch.cuda.is_available():
    COMPILED += [Op("swiglu", None), Op("gate_up", "gate_up"), Op("mlp", None), Op("recompute", "gate_up")]


@pytest.mark.parametrize("op", COMPILED, ids=str)
@on_ranks
def test_compiled(op):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, *args: op(*args, activation=a), backend="aot_eager", fullgraph=True)
    placements = [paired(op, 2)] * 2 if op.kind == "swiglu" else tensor_parallel(op, column=paired(op))
    for tokens, a in ((4, Activation(limit=0.5)), (6, Activation(limit=1.0))):  # the second makes both dynamic
        verify(op, inputs_of(op, (2, tokens)), placements, function=partial(compiled, a), activation=a)


@on_ranks
def test_mistakes_are_named_on_every_rank():
    inputs = inputs_of(MLP)
    placed = [place(t, at) for t, at in zip(inputs, tensor_parallel(MLP), strict=True)]
    with pytest.raises(TypeError, match="w_gate is a DTensor but x is not"):
        MLP(inputs[0], *placed[1:])
    for i in range(1, len(inputs)):
        with pytest.raises(TypeError, match=r"is a DTensor but \w+ is not"):
            MLP(*placed[:i], inputs[i], *placed[i + 1 :])
        with pytest.raises(TypeError, match=r"is a DTensor but \w+ is not"):
            MLP(*inputs[:i], placed[i], *inputs[i + 1 :])
        with pytest.raises(ValueError, match=r"is on DeviceMesh.* is on DeviceMesh"):
            MLP(*placed[:i], place(inputs[i], (R, R), grid()), *placed[i + 1 :])
    with pytest.raises(TypeError, match="up is a DTensor but gate is not"):
        swiglu.swiglu(inputs[0], placed[0])
    # Rank 0's shards of these two do match.
    with pytest.raises(ValueError, match=r"gate has shape \(8,\) but up has shape \(7,\)"):
        swiglu.swiglu(place(torch.ones(8), S0), place(torch.ones(7), S0))
    for layout in ("interleaved", None):
        op = Op("gate_up", layout)
        with pytest.raises(ValueError, match="strided shards"):
            verify(op, inputs_of(op), tensor_parallel(op, column=halves(0)))


@on_ranks
def test_flex_refuses_dtensors():
    x, w = torch.randn(4, 32), torch.randn(64, 32)
    x8, w8 = flex.quantize(x), flex.quantize(w)
    module = flex.FlexMLP.from_module(swiglu.nn.GatedMLP(32, 16))
    for call in (
        lambda: flex.quantize(place(x, S0)),
        lambda: flex.quantize(x, scale=place(torch.ones(()), R)),
        lambda: flex.swiglu(place(x, S1), layout="gate_up"),
        lambda: flex.swiglu(x, layout="gate_up", out_dtype=torch.float16, out=place(x[:, :16].half(), R)),
        lambda: flex.gate_up(x8, flex.FlexTensor(place(w8.data, R), w8.scale), layout="gate_up"),
        lambda: flex.gate_up(x8, w8, place(torch.ones(64), R), layout="gate_up"),
        lambda: module(place(x, S0)),
    ):
        with pytest.raises(TypeError, match=r"is a DTensor: pass its to_local\(\)"):
            call()
