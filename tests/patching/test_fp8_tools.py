"""torch's tools on an MLP in FP8."""

import copy
import io

import pytest
import torch
from stored.modules import LlamaLike, PhiLike
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import swiglu
from swiglu.flex import FlexMLP
from swiglu.weights import FP8Weight, QuantizedWeight

from .small import DEVICE, addresses, assert_is_fp8_of, error, in_fp8, pair, run, stock_mlp, tokens

kinds = pytest.mark.parametrize("cls", [LlamaLike, PhiLike])


def dequantized(mlp, stock):
    """`stock`, with the weights that `mlp`'s buffers stand for."""
    twin = copy.deepcopy(stock)
    twin.load_state_dict({n: p.dequantize() for n, p in mlp.named_parameters() if p.ndim == 2}, strict=False)
    return twin


@kinds
@pytest.mark.parametrize("intermediate", [48, 40])
def test_the_output_may_be_wider_than_the_input(cls, intermediate):
    mlp, stock = pair(cls, intermediate=intermediate, out=64)
    assert run(mlp).shape == (5, 64) and 1e-3 < error(run(mlp), run(stock)) < 0.1


@kinds
@pytest.mark.parametrize("backend", [None, "triton"])
@torch.no_grad()
def test_an_odd_intermediate_width_at_many_tokens(cls, backend):
    stock, x = stock_mlp(cls, intermediate=43), tokens().repeat(14, 1)
    mlp = copy.deepcopy(stock)
    swiglu.patch(mlp, fp8=True, backend=backend)
    assert 1e-3 < error(mlp(x), stock(x)) < 0.1


def test_an_output_width_with_no_fp8_form_is_reported():
    assert "multiple of 16, not 24" in str(swiglu.patch(stock_mlp(out=24), fp8=True))


