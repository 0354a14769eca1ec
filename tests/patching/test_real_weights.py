"""SmolLM2-135M-Instruct, downloaded by name."""

import copy
from pydoc_data.topics import topics

import pytest
import torch

import swiglu
from swiglu.bench.perplexity import MODEL

from .harness import DEVICE, error, transformers

pytestmark = pytest.mark.xdist_group("real weights")


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as problem:
        if "couldn't connect" not in str(problem):
            raise
        pytest.skip(f"the Hugging Face hub cannot be reached, and {MODEL} is not cached")
    ids = tokenizer(topics["assignment"], return_tensors="pt").input_ids[:, :64]
    return model.to(DEVICE), ids.to(DEVICE)


def fine_tune(model, ids):
    optimiser = torch.optim.SGD(model.model.layers.parameters(), lr=0.01)
    model.requires_grad_(False).model.layers.requires_grad_()
    losses = []
    for batch in ids.view(2, 1, 32).repeat(3, 1, 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def test_a_short_fine_tune_follows_the_same_loss_curve(pretrained):
    stock, ids = pretrained
    want = fine_tune(copy.deepcopy(stock), ids)
    assert want[4] < 0.8 * want[0] and want[5] < 0.8 * want[1]
    model = copy.deepcopy(stock)
    assert len(swiglu.patch(model).patched) == 30
    swiglu.patch(model.model.layers[15:], recompute=True)
    assert fine_tune(model, ids) == pytest.approx(want, rel=1e-3)


@torch.no_grad()
def test_logits_and_what_fp8_costs(pretrained):
    model, ids = copy.deepcopy(pretrained[0]), pretrained[1]
    want = model(ids, labels=ids)
    swiglu.patch(model)
    assert error(model(ids).logits, want.logits) < 1e-4
    swiglu.patch(model, fp8=True)
    assert 0 < abs(model(ids, labels=ids).loss - want.loss) < 0.03 * want.loss
