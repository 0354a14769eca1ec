"""The default route on a Hopper, through the public functions: CuTe's kernels, alone and overlapping by PDL."""

import pytest
import torch
import torch.nn.functional as F
from contract import sanitizer
from contract.harness import assert_same_in_a_graph, launches

from swiglu.kernels import backends

from .harness import ON_GPU, Call, formats

IS_DEFAULT = ON_GPU and "cute" in backends.defaults(torch.device("cuda"), torch.bfloat16)
pytestmark = pytest.mark.skipif(not IS_DEFAULT, reason="needs a Hopper and CuTe DSL")
GEMMS = ("GateUp", "Linear", "DownBackward", "DecodeExperts")


@pytest.mark.parametrize(
    ("kind", "layout", "tokens", "adapted"),
    [
        ("mlp", None, 1, ()),
        ("mlp", "gate_up", 50, ("gate_up", "down")),
        ("mlp", None, 700, ("gate", "up", "down")),
        ("experts", "interleaved", 1, ()),
        ("experts", "gate_up", 30, ()),
        ("experts", "interleaved", 900, ("gate_up", "down")),
    ],
    ids=str,
)
@formats
def test_every_gemm_of_a_step_is_cutes(kind, layout, tokens, adapted, format):
    with launches() as started:
        Call(kind, layout, (tokens,), adapted=adapted, experts=8, format=format).verify(None)
    modules = {type(launcher).__module__ for launcher, t in started if type(t).__name__.endswith(GEMMS)}
    assert {module.split(".")[2] for module in modules} == {"cute"}


@pytest.mark.parametrize("tokens", [1, 9, 200])
@pytest.mark.parametrize("kind", ["mlp", "experts"])
@torch.no_grad()
def test_layers_that_overlap_by_pdl_give_what_they_give_one_at_a_time(kind, tokens):
    """Each layer has its own weights and routing, reads the one before, and reuses its freed buffers."""
    layers = [Call(kind, "gate_up", (tokens,), experts=8, hidden=1024, width=1024, out=1024) for _ in range(4)]

    def chain(pause):
        outputs = [layers[0].inputs[0]]
        for layer in layers * 6:
            outputs.append(layer(outputs[-1], *layer.inputs[1:]))
            pause()
            if len(outputs) % 3 == 0:  # This puts one of torch's kernels in the chain.
                outputs[-1] = F.normalize(outputs[-1]) * 32
        return outputs

    assert_same_in_a_graph(chain)


@pytest.mark.parametrize(("backend", "tool"), [*(("cute", tool) for tool in sanitizer.TOOLS), ("triton", "memcheck")])
@pytest.mark.parametrize("kind", ["mlp", "experts"])
@formats
def test_the_sanitizer_finds_nothing(backend, tool, kind, format):
    """racecheck reports dgrad's `cp.async` of scales, in which the simulator finds no race.

    One lane releases a stage for its whole warp, after a `sync_warp`. If all lanes arrive, racecheck is silent.
    """
    excused = "dgrad" if tool == "racecheck" else None
    assert "4 calls are finite" in sanitizer.output_of(tool, "mxfp4.ragged", backend, format, kind, excused=excused)
