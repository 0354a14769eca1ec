"""A write to an FP8 weight, by any route, is followed into the same buffers, or raises."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from stored.modules import LlamaLike, PhiLike
from torch import nn
from torch.func import functional_call

import swiglu
from swiglu import weights
from swiglu.formats import quantize_weight
from swiglu.weights import FP8Weight

from .small import DEVICE, addresses, assert_is_fp8_of, error, in_fp8, pair, run, stock_mlp, tokens


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE) / 4


def others(module):
    """Other values for a module's state dict, on the CPU, as from a file."""
    return {key: noise(*t.shape).to("cpu", t.dtype) for key, t in module.state_dict().items()}


def load(name, assign):
    def write(mlp):
        module = nn.ModuleDict({"mlp": mlp}) if name == "model" else mlp.get_submodule(name)
        module.load_state_dict(others(module), assign=assign)
        if not isinstance(mlp.up_proj.weight, FP8Weight):
            mlp.to(DEVICE)  # An ordinary module is left on the CPU by `assign`.

    return write


def step(optimiser, **options):
    def write(mlp):
        mlp.up_proj.weight.grad = noise(48, 32)
        optimiser([mlp.up_proj.weight], lr=0.1, **options).step()

    return write


def on_weight(write):
    return lambda mlp: write(mlp.up_proj.weight)


def add_to_data(w):
    w.data += noise(48, 32)


def through_state_dict(mlp):
    for tensor in mlp.state_dict().values():
        tensor.mul_(-2)


WRITES = {
    **{
        f"load {name or 'mlp'}, assign={assign}": load(name, assign)
        for name in ("model", "", "up_proj")
        for assign in (False, True)
    },
    "copy_": on_weight(lambda w: w.copy_(noise(48, 32))),
    "copy_ from a row on the CPU": on_weight(lambda w: w.copy_(noise(32).cpu().double())),
    "copy_ from another weight": lambda mlp: mlp.up_proj.weight.copy_(mlp.gate_proj.weight),
    "data.mul_": on_weight(lambda w: w.data.mul_(-2)),
    "data =": on_weight(lambda w: setattr(w, "data", noise(48, 32))),
    "data = a transposed tensor": on_weight(lambda w: setattr(w, "data", noise(32, 48).T)),
    "data +=": on_weight(add_to_data),
    "detach": on_weight(lambda w: w.detach().neg_()),
    "row": on_weight(lambda w: w[3].fill_(1)),
    "views of views": on_weight(lambda w: w.T[::2].unsqueeze(0).chunk(2, -1)[1].zero_()),
    "reshape": on_weight(lambda w: w.reshape(-1)[:500].mul_(3)),
    "bits": on_weight(lambda w: w.data.view(torch.int32).bitwise_xor_(-(2**31))),
    "mask": on_weight(lambda w: w.__setitem__(w > 0, 0)),
    "index": on_weight(lambda w: w.__setitem__([1, 5], noise(2, 32))),
    "out=": on_weight(lambda w: torch.add(noise(48, 32), w.data, out=w.data)),
    "state dict": through_state_dict,
    "a projection's state dict": lambda mlp: mlp.down_proj.state_dict()["weight"][2:].neg_(),
    "init.normal_": on_weight(nn.init.normal_),
    "init.orthogonal_": on_weight(nn.init.orthogonal_),
    "reset_parameters": lambda mlp: mlp.down_proj.reset_parameters(),
    "vector_to_parameters": lambda mlp: nn.utils.vector_to_parameters(noise(4736), mlp.parameters()),
    "SGD": step(torch.optim.SGD, momentum=0.9),
    "SGD, foreach": step(torch.optim.SGD, foreach=True),
    "AdamW, fused": step(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_followed_into_the_same_buffers(write, mode):
    mlp, stock = pair()
    before, parameters = run(mlp), list(mlp.parameters())
    buffers = [(w, w.operand()) for w in parameters if w.ndim == 2]
    for each, context in ((mlp, mode), (stock, torch.no_grad)):
        torch.manual_seed(1)
        with context():
            write(each)
    assert error(run(mlp), before) > 0.05
    assert_is_fp8_of(mlp, stock)
    assert all(a is b for a, b in zip(mlp.parameters(), parameters, strict=True))
    assert all(w.fp8_data is data and w.fp8_scale is scale for w, (data, scale) in buffers)


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_keeps_every_address_even_beside_a_hook(assign):
    mlp, stock = pair()
    before = addresses(mlp)
    with mlp.down_proj.register_forward_hook(lambda *args: None):
        mlp.load_state_dict(others(mlp), assign=assign)
    stock.load_state_dict(others(stock))
    assert addresses(mlp) == before
    assert_is_fp8_of(mlp, stock)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in WRITES if name.startswith(("load", "data", "state"))])
