import copy
import gc
import io

import pytest
import torch

import swiglu
from swiglu.weights import FP8Weight

from .harness import DEVICE, MLPS, assert_same_state, assert_same_step, error, ids, logits, ops, tiny, twins


def pair(family="llama", dtype=torch.bfloat16, **options):
    """A model in FP8, and its original."""
    model, stock = twins(family, dtype, initializer_range=0.1, **options)
    assert all(text.endswith(", in FP8") for text in swiglu.patch(model, fp8=True).patched.values())
    return model, stock


def devices(model):
    return {p.device.type for name, p in model.named_parameters() if ".mlp." in name}


def originals(model):
    """Where the MLPs' original weights are."""
    return {t.device.type for name, t in model.state_dict().items() if ".mlp." in name and name.endswith("weight")}


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("llama", torch.bfloat16, {"mlp_bias": True, "intermediate_size": 40}),
        ("gemma", torch.float32, {}),
        ("phi3", torch.float16, {}),
    ],
)
def test_it_is_the_model_to_within_fp8s_error(family, dtype, options):
    model, stock = pair(family, dtype, **options)
    assert 1e-3 < error(logits(model), logits(stock)) < 0.1
    assert ops(model, logits) == {"mlp"}
    assert originals(model) == {"cpu"} and (model.device.type, model.dtype) == (DEVICE, dtype)
    assert model.generate(ids(), max_new_tokens=3, do_sample=False).shape == (2, 10)


def test_a_checkpoint_holds_the_original_weights(tmp_path):
    model, stock = pair()
    assert_same_state(model, stock)
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path).to(DEVICE)
    assert_same_state(loaded, stock)
    swiglu.patch(loaded, fp8=True)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("undo", [swiglu.unpatch, swiglu.patch])
def test_the_originals_come_back_and_can_be_trained(undo):
    model, stock = twins()
    parameters = list(model.parameters())
    with torch.inference_mode():
        swiglu.patch(model, fp8=True)
        swiglu.patch(model, fp8=True)
        undo(model)
    assert devices(model) == {DEVICE}
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model.load_state_dict(stock.state_dict())
    assert_same_step(model, stock)
    assert len(list(model.buffers())) == len(list(stock.buffers()))


def test_a_model_that_was_loaded_in_inference_mode():
    with torch.inference_mode():
        model = tiny()
    want = logits(model)
    swiglu.patch(model, fp8=True)
    assert not torch.equal(logits(model), want)
    swiglu.unpatch(model)
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_other_weights_quantises_them(assign):
    (model, _), (other, other_stock) = pair(), pair()
    model.load_state_dict(other_stock.state_dict(), assign=assign)
    assert torch.equal(logits(model), logits(other))
    assert (devices(model), originals(model)) == ({DEVICE}, {"cpu"})


def saved_whole(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_whole])
def test_a_copy_is_in_fp8_and_independent(clone):
    model, stock = pair()
    twin, want = clone(model), logits(model)
    assert torch.equal(logits(twin), want)
    swiglu.unpatch(twin)
    twin.load_state_dict(stock.state_dict())
    assert torch.equal(logits(twin), logits(stock)) and torch.equal(logits(model), want)


def test_moving_and_casting_the_model():
    model = tiny(device="cpu", initializer_range=0.1)
    stock = copy.deepcopy(model).to(DEVICE, torch.bfloat16)
    swiglu.patch(model, fp8=True)
    model.to(DEVICE, torch.bfloat16)
    assert (devices(model), originals(model)) == ({DEVICE}, {"cpu"})
    assert 1e-3 < error(logits(model), logits(stock)) < 0.1
    swiglu.unpatch(model)
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.gpu
def test_the_mlps_take_half_the_gpu_memory():
    model = tiny(dtype=torch.bfloat16, hidden_size=512, intermediate_size=2048)
    gc.collect()
    before, mlps = torch.cuda.memory_allocated(), 2 * 3 * 512 * 2048 * 2
    swiglu.patch(model, fp8=True)
    assert before - torch.cuda.memory_allocated() > 0.49 * mlps
    state = model.state_dict()
    assert before - torch.cuda.memory_allocated() > 0.49 * mlps
    swiglu.unpatch(model)
    assert torch.cuda.memory_allocated() - before < 0.2 * mlps
    assert not state[f"{MLPS[0]}.up_proj.weight"].is_cuda


def test_training_is_refused_even_if_only_the_mlps_weights_want_gradients():
    model, _ = pair()
    model.requires_grad_(False)
    assert not model(ids()).logits.requires_grad
    model.model.layers[1].mlp.requires_grad_()
    with pytest.raises(RuntimeError, match="for inference"):
        model(ids())


def with_adapters(model, stock, **options):
    peft = pytest.importorskip("peft")
    for each in (model, stock):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False, **options)
        yield peft.get_peft_model(each, config)


def test_an_adapter_added_later_is_called_and_unpatch_finds_the_weights_under_it():
    model, stock = pair(dtype=torch.float32)
    without = logits(stock)
    model, stock = with_adapters(model, stock, lora_alpha=32)
    assert error(logits(model), logits(stock)) < 0.1 < error(without, logits(stock))
    swiglu.unpatch(model)
    assert_same_step(model, stock)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_merged_adapter_is_quantised_with_its_weight(safe_merge, use_dora):
    model, stock = with_adapters(*pair(dtype=torch.float32), use_dora=use_dora)
    model, stock = (each.merge_and_unload(safe_merge=safe_merge) for each in (model, stock))
    assert type(model.model.layers[0].mlp.up_proj.weight) is FP8Weight
    assert_same_state(model, stock)
    swiglu.patch(stock, fp8=True)
    assert torch.equal(logits(model), logits(stock))


def test_offloading_runs_on_the_originals():
    accelerate = pytest.importorskip("accelerate")
    model, stock = pair(dtype=torch.float32)
    accelerate.cpu_offload(model, DEVICE)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    for _ in range(2):
        assert error(logits(model), logits(stock)) < 1e-5
    swiglu.unpatch(model)
    assert torch.equal(logits(model), logits(stock))


def test_accelerate_sets_a_weight_and_it_stays_in_fp8():
    accelerate = pytest.importorskip("accelerate")
    model, stock = pair()
    values = torch.randn(48, 32) / 10
    for each in (model, stock):
        accelerate.utils.set_module_tensor_to_device(each, f"{MLPS[0]}.up_proj.weight", DEVICE, values)
    swiglu.patch(stock, fp8=True)
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("options", "why"),
    [({"hidden_size": 24}, "multiple of 16"), ({"device": "meta"}, "loaded"), ({"dtype": torch.float64}, "float64")],
)
def test_an_mlp_with_no_fp8_form_is_fused_as_it_is(options, why):
    model = tiny(**options)
    text = swiglu.patch(model, fp8=True).patched[MLPS[0]]
    assert "not in FP8" in text and why in text
    assert devices(model) == {options.get("device", DEVICE)}


def test_it_compiles_whole():
    torch.compiler.reset()
    model, _ = pair(dtype=torch.float32)
    assert error(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model)) < 1e-3
