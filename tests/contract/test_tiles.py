"""Every tile in the Triton backend's tables, whether or not the cost model would pick it at a test's size."""

import pytest
import torch

from swiglu.kernels import costs, plans
from swiglu.kernels.triton.gemm import tiles
from swiglu.kernels.triton.launch import is_hopper

from .harness import DEVICE, GPT_OSS, launches, ops, verify

TILES = [*tiles.DECODE, *tiles.GATE_UP, tiles.POINTERS, tiles.FLOAT32]
hopper = pytest.mark.skipif(not is_hopper(torch.device(DEVICE)), reason="TMA needs a Hopper")


@pytest.fixture(autouse=True)
def fresh_plans():
    plans.clear()
    yield
    plans.clear()


@ops("gate_up")
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
def test_every_tile(op, tile, monkeypatch):
    if tile.loader == "tma" and not is_hopper(torch.device(DEVICE)):
        pytest.skip("TMA needs a Hopper")
    monkeypatch.setattr(tiles, "gate_up", lambda *args: tile)
    dtype = torch.float32 if tile == tiles.FLOAT32 else torch.bfloat16
    inputs = op.inputs((tile.m + 3,), tile.n + 16, 2 * tile.k + 16, dtype)  # Every side ends in a part of a tile.
    y = verify(op, inputs, activation=GPT_OSS, backend="triton")[0]
    want = op.exact(*(t.double() for t in inputs), activation=GPT_OSS)
    # Element by element too, which a few wrong columns cannot hide from, and without the stores of h.
    for got in (y, op(*inputs, activation=GPT_OSS, backend="triton")):
        torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=1e-4)


@ops("gate_up", layouts=(None,))
def test_a_program_computes_many_tiles_in_several_groups(op, monkeypatch):
    monkeypatch.setattr(costs, "sm_count", lambda device: 5)
    verify(op, op.inputs((128 * 17 + 9,), 136, 64), backend="triton", floor=0)


@hopper
@ops("mlp", "recompute")
def test_the_fused_backward_runs_and_covers_ragged_tiles(op, monkeypatch):
    monkeypatch.setattr(costs, "sm_count", lambda device: 3)
    with launches() as started:
        verify(op, op.inputs((2, 131), 256 + 80, 136), activation=GPT_OSS, backend="triton", floor=0)
    assert [launcher.kernel.__name__ for launcher, _ in started] == ["swiglu_gate_up", "swiglu_down_backward"]
