"""The output and every gradient, against float64."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from contract.harness import ACTIVATIONS, DEVICE, LAYOUTS, frobenius, randn
from contract.harness import backends as dense_backends
from experts.harness import ON_GPU, OSS, Layer, backends, kernels_started, poisoned, with_groups

from .harness import (
    CASES,
    DENSE,
    HIDDEN,
    ROUTED,
    TOKENS,
    Dense,
    Routed,
    assert_same,
    both,
    cases,
    cast,
    every_kernel,
    every_route,
    everything,
    leaves,
    step,
    verify,
)

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@backends
@every_kernel
def test_each_backend_writes_all_that_is_read_and_repeats_its_bits(backend, case):
    t = case.inputs()
    with poisoned(integers=2**30), kernels_started() as names:
        got = verify(case, t, backend)
    assert ("triton Pack" in names) == (backend != "torch")
    is_fused = backend == "triton" or (backend == "cute" and case is not CASES["packed"])  # That one is interleaved.
    assert any(name in names for name in (f"{backend} GateUp", f"{backend} GroupedGateUp")) == is_fused
    assert_same(step(case.on(backend), t), got)


@dense_backends
def test_without_gradients(backend):
    t = DENSE.inputs()
    with torch.inference_mode():
        out = DENSE(t, backend=backend)
    assert out.is_contiguous() and frobenius(out, DENSE.exact(cast(t, F64))) < 2**-7


def subsets(*ranks):
    return [each for each in itertools.product(*[(0, rank) for rank in ranks]) if any(each)]


SUBSETS = [
    *[Dense(ranks) for ranks in subsets(16, 3, 8)],
    *[Dense(ranks, layout) for layout in LAYOUTS[1:] for ranks in subsets(16, 8)],
    *[Routed(ranks, Layer(layout)) for layout in LAYOUTS[1:] for ranks in subsets(16, 5)],
]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("case", SUBSETS, ids=lambda case: f"{getattr(case, 'layer', case).layout}{case.ranks}")
def test_every_subset_of_the_projections_in_every_layout(backend, case):
    verify(case, case.inputs(), backend)


@backends
@pytest.mark.parametrize("case", [Dense((256, 241, 1)), Routed((256, 65))], ids=["mlp", "experts"])
def test_the_least_and_the_greatest_ranks(backend, case):
    verify(case, case.inputs(), backend)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_every_activation(activation):
    for case in (Dense(activation=activation, bias=True), Routed(layer=replace(OSS, activation=activation))):
        verify(case, case.inputs((20,), 32, 48, F64, F64))


@both
@pytest.mark.parametrize(
    ("backend", "dtype", "adapters"),
    [
        *[("torch", *pair) for pair in ((F16, F32), (BF16, F16), (BF16, F64), (F32, BF16), (F64, F32), (F64, F64))],
        *[("triton", *pair) for pair in ((F16, BF16), (F32, F64))],
        *[("cute" if ON_GPU else "triton", F16, F32)],
    ],
    ids=str,
)
def test_the_adapters_have_a_dtype_of_their_own(case, backend, dtype, adapters):
    if backend == "cute" and "cute" not in backends.args[1]:
        pytest.skip("needs CuTe DSL")
    verify(case, case.inputs(dtype=dtype, adapters=adapters), backend, floor=2)


@every_route
@pytest.mark.parametrize(("given", "dtype"), [(F32, BF16), (BF16, BF16), (F32, F16)], ids=str)
def test_autocast_casts_the_base_and_changes_nothing_else(case, given, dtype):
    def under_autocast(t):
        with torch.autocast(DEVICE, dtype):
            return case(t, backend="torch")

    def cast_by_hand(t):
        return case(t | cast({k: v for k, v in t.items() if k == "x" or k[:2] == "w_"}, dtype), backend="torch")

    t = case.inputs(dtype=given)
    assert_same(step(under_autocast, t, everything(t)), step(cast_by_hand, t, everything(t)))


@every_route
def test_a_backward_under_autocast_of_a_forward_outside_it(case):
    t = case.inputs(dtype=F32)

    def enter_autocast_afterwards(t):
        out = case(t, backend="torch")
        autocast.__enter__()
        return out

    autocast, want = torch.autocast(DEVICE, BF16), step(case.exact, t)
    try:
        got = step(enter_autocast_afterwards, t)
    finally:
        autocast.__exit__(None, None, None)
    assert all(got[name].dtype == F32 and frobenius(got[name], want[name]) < 2**-6 for name in want)


def with_gaps(t):
    return t.new_full((*t.shape[:-1], 3 * t.shape[-1] + 1), torch.nan)[..., 1::3].copy_(t)


STRIDES = {
    "gaps": with_gaps,
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("backend", ["torch", "triton"])
@both
@pytest.mark.parametrize("lay_out", STRIDES.values(), ids=STRIDES)
def test_the_adapters_strides_change_no_bit(backend, case, lay_out):
    t = case.inputs()
    strided = {name: lay_out(tensor) for name, tensor in t.items() if name[0] in "AB"}
    want = step(case.on(backend), t | {name: tensor.contiguous() for name, tensor in strided.items()})
    assert_same(step(case.on(backend), t | strided), want)


@both
def test_a_gradient_lies_as_its_matrix_does(case):
    t = case.inputs()
    got = step(case.on(), t)
    assert all(got[name].stride() == t[name].stride() for name in t if name[0] in "AB")


@pytest.mark.parametrize("backend", ["torch", "triton"])
@both
def test_odd_sizes_with_gaps_in_x(backend, case):
    t = case.inputs((3, 7), 37, 21)
    verify(case, t | {"x": with_gaps(t["x"])}, backend)


@pytest.mark.parametrize("dropouts", [{}, {"gate": 1e-30}], ids=["plain", "dropout"])
def test_rows_of_x_that_are_too_far_apart_for_cublas(dropouts):
    case = Dense(dropouts=dropouts)
    t = case.inputs((2,))
    far = torch.empty(2**30 + HIDDEN, dtype=BF16, device=DEVICE).as_strided((2, HIDDEN), (2**30, 1)).copy_(t["x"])
    assert_same(step(case.on(), t | {"x": far}), step(case.on(), t))


@every_route
@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3)], ids=str)
def test_leading_dimensions(case, leading):
    t = case.inputs(leading, dtype=F64)
    rows = {name: t[name].reshape(-1, t[name].shape[-1]) for name in ("x", "index", "weights") if name in t}
    got, want = step(case.on(), t), step(case.exact, t | rows)
    assert got["out"].shape == t["x"].shape
    torch.testing.assert_close(*[{name: each.flatten() for name, each in d.items()} for d in (got, want)])


@backends
@every_route
@pytest.mark.parametrize("sizes", [((0,), 32, 16), ((2, 0), 32, 16), ((3,), 0, 16), ((3,), 32, 0)], ids=str)
def test_empty_tensors_give_zeros(backend, case, sizes):
    t = case.inputs(*sizes)
    got = step(case.on(backend), t, everything(t))
    assert all(each.shape == t.get(name, t["x"]).shape and not each.any() for name, each in got.items())


@cases("mlp", "packed", "experts", "gpt_oss", "recompute")
def test_each_gradient_alone_is_what_it_is_among_all(case):
    t = case.inputs((9,), 32, 16, F64, F64)
    want = verify(case, t, trained=everything(t))
    for name in everything(t):
        torch.testing.assert_close(step(case.on(), t, [name])[name], want[name])
        trainable = leaves(t, everything(t))
        (asked,) = torch.autograd.grad(case(trainable, backend="torch"), trainable[name], want["out"])
        torch.testing.assert_close(asked, step(case.exact, t, [name], want["out"])[name])


@backends
@both
@pytest.mark.parametrize("trained", [everything, lambda t: [n for n in t if n[0] == "B"]], ids=["base too", "only B"])
def test_with_the_base_trained_or_a_frozen(backend, case, trained):
    t = case.inputs()
    verify(case, t, backend, trained=trained(t))


@every_route
def test_a_fresh_adapter_changes_nothing_and_learns_through_b(case):
    t = case.inputs()
    t |= {name: torch.zeros_like(t[name]) for name in t if name[0] == "B"}
    got = verify(case, t)
    assert all(got[name].any() == (name[0] == "B") for name in t if name[0] in "AB")
    torch.testing.assert_close(got["out"], case(t, lora=None, backend="torch"), rtol=2**-6, atol=2**-6)


@both
@pytest.mark.parametrize("lora", [{}, {"down": None}], ids=str)
def test_no_adapter_is_the_plain_call(case, lora):
    t = case.inputs()
    assert_same(step(case.on(lora=lora), t, ["x"]), step(case.on(lora=None), t, ["x"]))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@both
def test_a_new_scale_or_new_values_take_effect_at_once(backend, case):
    t = case.inputs()
    first = case(t, backend=backend)
    for name in t:
        if name[0] == "A":
            t[name].data.mul_(2)
    halved = {name: each._replace(scale=each.scale / 2) for name, each in case.adapters(t).items()}
    assert_same(case(t, lora=halved, backend=backend), first)
    assert not torch.equal(case(t, backend=backend), first)


@every_route
def test_backward_runs_twice_and_writes_to_no_input(case):
    t = leaves(case.inputs())
    before, out = {name: tensor.detach().clone() for name, tensor in t.items()}, case(t, backend="torch")
    dy, needed = torch.randn_like(out), [tensor for tensor in t.values() if tensor.requires_grad]
    given = dy.clone()
    assert_same(*[torch.autograd.grad(out, needed, given, retain_graph=True) for _ in range(2)])
    assert_same((t, given), (before, dy))


@backends
@every_kernel
def test_a_nan_in_one_token_reaches_no_other(backend, case):
    t = case.inputs()
    clean, is_other = step(case.on(backend), t), torch.arange(TOKENS, device=DEVICE) != 3
    t["x"][3, 0] = torch.nan
    got = step(case.on(backend), t)
    assert got["out"][3].isnan().all()
    assert_same(*[[each[name][is_other] for name in ("out", "x")] for each in (got, clean)])
    if "index" in t:
        others = [e for e in range(4) if e not in t["index"][3].tolist()]
        assert_same(*[[each[name][others] for name in t if name[0] in "AB"] for each in (got, clean)])


@backends
def test_a_nan_in_one_experts_adapter_reaches_only_its_tokens(backend):
    t = ROUTED.inputs(index=with_groups([TOKENS // 2] * 4, k=2))
    clean, spared = step(ROUTED.on(backend), t), (t["index"] != 1).all(1)
    for name in ("A_gate_up", "B_gate_up", "A_down", "B_down"):
        t[name][1] = torch.nan
    got = step(ROUTED.on(backend), t)
    assert got["out"][~spared].isnan().all()
    assert_same(*[[each[name][spared] for name in ("out", "x", "weights")] for each in (got, clean)])
    assert_same(*[[each[name][[0, 2, 3]] for name in t if name[0] in "AB"] for each in (got, clean)])


@backends
@cases("experts", "gpt_oss")
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_empty_and_absent_experts_under_anomaly_detection(backend, case):
    index = torch.tensor([0, 0, 3, -1, 4, 2**40], device=DEVICE)[torch.randint(6, (TOKENS, 2))]
    t, is_absent = case.inputs(index=index), (index != 0) & (index != 3)
    t["weights"][is_absent] = torch.nan
    want = verify(case, t, backend)
    t |= {name: t[name].index_fill(0, index.new_tensor([1, 2]), torch.nan) for name in t if name[0] == "A"}
    with poisoned(integers=2**30), torch.autograd.detect_anomaly():
        got = step(case.on(backend), t)
    assert_same(got, want)
    assert not got["weights"][is_absent].any() and not any(got[name][1:3].any() for name in t if name[0] in "AB")


@pytest.fixture
def masks(monkeypatch):
    """A list that gets each mask that dropout draws, already scaled."""
    drawn, dropout = [], F.dropout

    def recorded(x, p):
        if p:
            drawn.append(dropout(torch.ones_like(x), p))
        return x * drawn[-1] if p else x

    monkeypatch.setattr(F, "dropout", recorded)
    return drawn


DROPPED = {
    "all": Dense(dropouts={"gate": 0.5, "up": 0.5, "down": 0.75}),
    "up": Dense(dropouts={"up": 0.5}),
    "up alone": Dense((0, 3, 0), dropouts={"up": 0.5}),
    "down": Dense(dropouts={"down": 0.5}),
    "packed": replace(CASES["packed"], dropouts={"gate_up": 0.5, "down": 1}),
}


@pytest.mark.parametrize(("backend", "name"), [*[("torch", name) for name in DROPPED], ("triton", "all")])
def test_dropout_gives_each_projection_a_mask_of_its_own(backend, name, masks):
    case = DROPPED[name]
    t = case.inputs()
    verify(case, t, backend, oracle=lambda t: case.exact(t, dict(zip(case.dropouts, masks, strict=True))))
    assert name != "all" or not torch.equal(masks[0], masks[1])
    for mask, p in zip(masks, case.dropouts.values(), strict=True):
        assert abs((mask == 0).float().mean() - p) < 0.1


def test_recompute_replays_the_masks_and_leaves_the_generator_as_it_would_be():
    t, results = DENSE.inputs(), []
    for recompute in (False, True):
        torch.manual_seed(5)
        results.append((step(replace(DROPPED["all"], recompute=recompute).on(), t), randn(3)))
    assert_same(*results)


def test_dropout_applies_without_gradients_too():
    case, t = Dense(dropouts=dict.fromkeys(("gate", "up", "down"), 1.0)), DENSE.inputs(dtype=F64)
    torch.testing.assert_close(case(t, backend="torch"), case(t, lora=None, backend="torch"))
