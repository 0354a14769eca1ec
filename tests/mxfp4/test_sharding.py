"""DTensors are refused, since a shard could cut a block in two."""

import pytest
import torch
from distributed.harness import S0, R, place
from distributed.ranks import on_ranks

import swiglu
from swiglu import MXFP4


@on_ranks
def test_dtensors_are_refused():
    x, w = torch.randn(4, 32), MXFP4.quantize(torch.randn(32, 32))
    placed = MXFP4(*(place(t, R) for t in w))
    for tokens, weight in ((place(x, S0), w), (x, placed), (place(x, S0), placed)):
        with pytest.raises(TypeError, match="MXFP4 weights do not work with DTensors"):
            swiglu.mlp(tokens, weight, weight, weight)
