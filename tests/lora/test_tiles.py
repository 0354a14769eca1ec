"""Every tile of the dense GEMMs and every table of grouped ones with an adapter, on shapes with ragged edges."""

import itertools
from dataclasses import replace

import pytest
import torch
from contract.harness import DEVICE, launches
from experts.harness import BACKEND_NAMES, ON_GPU, gemms_in, kernels_started, with_groups

from swiglu.kernels import backends, costs, plans
from swiglu.kernels.triton.gemm import tiles
from swiglu.kernels.triton.launch import is_hopper

from .harness import CASES, Dense, Routed, verify

# An adapter's step takes 16, 32 or 64 terms, whichever is the most that divides its rank. These take one or several.
ADAPTED = Dense((16, 16, 16)), Dense((40, 64), "interleaved"), Dense((64, 64, 96)), Dense((16, 32), "up_gate")
TRITON = [*tiles.DECODE, *tiles.GATE_UP, tiles.POINTERS, tiles.FLOAT32]
CUTE = []
if "cute" in backends.defaults(torch.device(DEVICE), torch.bfloat16):
    from swiglu.kernels.cute.gemm import tiles as cute_tiles

    CUTE = [("GateUp", tile) for tile in cute_tiles.GATE_UP]
    CUTE += [("DownBackward", tile) for tile in cute_tiles.DOWN_BACKWARD]


@pytest.fixture(autouse=True)
def three_sms(monkeypatch):
    """A persistent kernel's blocks then have several tiles each, so an adapter's steps follow an epilogue."""
    monkeypatch.setattr(costs, "sm_count", lambda device: 3)
    plans.clear()
    yield
    plans.clear()


def with_cases(table):
    return [pytest.param(each, case, id=str(each)) for each, case in zip(table, itertools.cycle(ADAPTED))]


@pytest.mark.parametrize(("tile", "case"), with_cases(TRITON))
def test_tritons_tiles(tile, case, monkeypatch):
    if tile.loader == "tma" and not is_hopper(torch.device(DEVICE)):
        pytest.skip("TMA needs a Hopper")
    monkeypatch.setattr(tiles, "gate_up", lambda *args: tile)
    dtype = torch.float32 if tile == tiles.FLOAT32 else torch.bfloat16
    t = case.inputs(((4 if ON_GPU else 1) * tile.m + 3,), 2 * tile.k + 16, tile.n + 16, dtype)
    with kernels_started() as names:
        verify(case, t, "triton")
    assert "triton GateUp" in names and (tile.loader != "tma" or "triton DownBackward" in names)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "case"), with_cases(CUTE))
def test_cutes_tiles(kernel, case):
    record, tile = kernel
    if record == "GateUp" and case.layout == "interleaved":  # TMA cannot load every other column of a factor.
        case = replace(case, layout="gate_up")
    with costs.forced(tile), launches() as started:
        for tokens, hidden, width in ((67, 16, 48), (128 * 9 + 3, 64 * 9 + 16, 304)):
            verify(case, case.inputs((tokens,), hidden, width), "cute")
    adapted = [launcher for launcher, t in started if type(t).__name__ == record and t.u is not None]
    assert [launcher.variant.config.tile for launcher in adapted] == [tile, tile]


def test_groups_of_several_tiles_beside_an_empty_one():
    case, index = Routed((16, 80)), with_groups([259, 0, 1, 130], k=2)
    verify(case, case.inputs(index.shape[:1], 72, 40, index=index), "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [name for name in BACKEND_NAMES if name != "torch"])
@pytest.mark.parametrize("case", [Routed((16, 64)), CASES["gpt_oss"]], ids=["plain", "gpt_oss"])
@pytest.mark.parametrize("sizes", [[70, 0, 5, 1], [601, 0, 70, 1], [2350, 0, 70, 1]], ids=["small", "medium", "large"])
def test_each_table_of_grouped_tiles(backend, case, sizes):
    index = with_groups(sizes, k=2)
    with gemms_in(backend, adapted=True):
        verify(case, case.inputs(index.shape[:1], 376, 280, index=index), backend)