def test_a_cuda_graph_replays_with_the_new_weights(name):
    mlp, stock = pair()
    x, graph, stream = tokens(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            mlp(x)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            y = mlp(x)
        WRITES[name](mlp)
        WRITES[name](stock)
    # These take whatever memory the write has freed.
    litter = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (512, 1536) for _ in range(256)]
    graph.replay()
    assert error(y, run(in_fp8(stock))) < 1e-3
    del litter


def test_a_collective_is_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mlp, stock = (each.cpu() for each in pair())
    group = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 1), 0, 1)
    for each in (mlp, stock):
        group.allgather([[each.up_proj.weight.data]], [noise(48, 32).cpu()]).wait()
    assert torch.equal(stock.up_proj.weight, noise(48, 32).cpu())
    assert_is_fp8_of(mlp.to(DEVICE), stock.to(DEVICE))


REFUSED = {
    "resize_": (lambda w: w.detach().resize_(3), RuntimeError),
    "t_": (lambda w: w.t_(), RuntimeError),
    "set_": (lambda w: w.set_(noise(48, 32)), RuntimeError),
    "numpy": (lambda w: w.data.numpy(force=True).fill(0), ValueError),
    "dlpack": (lambda w: torch.from_dlpack(w.data).zero_(), BufferError),
    "wrong shape": (lambda w: w.copy_(noise(3, 3)), RuntimeError),
    "no tensor": (lambda w: setattr(w, "data", 0), TypeError),
    "compiled": (lambda w: torch.compile(lambda: w.mul_(2), backend="aot_eager", fullgraph=True)(), RuntimeError),
}


@pytest.mark.parametrize(("write", "raised"), REFUSED.values(), ids=REFUSED)
def test_a_write_that_cannot_be_followed_raises_and_changes_nothing(write, raised):
    mlp, stock = pair()
    with torch.no_grad(), pytest.raises(raised):
        write(mlp.up_proj.weight)
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_write_is_finished_whatever_interrupts_it(monkeypatch, failure):
    monkeypatch.setattr(weights.store, "ELEMENTS_PER_CHUNK", 5 * 32)
    (mlp, stock), calls = pair(), []

    def fails_once(values):
        calls.append(len(values))
        if len(calls) == 3:
            raise failure
        return quantize_weight(values)

    monkeypatch.setattr(weights.fp8, "quantize_weight", fails_once)
    try:
        mlp.up_proj.weight.data.neg_()
        interrupted = False
    except KeyboardInterrupt:
        interrupted = True
    assert interrupted == (failure is KeyboardInterrupt) and max(calls) == 5
    stock.up_proj.weight.data.neg_()
    assert error(mlp.up_proj.weight.dequantize(), quantize_weight(stock.up_proj.weight).dequantize()) < 1e-6
    assert torch.equal(mlp.up_proj.weight, stock.up_proj.weight)


def test_an_optimiser_from_before_the_patch_writes_to_the_same_weights():
    stock = stock_mlp()
    mlp = copy.deepcopy(stock)
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (mlp, stock)]
    for each in (mlp, stock):
        each(tokens()).sum().backward()
    swiglu.patch(mlp, fp8=True)
    for optimiser in optimisers:
        optimiser.step()
    torch.testing.assert_close(mlp.state_dict(), stock.state_dict(), check_device=False)
    stock.load_state_dict(mlp.state_dict())
    assert_is_fp8_of(mlp, stock)


