"""State dicts and saved modules from 0.2.0 open whole, and compute what they did."""

import copy
import io
from pathlib import Path

import pytest
import torch
from patching.small import ops_in

import swiglu
from swiglu import flex
from swiglu.patching.base import Patched
from swiglu.weights import FP8Weight

from .cases import MODULES, Exported, output
from .modules import LlamaLike

FOLDER = Path(__file__).parent / "0.2.0"
IN_FP8 = [name for name in MODULES if name.endswith("fp8")]
PATCHED = [name for name in MODULES if name.startswith("patched")]


def module_of(name, **options):
    return torch.load(FOLDER / f"{name}.module.pt", weights_only=False, **options)


def state_of(name):
    return torch.load(FOLDER / f"{name}.state.pt", weights_only=True)


def expected(name):
    return torch.load(FOLDER / "expected.pt", weights_only=True)[name]


def assert_computes_as_it_did(module, name):
    got, want = output(module).cpu(), expected(name)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    # In FP8, another order of rounding can move a value to the next code. FP8's own error is 0.06.
    tolerance = 0.02 if name.startswith("flex") or name in IN_FP8 else 1e-5
    assert (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def assert_same_state(got, want):
    assert list(got) == list(want)
    for key in want:
        assert got[key].dtype == want[key].dtype and torch.equal(got[key].float().cpu(), want[key].float())


@pytest.mark.parametrize("name", MODULES)
def test_a_saved_module(name):
    module = module_of(name)
    assert_same_state(module.state_dict(), state_of(name))
    assert repr(module) == repr(MODULES[name]())
    assert_computes_as_it_did(module, name)


@pytest.mark.parametrize("name", MODULES)
def test_a_saved_module_can_be_copied_and_saved_again(name):
    torch.save(copy.deepcopy(module_of(name)), file := io.BytesIO())
    assert_computes_as_it_did(torch.load(io.BytesIO(file.getvalue()), weights_only=False), name)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(name, assign):
    torch.manual_seed(1)
    module = MODULES[name]()
    module.load_state_dict(state_of(name), assign=assign)
    assert_same_state(module.state_dict(), state_of(name))
    assert_computes_as_it_did(module, name)


@pytest.mark.parametrize("name", PATCHED)
def test_a_patched_module_still_reaches_the_kernels_and_can_be_unpatched(name):
    module = module_of(name)
    assert ops_in(lambda: output(module))
    swiglu.unpatch(module)
    assert not isinstance(module, Patched)
    assert {type(parameter) for parameter in module.parameters()} == {torch.nn.Parameter}
    assert_same_state(module.state_dict(), state_of(name))


@pytest.mark.parametrize("name", IN_FP8)
def test_an_fp8_module_follows_writes(name):
    module, fresh = module_of(name), MODULES[name]()
    assert type(module.down_proj.weight) is FP8Weight and not list(module.buffers())
    module.down_proj.weight.data.mul_(-3)
    fresh.load_state_dict(module.state_dict())
    assert torch.equal(output(module), output(fresh))
    module.load_state_dict(state_of(name))
    assert_computes_as_it_did(module, name)


def test_an_fp8_module_that_was_saved_with_a_stale_copy_computes_with_its_originals():
    assert torch.equal(output(module_of("stale")), -output(module_of("patched_phi_fp8")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_FP8)
def test_an_fp8_module_loads_onto_the_gpu(name):
    module = module_of(name, map_location="cuda")
    assert all(parameter.is_cuda for parameter in module.parameters())
    assert not module.state_dict()["down_proj.weight"].is_cuda
    assert torch.equal(output(module), output(module_of(name).cuda()))


def test_a_forward_that_was_replaced_before_loading_is_called(monkeypatch):
    forward = LlamaLike.forward
    monkeypatch.setattr(LlamaLike, "forward", lambda self, x: 2 * forward(self, x))
    torch.testing.assert_close(output(module_of("patched_llama")), 2 * expected("patched_llama"))


def test_flex_tensors_and_results():
    stored = torch.load(FOLDER / "flex_tuples.pt", weights_only=False)
    tensor, result = stored["tensor"], stored["result"]
    assert (type(tensor), type(result), type(result.output)) == (flex.FlexTensor, flex.FlexResult, flex.FlexTensor)
    assert torch.equal(tensor.dequantize(), expected("tensor"))
    assert torch.equal(result.output.dequantize(), expected("result"))
    assert (result.actual_scale, result.checksum) == (expected("actual_scale"), expected("checksum"))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch does not load programs that a later torch exported")
def test_an_exported_program_loads_and_trains():
    program, module = torch.export.load(FOLDER / "exported.pt2"), Exported()
    names = {str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("swiglu.")}
    assert names == {"gate_up", "down", "mlp_recompute", "swiglu"}
    module.load_state_dict(program.state_dict)
    x = torch.randn(3, 16, requires_grad=True)
    got, want = ((y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (program.module(), module))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
