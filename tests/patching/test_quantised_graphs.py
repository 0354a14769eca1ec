"""What a graph from torch.compile takes from a module whose weights are quantised."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from .adapters import config
from .small import error, routed, run, tokens
from .test_lora_experts import lora
from .test_mxfp4 import Block, adapted_pair, dense, formats, quantized

CODES = torch.uint8, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def graph_inputs(module, inputs, **options):
    """The inputs of Dynamo's graph, and those of the graph below it, each with whether its address counts as fixed."""
    given, lowered = [], []

    def compile_forward(graph, examples):
        static = TracingContext.get().fw_metadata.static_input_indices
        lowered.extend((example, i in static) for i, example in enumerate(examples))
        return graph

    def backend(graph, examples):
        given.extend(examples)
        return aot_autograd(fw_compiler=compile_forward)(graph, examples)

    assert error(torch.compile(module, backend=backend, fullgraph=True, **options)(*inputs), module(*inputs)) < 1e-4
    return given, lowered


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize(
    ("kind", "format"),
    [(kind, format) for kind in ("mlp", "experts") for format in ("MXFP4", "FP8")]
    + [("adapted mlp", "MXFP4"), ("adapted experts", "FP8")],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_takes_the_buffers_as_plain_tensors_of_fixed_shape_and_address(kind, format, dynamic):
    is_dense, is_adapted = kind.endswith("mlp"), kind.startswith("adapted")
    stock, adapter = (dense(), config(target_modules=["up_proj"])) if is_dense else (Block("gpt_oss"), lora())
    module = adapted_pair(stock, adapter, format=format)[0] if is_adapted else quantized(stock, format)
    with torch.set_grad_enabled(is_adapted):
        given, lowered = graph_inputs(module, [tokens()] if is_dense else routed(), dynamic=dynamic)
    assert {type(each) for each in given if isinstance(each, torch.Tensor)} <= {torch.Tensor, nn.Parameter}
    codes = [(each, is_static) for each, is_static in lowered if getattr(each, "dtype", None) in CODES]
    assert len(codes) >= 2
    assert all(is_static and {type(size) for size in each.shape} == {int} for each, is_static in codes)


@formats
@torch.no_grad()
def test_an_alias_keeps_its_values_when_the_weight_is_given_others(format):
    owner, borrower = quantized(dense(), format), quantized(dense(), format)
    borrower.up_proj.weight = nn.Parameter(owner.up_proj.weight.detach(), requires_grad=False)
    compiled = torch.compile(borrower, backend="aot_eager", fullgraph=True)
    before = compiled(tokens())
    owner.up_proj.weight.data = -owner.up_proj.weight
    assert torch.equal(compiled(tokens()), before) and error(run(borrower), before) < 1e-4


def test_a_weight_that_is_unfrozen_after_compiling_is_refused():
    compiled = torch.compile(mlp := quantized(dense()), backend="aot_eager")
    compiled(tokens())
    mlp.requires_grad_()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        compiled(tokens())
