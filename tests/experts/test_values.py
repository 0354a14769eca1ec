"""Results and gradients against float64, on every backend, for every kind of routing and of shape."""

import itertools

import pytest
import torch
from contract.harness import ACTIVATIONS, DEVICE, LAYOUTS, assert_same, leaves, randn, step

import swiglu
from swiglu.kernels import torch_grouped
from swiglu.kernels.grouped import TILE_ROWS, Routing

from .harness import (
    HIDDEN,
    NAMES,
    ON_GPU,
    OSS,
    QWEN,
    WIDTH,
    Layer,
    backends,
    gemms_in,
    layers,
    poisoned,
    uneven,
    verify,
    with_groups,
)


@pytest.fixture(autouse=True)
def poison():
    # On a GPU, a wild read would also fail the tests that follow. test_gpu.py tries that in a process of its own.
    with poisoned(integers=0 if ON_GPU else 2**30):
        yield


ROUTINGS = {  # Each gives an index, and the number of experts.
    "uneven": lambda: (uneven(300 if ON_GPU else 40, 2, 5), 5),
    "around a tile": lambda: (with_groups([1, 63, 0, 64, 65, 127, 128, 129, 0], k=3), 9),
    "one expert has all": lambda: (torch.full((TILE_ROWS // 2 + 11, 2), 2, device=DEVICE), 4),
    "repeats": lambda: (torch.randint(2, (21, 5), device=DEVICE), 2),
    "a single expert": lambda: (torch.zeros(19, 1, dtype=torch.int32, device=DEVICE), 1),
}
if ON_GPU:
    ROUTINGS["around larger tiles"] = lambda: (
        with_groups([191, 192, 193, 255, 256, 257, 0, 383, 385, 513, 7], k=3),
        11,
    )
routings = pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)


@backends
@layers
@routings
def test_routings(backend, layer, routing):
    index, experts = routing()
    with gemms_in(backend):
        _, _, _, *gradients = verify(layer, index, layer.inputs(index, experts), backend)
    unused = [e for e in range(experts) if not (index == e).any()]
    assert not any(gradient[unused].any() for gradient in gradients)


@routings
def test_the_torch_backend_as_it_runs_on_a_device(routing, monkeypatch):
    monkeypatch.setattr(torch_grouped, "knows_sizes", lambda offsets: False)
    index, experts = routing()
    index[::7] = -1
    verify(OSS, index, OSS.inputs(index, experts), "torch")


@backends
def test_the_error_is_no_more_than_eagers_with_no_allowance_for_chance(backend):
    index = uneven(96, 2, 3)
    for layer in (QWEN, OSS):
        verify(layer, index, layer.inputs(index, 3, max(HIDDEN, 128), max(WIDTH, 64)), backend, floor=0)


@backends
@pytest.mark.parametrize(("activation", "layout"), list(zip(ACTIVATIONS, itertools.cycle(LAYOUTS[:0:-1]))))
def test_activations_and_layouts(backend, activation, layout):
    layer, index = Layer(layout, ACTIVATIONS[activation]), uneven(70 if ON_GPU else 20, 2, 2)
    with gemms_in(backend):
        verify(layer, index, layer.inputs(index, 2, dtype=torch.float16), backend)


@backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_dtypes(backend, dtype):
    index = uneven(70 if ON_GPU else 20, 2, 2)
    verify(OSS, index, OSS.inputs(index, 2, dtype=dtype), backend)


def test_float64_passes_gradcheck():
    layer, index = Layer("up_gate", bias=True), torch.tensor([[0, 2], [2, 2], [-1, 0]], device=DEVICE)
    assert torch.autograd.gradcheck(layer.on(index), leaves(layer.inputs(index, 3, 3, 2, torch.float64)))


@backends
@layers
@pytest.mark.parametrize(("hidden", "width", "out"), [(1, 1, 1), (37, 77, 21), (72, 136, 40), *[(8, 8, 8)] * ON_GPU])
def test_odd_shapes(backend, layer, hidden, width, out):
    index = uneven(150 if ON_GPU else 20, 2, 2)
    skinny = ["GroupedWgrad"] if width <= 64 else []  # CuTe leaves these to Triton, and takes whole 16-byte units.
    with gemms_in("triton" if backend == "cute" and hidden % 8 else backend, but=skinny):
        verify(layer, index, layer.inputs(index, 2, hidden, width, out=out), backend, floor=4 if hidden <= 8 else 1)


@backends
@layers
@pytest.mark.parametrize("tokens", range(1, 9) if ON_GPU else (1, 3, 8))
def test_a_few_tokens_in_the_grouped_gemms(backend, layer, tokens):
    index = uneven(tokens, 2, 6)
    index[2:, 0], index[4:, 1] = index[2:, 1], -1
    with gemms_in(backend):
        verify(layer, index, layer.inputs(index, 6), backend, gradients=ON_GPU or tokens == 1)


@backends
@layers
@pytest.mark.parametrize("tokens", [2, 40])
def test_absent_experts_add_nothing_whatever_their_weights_are(backend, layer, tokens):
    index = uneven(tokens, 3, 3)
    absent = torch.tensor([-1, 3, 2**32 + 1, -(2**63), 2**63 - 1, 2**31], device=DEVICE)  # 2³² + 1 is 1 in 32 bits.
    index[0], index[1::2, 1] = absent[:3], absent.repeat(tokens)[3 : 3 + tokens // 2]
    inputs, is_absent = layer.inputs(index, 3), (index < 0) | (index >= 3)
    inputs[1][is_absent] = torch.nan
    out, dx, d_weights, *_ = verify(layer, index, inputs, backend)
    assert not (out[0].any() or dx[0].any() or d_weights[is_absent].any())


@backends
@layers
def test_no_expert_is_present(backend, layer):
    index = torch.full((20, 2), 2, dtype=torch.int32, device=DEVICE)
    with gemms_in(backend):
        assert not any(t.any() for t in verify(layer, index, layer.inputs(index, 2), backend))


@backends
@layers
@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("where", ["expert", "token"])
def test_a_nan_reaches_only_what_it_belongs_to(backend, layer, tokens, where):
    index = torch.tensor([[0, 1], [2, 3], [0, 3]], device=DEVICE).repeat(14, 1)[:tokens]
    inputs = layer.inputs(index, 4)
    clean, dy = step(layer.on(index, backend), inputs)
    is_hit = index[:, 1] == 1 if where == "expert" else torch.arange(tokens, device=DEVICE) == 0
    for t in inputs[2:] if where == "expert" else (inputs[0], inputs[1], dy):
        t[int(where == "expert")] = torch.nan
    got, _ = step(layer.on(index, backend), inputs, dy)
    with torch.no_grad():
        out = layer.on(index, backend)(*inputs)
    assert out[is_hit].isnan().all() and out[~is_hit].isfinite().all() and got[0][is_hit].isnan().all()
    assert_same([t[~is_hit] for t in got[:3]], [t[~is_hit] for t in clean[:3]])
    spared = [0, 2, 3] if where == "expert" else [2, 3]
    assert_same([t[spared] for t in got[3:]], [t[spared] for t in clean[3:]])


@backends
@pytest.mark.parametrize("experts", [512, 5000])
def test_many_experts(backend, experts):
    if backend == "torch" and experts > 512:
        pytest.skip("its sort is the one that serves the others here")
    index = uneven(400, 8, experts) if ON_GPU else torch.tensor([[0, experts - 1], [300, 0], [experts, 17]])
    inputs = QWEN.inputs(index, experts, *((64, 64) if ON_GPU else (8, 8)))
    # An interpreter would take seconds over so many gradients of weights.
    verify(QWEN, index, inputs, backend, gradients=ON_GPU or backend == "torch")


@backends
@pytest.mark.parametrize("empty", ["tokens", "k", "hidden", "width", "out"])
def test_empty_dimensions(backend, empty):
    sizes = {"tokens": 5, "k": 2, "hidden": HIDDEN, "width": WIDTH, "out": HIDDEN} | {empty: 0}
    index = uneven(sizes.pop("tokens"), sizes.pop("k"), 2)
    verify(OSS, index, OSS.inputs(index, 2, **sizes), backend)


@backends
def test_no_experts(backend):
    index = torch.zeros(3, 2, dtype=torch.int64, device=DEVICE)
    inputs = OSS.inputs(index, 0)
    got, _ = step(OSS.on(index, backend), inputs)
    assert_same(got, [torch.zeros_like(t) for t in (inputs[0], *inputs)])


def strided(t):
    """The same values, starting off a 16-byte boundary, with a gap after every element."""
    return t.new_empty(*t.shape, 2)[..., 1].copy_(t)


@backends
@pytest.mark.parametrize("leading", [(), (3, 7)])
def test_any_leading_dimensions_and_strides(backend, leading):
    index = torch.randint(3, (*leading, 2), dtype=torch.int32, device=DEVICE)
    inputs = [strided(t) for t in OSS.inputs(index, 3)]
    dy = strided(randn(*leading, HIDDEN))
    # The oracle flattens the leading dimensions, so it needs at least one.
    function = lambda x, weights, *rest: OSS(x[0], strided(index), weights[0], *rest, backend=backend)[None]  # noqa: E731
    verify(OSS, index[None], [inputs[0][None], inputs[1][None], *inputs[2:]], function=function, dy=dy[None])


@backends
def test_expanded_operands_and_gradients(backend):
    index = torch.tensor([2, 0], device=DEVICE).expand(20, 2)
    inputs = [t[:1].expand_as(t) for t in OSS.inputs(index, 3)]
    verify(OSS, index, inputs, backend, dy=randn(1, 1).expand(20, HIDDEN))


@backends
@layers
def test_the_same_bits_every_time_and_inputs_are_left_alone(backend, layer):
    index = uneven(2000 if ON_GPU else 20, 3, 4)
    inputs = leaves(layer.inputs(index, 4))
    before = [t.clone() for t in (index, *inputs)]
    want, dy = step(layer.on(index, backend), inputs)
    out = layer.on(index, backend)(*inputs)
    for _ in range(2):
        assert_same([out, *torch.autograd.grad(out, inputs, dy, retain_graph=True)], want)
    assert_same([index, *inputs], before)


@backends
@pytest.mark.parametrize("name", NAMES)
def test_each_gradient_alone(backend, name):
    index, position = uneven(20, 2, 2), NAMES.index(name)
    index[3] = -1
    inputs = OSS.inputs(index, 2)
    want, dy = step(OSS.exact(index), [t.double() for t in inputs])
    (got,) = torch.autograd.grad(
        OSS.on(index, backend)(*inputs[:position], inputs[position].requires_grad_(), *inputs[position + 1 :]),
        inputs[position],
        dy.bfloat16(),
    )
    assert (got - want[1 + position]).norm() < 2**-6 * want[1 + position].norm()


@backends
def test_the_sort(backend):
    index = with_groups([0, TILE_ROWS + 1, 3, 0, TILE_ROWS, 0], k=7)
    a, b, c, count = TILE_ROWS + 1, TILE_ROWS + 4, 2 * TILE_ROWS + 4, index.numel()  # The groups end at a, b and c.
    routing = Routing.of(torch.ops.swiglu.experts_sort(index, 6, backend), count, 6)
    slots = [slot for e in range(6) for slot, chosen in enumerate(index.flatten().tolist()) if chosen == e]
    assert routing.offsets[:7].tolist() == [0, 0, a, b, b, c, c]
    assert routing.tile_count[0] == 4
    assert routing.tiles[:16].view(4, 4).tolist() == [[1, 0, 0, a], [1, 0, 0, a], [2, 2, a, b], [4, 3, b, c]]
    assert routing.slots[:c].tolist() == slots
    assert routing.tokens[:c].tolist() == [slot // 7 for slot in slots]
    assert routing.rows[:count].tolist() == [slots.index(slot) if slot in slots else -1 for slot in range(count)]


@layers
def test_the_reference(layer):
    index = torch.randint(-1, 5, (2, 9, 3), device=DEVICE)
    inputs = layer.inputs(index, 4, dtype=torch.float32)
    inputs[1][(index < 0) | (index == 4)] = torch.nan
    verify(layer, index, inputs, function=lambda x, *rest: layer(x, index, *rest, function=swiglu.reference.experts))