def test_aliases_from_before_the_patch_are_not_the_weight():
    stock = stock_mlp()
    mlp = copy.deepcopy(stock)
    alias = mlp.up_proj.weight.detach()
    swiglu.patch(mlp, fp8=True)
    alias.zero_()
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("keep", [lambda w: w.data, lambda w: w.detach()], ids=["data", "detach"])
def test_weights_can_be_swapped_out_and_back(keep):
    mlp, stock = pair()
    want, kept = run(mlp), keep(mlp.up_proj.weight)
    mlp.up_proj.weight.data = noise(48, 32)
    with torch.no_grad():
        assert error(functional_call(mlp, {"up_proj.weight": kept}, tokens()), want) < 0.1 < error(run(mlp), want)
    mlp.up_proj.weight.data = kept
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("cls", [LlamaLike, PhiLike])
@torch.no_grad()
def test_functional_call_computes_with_the_weights_that_it_is_given(cls):
    (mlp, stock), (other, other_stock) = pair(cls), pair(cls)
    assert error(functional_call(mlp, other_stock.state_dict(), tokens()), run(other_stock)) < 1e-5
    assert torch.equal(functional_call(mlp, dict(other.named_parameters()), tokens()), run(other))
    one = {"down_proj.weight": other_stock.down_proj.weight}
    assert error(functional_call(mlp, one, tokens()), functional_call(stock, one, tokens())) < 0.1
    assert_is_fp8_of(mlp, stock)


@pytest.mark.parametrize("change", ["parameter", "narrower", "float64"])
def test_a_weight_that_stops_being_fp8_is_used_as_it_is(change):
    mlp, stock = pair()
    for each in (mlp, stock):
        if change == "parameter":
            each.up_proj.weight = nn.Parameter(noise(48, 32))
        elif change == "narrower":
            each.down_proj.weight.data, each.down_proj.bias.data = each.down_proj.weight.data[:7], noise(7)
        else:
            each.double()
    assert error(run(mlp), run(stock)) < (1e-12 if change == "float64" else 0.1)
    torch.testing.assert_close(mlp.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reads_give_the_original_as_an_ordinary_tensor(mode):
    mlp, stock = pair()
    w, want = mlp.up_proj.weight, stock.up_proj.weight
    with mode():
        for read in (torch.clone, torch.sum, lambda t: t.half(), lambda t: t[:, :8].reshape(-1), lambda t: t @ t.T):
            assert torch.equal(read(w), read(want)) and read(w).device == want.device
        w.clone().zero_()
    assert type(w.clone()) is torch.Tensor and w.tolist() == want.tolist() and w[1, 2].item() == want[1, 2].item()
    assert (mlp.state_dict()["up_proj.weight"].numpy() == want.numpy(force=True)).all()
    assert_is_fp8_of(mlp, stock)


def test_a_weights_data_can_be_given_to_another_layer_and_the_weight_itself_is_refused():
    (mlp, stock), layer = pair(), nn.Linear(32, 48, device=DEVICE)
    layer.weight.data = mlp.up_proj.weight.data
    assert torch.equal(layer.weight, stock.up_proj.weight)
    layer.weight.data.zero_()
    assert_is_fp8_of(mlp, stock)
    layer.cpu().weight.data = mlp.cpu().up_proj.weight
    with pytest.raises(RuntimeError, match="has no memory in its own dtype"):
        layer.weight.sum()


def test_a_state_dict_is_saved_and_assigned_as_ordinary_tensors():
    mlp, stock = pair()
    torch.save(mlp.state_dict(), file := io.BytesIO())
    assert b"swiglu" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(loaded, stock.state_dict(), rtol=0, atol=0, check_device=False)
    other = stock_mlp()
    other.load_state_dict(mlp.state_dict(), assign=True)
    assert {type(p) for p in other.parameters()} == {nn.Parameter}
    assert torch.equal(run(other.to(DEVICE)), run(stock))
    other.up_proj.weight.data.zero_()
    copy.deepcopy(mlp.state_dict())["up_proj.weight"].zero_()
    assert_is_fp8_of(mlp, stock)


def test_assign_takes_the_new_dtype():
    mlp, stock = pair()
    mlp.load_state_dict(stock.bfloat16().state_dict(), assign=True)
    assert_is_fp8_of(mlp, stock)


def test_unpatch_frees_the_buffers_at_once_though_a_state_dict_is_kept():
    mlp, stock = pair()
    state, buffer = mlp.state_dict(), weakref.ref(mlp.up_proj.weight.fp8_data)
    gc.disable()
    try:
        swiglu.unpatch(mlp)
        assert buffer() is None
    finally:
        gc.enable()
    assert torch.equal(state["up_proj.weight"], stock.up_proj.weight.cpu())