@pytest.mark.parametrize("name", ["gate_proj", "down_proj", "act_fn"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_hook_is_called_and_fp8_outlasts_it(name, dtype):
    mlp, stock = pair(dtype=dtype, intermediate=40)
    twin = dequantized(mlp, stock)
    hooks = [each.get_submodule(name).register_forward_hook(lambda m, x, y: 2 * y) for each in (mlp, twin)]
    assert error(run(mlp), run(twin)) < (1e-5 if dtype == torch.float32 else 4e-3)
    hooks[0].remove()
    assert_is_fp8_of(mlp, stock)


def test_counting_flops_does_not_end_fp8():
    mlp, stock = pair()
    with FlopCounterMode(display=False) as counter:
        run(mlp)
    assert counter.get_total_flops() == 3 * 2 * 5 * 32 * 48
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("how", ["wrap", "share", "copy"])
def test_layers_can_be_replaced_in_a_loop(how):
    mlp, stock = pair()
    for name, layer in mlp.named_children():
        if isinstance(layer, nn.Linear):
            new = nn.Linear(layer.in_features, layer.out_features, device=DEVICE)
            if how == "share":
                new.weight, new.bias = layer.weight, layer.bias
            else:
                new.weight.data, new.bias.data = layer.weight.data, layer.bias.data
            setattr(mlp, name, nn.Sequential(layer) if how == "wrap" else new)
    assert error(run(mlp), run(stock)) < (1e-5 if how == "copy" else 0.1)
    assert not any(isinstance(t, QuantizedWeight) for t in mlp.state_dict().values())
    swiglu.unpatch(mlp)
    assert torch.equal(run(mlp), run(stock))


def test_a_projection_called_alone_refuses_training():
    mlp, _ = pair()
    with pytest.raises(RuntimeError, match="for inference"):
        mlp.up_proj(tokens())


@kinds
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_export(cls, strict):
    mlp, stock = pair(cls)
    program = torch.export.export(mlp, (tokens(),), strict=strict)
    assert "swiglu" in str(program.graph)
    assert error(program.module()(tokens()), run(mlp)) < 1e-3
    torch.export.save(program, file := io.BytesIO())
    for other in (copy.deepcopy(program), program.run_decompositions(), torch.export.load(io.BytesIO(file.getvalue()))):
        assert error(other.module()(tokens()), run(mlp)) < 1e-3
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_compiled_graph_serves_every_layer_and_follows_loads(wrapped, mode):
    torch.compiler.reset()
    (mlp, _), (other, other_stock), graphs = pair(), pair(), []
    if wrapped:
        for each in (mlp, other):
            each.down_proj = nn.Sequential(each.down_proj)
        other_stock.down_proj = nn.Sequential(other_stock.down_proj)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    call, x = torch.compile(lambda mlp, x: mlp(x), fullgraph=True, backend=backend), tokens()
    with mode():
        assert error(call(mlp, x), run(mlp)) < 1e-3 and error(call(other, x), run(other)) < 1e-3
        mlp.load_state_dict(other_stock.state_dict(), assign=True)
        assert error(call(mlp, x), run(other)) < 1e-3
        assert len(graphs) == 1
        swiglu.unpatch(mlp.to(DEVICE))
        assert error(call(mlp, x), run(other_stock)) < 1e-5


def test_the_compilers_cache_key_tells_layouts_apart_and_ignores_values():
    weights = [pair(**options)[0].up_proj.weight for options in ({}, {}, {"intermediate": 40}, {"dtype": torch.half})]
    first, second, *others = (weight._stable_hash_for_caching() for weight in weights)
    assert first == second and first not in others


@pytest.mark.gpu
@torch.no_grad()
def test_inductors_cuda_graphs_follow_a_load():
    torch.compiler.reset()
    (mlp, _), (other, other_stock) = pair(dtype=torch.bfloat16), pair(dtype=torch.bfloat16)
    compiled, x = torch.compile(mlp, fullgraph=True, mode="reduce-overhead"), tokens(torch.bfloat16)
    for _ in range(3):
        assert error(compiled(x), run(mlp)) < 0.02
    mlp.load_state_dict(other_stock.state_dict())
    assert error(compiled(x), run(other)) < 0.02


def test_a_call_does_not_pass_through_the_tensor_subclass(monkeypatch):
    mlp, _ = pair()
    x, want, trips = tokens(), run(mlp), []
    for name in ("__torch_function__", "__torch_dispatch__"):
        monkeypatch.setattr(FP8Weight, name, classmethod(lambda cls, function, *rest: trips.append(function)))
    with torch.no_grad():
        assert torch.equal(mlp(x), want)
    assert not trips


def test_patching_again_and_idle_moves_keep_the_buffers():
    mlp, stock = pair()
    before = addresses(mlp)
    swiglu.patch(mlp, fp8=True)
    mlp.to(DEVICE).float().up_proj.to(DEVICE)
    assert addresses(mlp) == before
    assert_is_fp8_of(mlp, stock)
    mlp.share_memory()
    assert_is_fp8_of(mlp, stock)


def test_a_cast_is_quantised_and_keeps_the_gradient():
    stock = stock_mlp()
    stock(tokens()).sum().backward()
    want = stock.up_proj.weight.grad.half()
    reference = copy.deepcopy(stock).half()
    swiglu.patch(stock, fp8=True)
    assert_is_fp8_of(stock.half(), reference)
    swiglu.unpatch(stock)
    assert torch.equal(stock.up_proj.weight.grad, want)


def test_parameters_keep_their_attributes_hooks_and_ties():
    mlp, seen = stock_mlp(), []
    mlp.gate_proj.weight = weight = mlp.up_proj.weight
    weight.label = "tied"
    weight.register_hook(seen.append)
    unfinished = mlp(tokens())  # Its graph holds views of the weights.
    swiglu.patch(mlp, fp8=True)
    assert type(weight) is FP8Weight and weight.label == copy.deepcopy(mlp).gate_proj.weight.label == "tied"
    swiglu.unpatch(mlp)
    assert mlp.gate_proj.weight is mlp.up_proj.weight is weight and vars(weight) == {"label": "tied"}
    unfinished.sum().backward()
    assert len(seen) == 1 and torch.equal(seen[0], weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_saved_module_follows_writes(mode):
    mlp, stock = pair()
    torch.save(mlp, file := io.BytesIO())
    with mode():
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_is_fp8_of(loaded, stock)
    for each in (loaded, stock):
        each.state_dict()["up_proj.weight"].neg_()
    assert_is_fp8_of(loaded, stock)


@kinds
def test_flex_mlp_is_made_from_the_originals(cls):
    mlp, stock = pair(cls)
    x = tokens()
    assert torch.equal(FlexMLP.from_module(mlp)(x), FlexMLP.from_module(stock)(x))
    assert torch.equal(run(mlp), run(in_fp8(stock)))
