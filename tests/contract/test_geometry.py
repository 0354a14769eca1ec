"""Any shape, strides, offset and alignment."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import swiglu

from .harness import DEVICE, LAYOUTS, Op, all_ops, assert_same, backends, elementwise_ops, ops, randn, step, verify


def relaid(t, order=None, gaps=0, offset=0, every=1):
    """The same values with dimensions stored in `order` (outermost first). All the memory between them is NaN."""
    order = list(range(t.ndim)) if order is None else order
    strides, size = [0] * t.ndim, every
    for dim in reversed(order):
        strides[dim] = size
        size = size * t.shape[dim] + gaps
    storage = torch.full((offset + size,), torch.nan, dtype=t.dtype, device=t.device)
    return storage.as_strided(t.shape, strides, offset).copy_(t)


STORAGE = {
    "gaps": lambda t: relaid(t, gaps=32),
    "odd_gaps": lambda t: relaid(t, gaps=3),
    "offset_1": lambda t: relaid(t, offset=1),
    "transposed": lambda t: relaid(t, order=list(reversed(range(t.ndim)))),
    "every_other": lambda t: relaid(t, every=2),
}


@backends
@all_ops
@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_leading_dimensions(backend, op, leading):
    y, *gradients = verify(op, op.inputs(leading), backend=backend)
    if 0 in leading:
        assert y.numel() == 0
        assert not any(g.any() for g in gradients)


@backends
@elementwise_ops
@pytest.mark.parametrize("width", [0, 1, 77, 352, 3420])
def test_widths(backend, op, width):
    verify(op, op.inputs((2,), width), backend=backend)


@backends
@ops("swiglu", layouts=LAYOUTS if DEVICE == "cuda" else ("up_gate",))
def test_a_width_beyond_sixteen_bits(backend, op):
    """The interpreters take seconds for each layout, so without a GPU there is only one."""
    verify(op, op.inputs((2,), 65537), backend=backend)


@backends
@ops("gate_up", "mlp", "recompute", layouts=(None, "up_gate", "interleaved"))
@pytest.mark.parametrize(
    ("tokens", "width", "hidden"), [(3, 0, 8), (3, 8, 0), (9, 1, 40), (9, 40, 1), (9, 77, 35), (70, 132, 72)]
)
def test_product_widths(backend, op, tokens, width, hidden):
    # The gradient of a one-element bias is a single sum that may cancel, so its relative error says nothing.
    verify(op, op.inputs((tokens,), width, hidden, bias=min(width, hidden) != 1), backend=backend, floor=2)


@backends
def test_interleaved_rows_two_apart_are_not_mistaken_for_pairs(backend):
    verify(Op("swiglu", "interleaved"), [randn(2, 32)[:, ::2].T], backend=backend)


@backends
def test_scalars(backend):
    verify(Op("swiglu", None), [randn(), randn()], backend=backend)


@backends
@all_ops
@pytest.mark.parametrize("storage", STORAGE)
def test_strides(backend, op, storage):
    inputs = op.inputs((2, 10), 64)
    dy = STORAGE[storage](torch.randn_like(op.exact(*inputs)))
    verify(op, [STORAGE[storage](t) for t in inputs], backend=backend, dy=dy)


@backends
@ops("swiglu", "gate_up", layouts=(None,))
@pytest.mark.parametrize("storage", STORAGE)
def test_gate_and_up_stored_differently(backend, op, storage):
    *rest, up = op.inputs((20,), 64, bias=False)
    verify(op, [*rest, STORAGE[storage](up)], backend=backend)


@backends
@all_ops
def test_broadcast_tensors(backend, op):
    first, *rest = op.inputs((20,), 64)
    dy = randn().expand(op.exact(first, *rest).shape)  # what .sum() hands back
    verify(op, [first[:1].expand_as(first), *rest], backend=backend, dy=dy)


@backends
@settings(max_examples=20)
@given(data=st.data(), layout=st.sampled_from(LAYOUTS), shape=st.lists(st.sampled_from([1, 2, 3, 8, 12]), max_size=3))
def test_any_storage(backend, data, layout, shape):
    def scramble(t):
        order, small = st.permutations(range(t.ndim)), st.sampled_from([0, 1, 4, 8])
        return relaid(t, data.draw(order), data.draw(small), data.draw(small), data.draw(st.sampled_from([1, 1, 2])))

    op = Op("swiglu", layout)
    inputs = op.inputs(shape, data.draw(st.sampled_from([1, 6, 16])))
    dy = scramble(torch.randn_like(op.exact(*inputs)))
    verify(op, [scramble(t) for t in inputs], backend=backend, dy=dy)


@backends
@all_ops
def test_a_repeated_call_reads_its_own_tensors(backend, op):
    """Launch plans are cached: same shapes and strides must not mean same addresses, order or alignment."""
    for offset in (0, 0, 1, 1, 8):
        verify(op, [relaid(t, offset=offset) for t in op.inputs((20,))], backend=backend)


@backends
@pytest.mark.parametrize("tokens", [4, 140])
def test_separate_weights_in_either_order_or_the_same(backend, tokens):
    x, weights = randn(tokens, 64), randn(3, 72, 64, scale=0.1)
    for gate, up in ((0, 1), (0, 2), (2, 0), (2, 1), (1, 1)):
        verify(Op("gate_up", None), [x, weights[gate], weights[up]], backend=backend)


@pytest.mark.xdist_group("large")
@backends
@ops("swiglu", "gate_up", "mlp", "recompute", layouts=(None, "interleaved"))
@pytest.mark.parametrize("stride", [2**30, 2**31 + 8])
def test_offsets_beyond_32_bits(backend, op, stride):
    first, *rest = op.inputs((3,), 16)
    far = torch.empty(2 * stride + 64, dtype=first.dtype, device=DEVICE)  # on the CPU, untouched pages cost nothing
    far = far.as_strided(first.shape, (stride, 1)).copy_(first)
    # The oracle and eager torch get the compact copy, because cuBLAS itself faults on such strides.
    got, dy = step(lambda *args: op(*args, backend=backend), [far, *rest])
    torch.testing.assert_close(got, verify(op, [first, *rest], backend=backend, dy=dy), rtol=2**-6, atol=2**-6)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@ops("swiglu", "gate_up", layouts=(None, "gate_up", "interleaved"))
def test_more_than_two_billion_elements(op):
    tokens, width = 2**19 + 1, 4096  # 2³¹ + 4096 elements of y
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    small = op.inputs((3,), width, 64, bias=False)
    count, picks = len(small) if op.kind == "swiglu" else 1, [0, tokens // 2, tokens - 1]
    large = [t.new_zeros(tokens, t.shape[1]) for t in small[:count]]
    dy = small[0].new_zeros(tokens, width)
    for big, t in zip([*large, dy], [*small[:count], randn(3, width)], strict=True):
        big[picks] = t
    got = step(lambda *args: op(*args, *small[count:], backend="triton"), large, dy)[0]
    got = [t[picks] for t in got]
    want = step(lambda *args: op(*args, *small[count:], backend="triton"), small[:count], dy[picks])[0]
    del large, big, dy
    torch.cuda.empty_cache()
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)


@backends
def test_lazy_tensors_are_read_as_their_values(backend):
    z = torch.randn(4, 8, dtype=torch.complex64, device=DEVICE)
    negated, up = z.conj().imag, z.real  # the sign is a flag, and is not in memory
    assert_same([swiglu.swiglu(negated, up, backend=backend)], [swiglu.swiglu(-z.imag, up, backend=backend)])
    gate = up.clone().requires_grad_()
    swiglu.swiglu(
        gate, up, backend=backend
    ).sgn().sum().backward()  # sgn's gradient is zeros with no memory behind them
    assert not gate.grad.any()
