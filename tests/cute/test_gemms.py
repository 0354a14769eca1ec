"""Every tile of the Hopper GEMMs, whether or not the cost model would pick it at a test's size."""

import contextlib

import pytest
import torch
from contract import sanitizer
from contract.harness import GPT_OSS, Op, launches, leaves, ops, verify
from flex.harness import E4M3, E5M2, assert_quantised, layouts
from flex.test_functions import Call

from swiglu import flex
from swiglu.kernels import backends, costs

if not torch.cuda.is_available() or "cute" not in backends.defaults(torch.device("cuda"), torch.bfloat16):
    pytest.skip("needs a Hopper and CuTe DSL", allow_module_level=True)

from swiglu.kernels.cute.gemm import tiles

# Less than one tile each way, and then several laps of the ring and several groups, with an overlap at each edge.
SHAPES = ((67, 48, 16), (128 * 9 + 3, 304, 64 * 9 + 16))


@pytest.fixture
def only(monkeypatch):
    """Makes GEMMs take this tile, on three SMs. Returns a function that counts its launches so far."""
    monkeypatch.setattr(costs, "sm_count", lambda device: 3)
    with contextlib.ExitStack() as stack:

        def force(record, tile):
            stack.enter_context(costs.forced(tile))
            started = stack.enter_context(launches())
            return lambda: sum(type(t).__name__ == record and each.variant.config.tile == tile for each, t in started)

        yield force


@ops("gate_up")
@pytest.mark.parametrize("tile", tiles.GATE_UP, ids=str)
def test_gate_up(op, tile, only):
    count = only("GateUp", tile)
    for tokens, width, hidden in SHAPES:
        inputs = op.inputs((tokens,), width, hidden)
        y = verify(op, inputs, activation=GPT_OSS, backend="cute")[0]
        want = op.exact(*(t.double() for t in inputs), activation=GPT_OSS)
        # Element by element too, which a few wrong columns cannot hide from, and without the stores of h.
        for got in (y, op(*inputs, activation=GPT_OSS, backend="cute")):
            torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=1e-4)
    assert count() == 2 * len(SHAPES)


@ops("mlp", "recompute", layouts=(None, "up_gate", "interleaved"))  # recompute writes the gradients over h
@pytest.mark.parametrize("tile", tiles.DOWN_BACKWARD, ids=str)
def test_down_backward(op, tile, only):
    count = only("DownBackward", tile)
    for tokens, width, hidden in SHAPES:
        verify(op, op.inputs((tokens,), width, hidden), backend="cute", floor=0.25)
    assert count() == len(SHAPES)


@layouts
@pytest.mark.parametrize("tile", tiles.GATE_UP_FP8, ids=str)
@pytest.mark.parametrize(("per_row", "dtype", "out"), [(False, E4M3, E4M3), (True, E5M2, torch.float16)], ids=str)
def test_gate_up_in_fp8(layout, tile, per_row, dtype, out, only):
    count = only("GateUp", tile)
    for tokens, width, hidden in SHAPES:
        call = Call("gate_up", (tokens,), width, hidden, layout, per_row, bias=per_row, dtype=dtype)
        result = call(activation=GPT_OSS, expected_scale=0.005, out_dtype=out, backend="cute")
        assert_quantised(result, call.y(GPT_OSS), call.error)
    assert count() == len(SHAPES)


def test_a_flex_call_that_it_has_no_kernel_for_is_refused():
    with pytest.raises(RuntimeError, match="decode kernel is faster"):
        Call("gate_up")(expected_scale=1.0, backend="cute")
    odd = torch.empty(140, 224, dtype=torch.float16, device="cuda")[:, :203]  # TMA would write past each row's end.
    with pytest.raises(RuntimeError, match="aligned rows"):
        Call("gate_up", (140,), 203)(expected_scale=1.0, out_dtype=odd.dtype, out=odd, backend="cute")
    with pytest.raises(RuntimeError, match="no such kernel"):
        flex.swiglu(torch.ones(4, device="cuda"), layout="gate_up", backend="cute")


def test_the_default_takes_its_kernels_for_many_tokens_and_tritons_for_few():
    def kernels(tokens):
        op = Op("mlp", None)
        inputs = leaves(op.inputs((tokens,), 4864, 896, bias=False))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            op(*inputs).sum().backward()
            torch.cuda.synchronize()
        return [event.name for event in profile.events() if event.name.startswith("swiglu_")]

    assert kernels(4096) == ["swiglu_cute_gate_up_0", "swiglu_cute_down_backward_0"]
    assert kernels(1)[0] == "swiglu_gate_up_decode"


@pytest.mark.parametrize("tool", sanitizer.TOOLS)
def test_the_sanitizer_finds_nothing(tool):
    gemms = len(tiles.GATE_UP) + len(tiles.DOWN_BACKWARD) + len(tiles.GATE_UP_FP8) + 4  # Four have an adapter.
    assert f"{6 + 2 * gemms} launches" in sanitizer.output_of(tool, "cute.ragged")
