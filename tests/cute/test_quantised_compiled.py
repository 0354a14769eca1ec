"""What the GEMMs on quantised weights compile to, with no GPU. Decoding takes registers that wgmma also needs."""

import pytest

pytest.importorskip("cutlass")

from cute import quantised
from cute.quantised import FP8, MXFP4, Case, Gated, Projection
from cute.test_compiled import assert_overlapped, report
from cute.test_decoder import Backward
from swiglu.kernels import grouped
from swiglu.kernels.cute.gemm import down_backward, tiles
from swiglu.kernels.cute.weight_only import planners
from swiglu.kernels.cute.weight_only import tiles as weight_only_tiles
from swiglu.kernels.cute.weight_only.tiles import DENSE, GROUPED, LONG
from swiglu.kernels.interface import DownBackward, GateUp, Linear

pytestmark = quantised.needs_hopper
SAVING = Case(MXFP4, "", "both", rank=16, layout="interleaved", saves=True)


def gate_up(case, *experts):
    x, y = quantised.strided(case, 4, 64), quantised.poisoned(case.dtype, 4, 8)
    h = quantised.poisoned_pair(case, 4, 8) if case.saves else (None, None)
    fields = dict(x=x, y=y, h_gate=h[0], h_up=h[1], **Gated(case, (*experts, 8, 64), 4).fields)
    if not experts:
        return planners.plan_gate_up(GateUp(**fields), case.options)
    r, _ = quantised.routed([1] + [0] * (experts[0] - 1))
    tables = {name: getattr(r, name) for name in ("offsets", "tile_count", "tiles", "tokens")}
    return planners.plan_grouped_gate_up(grouped.GroupedGateUp(**fields, **tables), case.options).gemm


def grouped_gate_up(case):
    return gate_up(case, 2)


def dgrad(case):
    p, out = Projection(case, (64, 64), 4, transposed=True), quantised.poisoned(case.dtype, 4, 64)
    return planners.plan_linear(Linear(quantised.strided(case, 4, 64), p.w, p.scale, None, out, p.u, p.factor, out))


# These are the tiles that leave the fewest registers, each with the most that it can be asked to do.
@pytest.mark.parametrize(
    "plan, case, tile",
    [
        (gate_up, SAVING, DENSE[1]),
        (gate_up, SAVING, DENSE[-1]),
        (gate_up, Case(FP8, "", "both", rank=16), max(LONG, key=lambda tile: tile.tokens[0] * tile.warpgroups)),
        (grouped_gate_up, SAVING, max(GROUPED.values())._replace(tokens=(128,))),
        (dgrad, Case(MXFP4, "", rank=16), DENSE[-1]),
        (dgrad, Case(FP8, "", rank=16), max(LONG)),
    ],
    ids=lambda each: getattr(each, "__name__", str(each.tokens if hasattr(each, "tokens") else each)),
)
def test_weights_are_decoded_with_no_spill_while_wgmma_runs(plan, case, tile, monkeypatch):
    monkeypatch.setattr(weight_only_tiles, "choose", lambda problem: tile)
    compiled = report(plan(case))
    # When ptxas gives up on overlapping them, it fences every wgmma, and not only each part's first.
    fences, has_wgmma = compiled.count(r"WARPGROUP\.ARRIVE", code="sass"), tile.tokens[0] > weight_only_tiles.FEW_TOKENS
    assert has_wgmma <= 2 * fences <= compiled.count(rf"HGMMA\.64x{tile.tokens[0]}x", code="sass")


@pytest.mark.parametrize("format, rank, tile", list(zip((MXFP4, FP8), (0, 16), tiles.QUANTIZED, strict=True)), ids=str)
def test_down_backward_leaves_the_decoder_its_registers(format, rank, tile, monkeypatch):
    monkeypatch.setitem(tiles.QUANTIZED, tile, 0)
    case = Case(format, tile.name, rank=rank)
    compiled = report(
        down_backward.plan_down_backward(DownBackward(**Backward(case, (64, 256), 4).fields), case.options)
    )
    assert compiled.count("setmaxnreg") >= 2 and compiled.count("LDGSTS", code="sass") > 0  # That is cp.async.
    assert_overlapped(compiled, 1, rank)
