"""`GatedMLP` under torch's engines, against a copy in one process."""

import copy

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from swiglu.distributed import MLPParallel
from swiglu.nn import GatedMLP

from .harness import S0, S1, R, assert_close, backends, collectives, operators, place, shard_of
from .ranks import WORLD, grid, line, on_ranks

recomputed = pytest.mark.parametrize("recompute", [False, True])


def models(width=16, **options):
    """Two MLPs in a row, so that a collective's result is an input, and a copy on the torch backend."""
    model = torch.nn.Sequential(*(GatedMLP(12, width, bias=True, activation="gpt_oss", **options) for _ in range(2)))
    alone = copy.deepcopy(model)
    for mlp in alone:
        mlp.backend, mlp.recompute = "torch", False
    return model, alone


def train(model, alone, batch=None, mesh=None, tolerance=2e-5, scale=1):
    """Two steps of SGD. `batch` is how the ranks share the input, and `scale` undoes an average over them."""
    mesh, batch = mesh or line(), batch or (R,)
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.02) for m in (model, alone)]
    for _ in range(2):
        x, dy = torch.randn(2, 4, 4, 12)
        mine = shard_of(x, mesh, batch).clone().requires_grad_()
        got, want = model(mine), alone(x.requires_grad_())
        got.backward(shard_of(dy, mesh, batch).to(got.dtype) * scale)
        want.backward(dy)
        assert_close(got, shard_of(want, mesh, batch), tolerance)
        assert_close(mine.grad / scale, shard_of(x.grad, mesh, batch), tolerance)
        for p, q in zip(model.parameters(), alone.parameters(), strict=True):
            assert p.grad.dtype == p.dtype
            assert_close(p.grad.full_tensor() if hasattr(p, "placements") else p.grad, q.grad, tolerance)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def fused(model):
    with operators() as names:
        model(torch.randn(4, 4, 12, requires_grad=True)).sum().backward()
    model.zero_grad()
    return names


@backends
@recomputed
@on_ranks
def test_ddp(backend, recompute):
    model, alone = models(backend=backend, recompute=recompute)
    train(DistributedDataParallel(model, gradient_as_bucket_view=True), alone, (S0,), scale=WORLD)


@backends
@recomputed
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("units", [("0", "1"), ("0.gate_proj", "0.up_proj", "0.down_proj", "1.down_proj")])
@on_ranks
def test_fsdp(backend, recompute, mixed, units):
    model, alone = models(7, backend=backend, recompute=recompute)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else MixedPrecisionPolicy()
    for name in (*units, ""):
        fully_shard(model.get_submodule(name), mesh=line(), mp_policy=policy)
    train(model, alone, (S0,), tolerance=0.05 if mixed else 2e-5, scale=WORLD)


@backends
@recomputed
@pytest.mark.parametrize(("width", "placement"), [(16, R), (7, R), (16, S1)], ids=["even", "uneven", "sequence"])
@on_ranks
def test_mlp_parallel(backend, recompute, width, placement):
    model, alone = models(width, backend=backend, recompute=recompute)
    parallelize_module(model, line(), {"*": MLPParallel(placement)})
    assert model[0].gate_proj.weight.placements == (S0,) and model[0].down_proj.weight.placements == (S1,)
    train(model, alone, (placement,))


@recomputed
@on_ranks
def test_mlp_parallel_fuses_everything_and_all_reduces_once_each_way(recompute):
    mlp = parallelize_module(GatedMLP(12, 16, bias=True, recompute=recompute), line(), MLPParallel())
    with collectives() as forward, operators() as names:
        y = mlp(torch.randn(4, 12, requires_grad=True))
    with collectives() as backward:
        y.sum().backward()
    assert forward == backward == {"all_reduce": 1}
    assert names == ({"mlp_recompute"} if recompute else {"gate_up", "down"})


@on_ranks
def test_mlp_parallel_with_dtensors_a_hooked_projection_and_frozen_weights():
    model, alone = models()
    for m in (model, alone):
        m[0].up_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
        m[1].down_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
    parallelize_module(model, line(), {"0": MLPParallel(use_local_output=False), "1": MLPParallel()})
    train(model, alone)
    x = torch.randn(4, 4, 12)
    assert_close(model(place(x, S1)), alone(x))
    frozen = parallelize_module(GatedMLP(12, 16).requires_grad_(False), line(), MLPParallel())
    assert not any(p.requires_grad for p in frozen.parameters())
    with pytest.raises(TypeError, match=r"needs an nn\.Linear called gate_proj, and Sequential has none"):
        parallelize_module(alone, line(), MLPParallel())


@backends
@recomputed
@pytest.mark.parametrize("local", [True, False])
@on_ranks
def test_torchs_own_styles(backend, recompute, local):
    model, alone = models(16 if local else 7, backend=backend, recompute=recompute)
    column = ColwiseParallel(use_local_output=local)
    parallelize_module(model, line(), {"*.gate_proj": column, "*.up_proj": column, "*.down_proj": RowwiseParallel()})
    train(model, alone)
    assert "swiglu" in fused(model)


@recomputed
@on_ranks
def test_fsdp_around_tensor_parallelism(recompute):
    (model, alone), mesh = models(recompute=recompute), grid()
    parallelize_module(model, mesh["tp"], {"*": MLPParallel()})
    for module in (*model, model):
        fully_shard(module, mesh=mesh["dp"])
    train(model, alone, (S0, R), mesh, scale=mesh["dp"].size())
    assert ("mlp_recompute" if recompute else "down") in fused(model)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tp"])
@on_ranks
def test_compiled(engine):
    torch.compiler.reset()
    model, alone = models()
    if engine == "tp":
        parallelize_module(model, line(), {"*": MLPParallel()})
        return train(torch.compile(model, backend="aot_eager", fullgraph=True), alone)
    for mlp in model:
        mlp.compile(backend="aot_eager", fullgraph=engine == "ddp")
        if engine == "fsdp":
            fully_shard(mlp, mesh=line())
    return train(DistributedDataParallel(model) if engine == "ddp" else model, alone, (S0,), scale=WORLD)
