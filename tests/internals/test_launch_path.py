"""The private names on the way to a kernel. Those of transforms and modes are held by tests/test_plans.py too."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from swiglu import torch_internals as internals


def test_this_torch_has_every_name():
    cuda_only = [] if torch.version.cuda else ["_C._cuda_getDevice", "_C._cuda_getCurrentRawStream"]
    assert [name for name in internals.MISSING if name not in cuda_only] == []


def test_without_any_of_them_the_library_is_still_right():
    script = """
import operator, torch
attrgetter = operator.attrgetter
def missing(path):
    def look(owner):
        raise AttributeError(path)
    return look
operator.attrgetter = missing
import swiglu
operator.attrgetter = attrgetter
assert len(swiglu.torch_internals.MISSING) > 10
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
device = "cuda" if torch.cuda.is_available() else "cpu"
x, w_gate, w_up, w_down = inputs = [torch.randn(32, 32, device=device, requires_grad=True) for _ in range(4)]
want = F.linear(F.silu(x @ w_gate.T) * (x @ w_up.T), w_down)
for _ in range(2):
    got = checkpoint(swiglu.mlp, *inputs, use_reentrant=False)
    results = [(y, *torch.autograd.grad(y.sum(), inputs, retain_graph=True)) for y in (got, want)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)
    with torch.no_grad():
        torch.testing.assert_close(swiglu.mlp(*inputs), want, rtol=1e-3, atol=1e-2)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-2000:]


def test_a_guard_tells_signatures_apart():
    x = torch.ones(2, 3)
    guard = internals.tensor_guard([x])
    others = x.clone(), x.T, x.T.contiguous().T, x.double(), x.to("meta"), nn.Parameter(x), torch._neg_view(x)
    assert [guard(other) for other in others] == [True, *[False] * 6]


@pytest.mark.parametrize("made_in", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("asked_in", [torch.enable_grad, torch.no_grad])
def test_a_guard_compares_requires_grad_in_every_mode(made_in, asked_in):
    plain, trainable = torch.ones(2), torch.ones(2, requires_grad=True)
    with made_in():
        guards = internals.tensor_guard([plain]), internals.tensor_guard([trainable])
    with asked_in():
        assert not guards[0](trainable) and not guards[1](plain)


@pytest.mark.parametrize("mode", [TorchDispatchMode, TorchFunctionMode, torch.autograd.forward_ad.dual_level])
def test_who_is_watching(mode):
    assert not internals.is_watched()
    with mode():
        assert internals.is_watched()


def test_a_transform_is_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(2))
    assert seen == [True] and not internals.is_transformed()


def test_a_checkpoints_passes_share_a_region():
    seen = []
    y = checkpoint(
        lambda x: seen.append(internals.current_checkpoint()) or x.sin(),
        torch.ones(2, requires_grad=True),
        use_reentrant=False,
    )
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert [each.replaying for each in seen] == [False, True, True]
    assert len({id(each.region) for each in seen}) == 1 and len({each.pack for each in seen}) == 3
    with torch.autograd.graph.save_on_cpu():
        assert internals.current_checkpoint() is None


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_kind_of_hook_is_noticed(kind):
    layer = nn.Linear(2, 2)
    with getattr(layer, f"register_{kind}")(print):
        assert internals.is_hooked(layer)
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert internals.has_global_hook()
    assert not internals.is_hooked(layer) and not internals.has_global_hook()


@pytest.mark.gpu
def test_the_launch_path_agrees_with_the_public_names():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_stream(internals.current_device()) == stream.cuda_stream
    for empty in (internals.empty_on_current_device, internals._public_empty):
        t = empty((2, 3), (1, 2), torch.float8_e4m3fn)
        assert (t.shape, t.stride(), t.dtype, t.is_cuda) == ((2, 3), (1, 2), torch.float8_e4m3fn, True)


def test_exporting_is_told_from_compiling():
    class Tell(nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    x = torch.zeros(())
    assert Tell()(x) == torch.compile(Tell(), fullgraph=True, backend="eager")(x) == 0
    for strict in (False, True):
        assert torch.export.export(Tell(), (x,), strict=strict).module()(x) == 1
