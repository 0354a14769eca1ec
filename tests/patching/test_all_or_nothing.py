"""If `patch` or `unpatch` raises, the model is as it was."""

import copy
import inspect
import itertools
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from stored.modules import GptOssLike, PhiLike
from torch import nn

import swiglu
from swiglu.weights import FP8Weight

from .small import DEVICE, addresses, assert_is_fp8_of, error, pair, run, stock_mlp

PACKAGE = Path(swiglu.__file__).parent
CHANGING_FILES = {str(path) for folder in ("patching", "weights") for path in (PACKAGE / folder).rglob("*.py")}
STATES = {
    "stock": swiglu.unpatch,
    "fused": partial(swiglu.patch, recompute=True),
    "fp8": partial(swiglu.patch, fp8=True),
    "mxfp4": partial(swiglu.patch, mxfp4=True),
}


def model_of_each_kind():
    return nn.Sequential(stock_mlp(), stock_mlp(PhiLike), GptOssLike(32).to(DEVICE))


def describe(model):
    """All that patching changes, apart from values."""
    modules = [
        (type(m), sorted(vars(m)), vars(m).get("swiglu"), len(m._state_dict_hooks), len(m._load_state_dict_pre_hooks))
        for m in model.modules()
    ]
    return modules, [(id(p), type(p), p.device, p.shape, p.requires_grad) for p in model.parameters()]


def interrupted(change, at):
    """Whether `change` got as far as its `at`-th call or return, where Python could deliver a Ctrl-C, and got one."""
    events = itertools.count()

    def profile(frame, event, arg):
        if event not in {"call", "c_return"} or frame.f_code.co_filename not in CHANGING_FILES:
            return
        # Generators are left out, since Python discards what is raised in one that it is closing.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and next(events) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        change()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize(("start", "goal"), [("stock", "fp8"), ("fp8", "stock"), ("fp8", "fused"), ("fused", "fp8")])
def test_ctrl_c_anywhere(start, goal):
    model = model_of_each_kind()
    state = copy.deepcopy(model.state_dict())
    STATES[start](model)
    before, want, buffers = describe(model), run(model[:2]), addresses(model)
    for at in itertools.count():
        if not interrupted(partial(STATES[goal], model), at):
            break
        assert describe(model) == before and torch.is_grad_enabled()
        assert start != "fp8" or addresses(model) == buffers
        assert torch.equal(run(model[:2]), want)
    assert at > 100 and describe(model) != before
    swiglu.unpatch(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("start", "goal"), [("stock", "mxfp4"), ("mxfp4", "fp8"), ("fp8", "mxfp4")])
def test_ctrl_c_on_the_way_into_or_out_of_mxfp4(start, goal):
    mlp = stock_mlp(PhiLike, intermediate=32)
    STATES[start](mlp)
    before, want = describe(mlp), run(mlp)
    for at in itertools.count():
        if not interrupted(partial(STATES[goal], mlp), at):
            break
        assert describe(mlp) == before and torch.equal(run(mlp), want)
    assert at > 100 and describe(mlp) != before
    swiglu.unpatch(mlp)
    assert all(p.requires_grad for p in mlp.parameters())


def out_of_memory(monkeypatch, method, failing_calls):
    calls, original = itertools.count(1), getattr(*method)

    def fails(*args):
        if next(calls) in failing_calls:
            raise torch.OutOfMemoryError
        return original(*args)

    monkeypatch.setattr(*method, fails)


def test_patch_runs_out_of_memory(monkeypatch):
    model = model_of_each_kind()
    before, want = describe(model), run(model)
    out_of_memory(monkeypatch, (swiglu.weights.Store, "allocate"), {5})
    with pytest.raises(torch.OutOfMemoryError):
        swiglu.patch(model, fp8=True)
    assert describe(model) == before and torch.equal(run(model), want)


def test_unpatch_makes_room_and_is_undone_if_that_is_not_enough(monkeypatch):
    mlp, stock = pair()
    before, state = describe(mlp), mlp.state_dict()
    out_of_memory(monkeypatch, (FP8Weight, "restore"), {3, 4, 7})
    with pytest.raises(torch.OutOfMemoryError):
        swiglu.unpatch(mlp)
    assert describe(mlp) == before
    for each in (state, stock.state_dict()):
        each["gate_proj.weight"].neg_()
    assert_is_fp8_of(mlp, stock)
    swiglu.unpatch(mlp)
    assert torch.equal(run(mlp), run(stock))


@pytest.mark.gpu
def test_unpatch_on_a_gpu_that_only_has_room_for_fp8():
    model = nn.Sequential(*(stock_mlp(dtype=torch.bfloat16, hidden=2048, intermediate=8192) for _ in range(4)))
    want = model[0].up_proj.weight.detach().cpu()
    swiglu.patch(model, fp8=True)
    before, buffer = describe(model), model[0].up_proj.weight.fp8_data.view(torch.uint8).cpu()
    torch.cuda.empty_cache()
    # The twelve weights need 192 MiB more than their FP8 forms. Cached blocks that are partly free are filled first.
    reserved, litter = torch.cuda.memory_reserved(), []
    while torch.cuda.memory_reserved() == reserved:
        litter.append(torch.empty(2**24, dtype=torch.uint8, device="cuda"))
    limit = torch.cuda.memory_reserved() + 100 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            swiglu.unpatch(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert describe(model) == before
    assert torch.equal(model[0].up_proj.weight.fp8_data.view(torch.uint8).cpu(), buffer)
    swiglu.unpatch(model)
    assert torch.equal(model[0].up_proj.weight.cpu(), want)


def test_patching_runs_no_kernel_so_any_backend_can_be_named_before_the_model_moves():
    stock = stock_mlp()
    mlp = copy.deepcopy(stock).cpu()
    assert swiglu.patch(mlp, fp8=True, backend="cute").patched[""].endswith(", in FP8")
    swiglu.patch(mlp.to(DEVICE), fp8=True)
    assert 1e-3 < error(run(mlp), run(stock)) < 0.1
