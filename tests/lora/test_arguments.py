"""Bad adapters get an error that names them as the caller wrote them, before anything is launched."""

import pytest
import torch
from contract.harness import launches

from swiglu import LoRA

from .harness import CASES, DENSE, ROUTED, cases, leaves


def refused(case, t, error, message, **options):
    for tensors in (t, leaves(t)):
        with launches() as started, pytest.raises(error, match=message):
            case(tensors, **options)
        assert not started


def resized(m, dim, size):
    return m.new_zeros([size if i == dim % m.ndim else n for i, n in enumerate(m.shape)])


DOWN = r"lora\['down'\]"
BAD = {
    "a tuple": (tuple, TypeError, rf"{DOWN} must be a swiglu.LoRA, but is a tuple"),
    "no b": (lambda d: d._replace(b=None), TypeError, rf"{DOWN} needs both a and b"),
    "a list": (lambda d: d._replace(a=d.a.tolist()), TypeError, rf"{DOWN}.a must be a torch.Tensor, but is a list"),
    "integers": (lambda d: d._replace(b=d.b.int()), TypeError, rf"{DOWN}.b is torch.int32, but must be one of"),
    "FP8": (lambda d: d._replace(a=d.a.to(torch.float8_e4m3fn)), TypeError, rf"{DOWN}.a is torch.float8_e4m3fn"),
    "sparse": (lambda d: d._replace(a=d.a.to_sparse()), TypeError, rf"{DOWN}.a must be a dense tensor"),
    "elsewhere": (lambda d: d._replace(a=d.a.to("meta")), ValueError, rf"x is on .* but {DOWN}.a is on meta"),
    "swapped": (lambda d: d._replace(a=d.b, b=d.a), ValueError, rf"{DOWN}.a has shape .*: expected"),
    "two ranks": (lambda d: d._replace(b=resized(d.b, -1, 7)), ValueError, rf"{DOWN}.a has .* but {DOWN}.b has"),
    "b's rows": (lambda d: d._replace(b=resized(d.b, -2, 7)), ValueError, rf"w_down has .* but {DOWN}.b has"),
    "too few axes": (lambda d: d._replace(a=d.a[0]), ValueError, rf"{DOWN}.a has shape .*: expected"),
    "too many axes": (lambda d: d._replace(b=d.b[None]), ValueError, rf"{DOWN}.b has shape .*: expected"),
    "rank 0": (lambda d: LoRA(resized(d.a, -2, 0), resized(d.b, -1, 0)), ValueError, "rank must be from 1 to 256"),
    "rank 257": (lambda d: LoRA(resized(d.a, -2, 257), resized(d.b, -1, 257)), ValueError, "from 1 to 256"),
    "a tensor as scale": (lambda d: d._replace(scale=torch.ones(())), TypeError, "Python numbers .* Tensor and float"),
    "no dropout": (lambda d: d._replace(dropout=None), TypeError, "Python numbers .* float and NoneType"),
    "NaN as scale": (lambda d: d._replace(scale=torch.nan), ValueError, "a finite scale .* nan"),
    "dropout in percent": (lambda d: d._replace(dropout=5), ValueError, "a dropout from 0 to 1, but has 1.25 and 5"),
}


@cases("mlp", "recompute", "experts")
@pytest.mark.parametrize(("spoil", "error", "message"), BAD.values(), ids=BAD)
def test_a_bad_adapter(case, spoil, error, message):
    t = case.inputs()
    case(t, backend="torch")  # A plan that has been kept must not let the next call through.
    refused(case, t, error, message, lora=case.adapters(t) | {"down": spoil(case.adapters(t)["down"])}, backend="torch")


@pytest.mark.parametrize(
    ("name", "key"), [("mlp", "gate"), ("mlp", "up"), ("packed", "gate_up"), ("experts", "gate_up")]
)
@pytest.mark.parametrize(("matrix", "dim"), [("A", -1), ("B", -2), ("B", -1)])
def test_a_wrong_size_is_named_by_its_key(name, key, matrix, dim):
    t = CASES[name].inputs()
    t[f"{matrix}_{key}"] = resized(t[f"{matrix}_{key}"], dim, 6)
    refused(CASES[name], t, ValueError, rf"lora\['{key}'\].{matrix.lower()} has shape .*6.*: expected")


@pytest.mark.parametrize(
    ("name", "key"), [("mlp", "gate_up"), ("mlp", "gate_proj"), ("packed", "up"), ("packed", None), ("experts", "gate")]
)
def test_a_projection_that_the_call_does_not_have(name, key):
    case, t = CASES[name], CASES[name].inputs()
    refused(case, t, ValueError, rf"the key {key!r}, .* 'down'\)", lora={key: case.adapters(t)["down"]})


@cases("mlp", "experts")
def test_an_adapter_without_its_key(case):
    t = case.inputs()
    refused(case, t, TypeError, "lora must be a dict .* but is a LoRA", lora=case.adapters(t)["down"])


def test_experts_need_an_adapter_each_and_take_no_dropout():
    t = ROUTED.inputs()
    refused(ROUTED, t | {"A_down": t["A_down"][:3]}, ValueError, rf"w has shape \(4, .* but {DOWN}.a has shape \(3, ")
    refused(ROUTED, t, ValueError, "no adapter with dropout", lora=ROUTED.adapters(t, {"gate_up": 0.1}))
    refused(ROUTED, t, ValueError, "pallas", backend="pallas")


@cases("mlp", "experts")
def test_the_base_is_checked_as_it_is_without_adapters(case):
    t = case.inputs()
    refused(case, t | {"w_down": t["w_down"].half()}, TypeError, "x is torch.bfloat16 but w_down is torch.float16")
    refused(case, t | {"x": t["x"][:, 1:]}, ValueError, "x has shape")
    refused(case, t, ValueError, "unknown backend 'cuda'", backend="cuda")


@pytest.mark.parametrize("name", ["x", "w_down", "A_up"])
def test_dtensors_are_refused(name):
    class DTensor(torch.Tensor):
        """The package knows them by their name, and a real one needs a process group."""

    t = DENSE.inputs()
    with pytest.raises(TypeError, match="adapters cannot be fused on DTensors"):
        DENSE(t | {name: t[name].as_subclass(DTensor)})
