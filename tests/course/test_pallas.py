"""Plans of TPU kernels, and JAX profiles with the CPU standing in for a TPU and for a Hopper GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch
from cells import Edit
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from swiglu import course
from swiglu.course import pallas, solution
from swiglu.course.exercises import find
from swiglu.course.grading.verdict import grade
from swiglu.course.pallas import profile
from swiglu.course.profiles import records
from swiglu.course.profiles.profile import METADATA

X, ROW = jax.ShapeDtypeStruct((20, 300), jnp.float32), jax.ShapeDtypeStruct((1, 300), jnp.float32)


def add_kernel(x_ref, row_ref, y_ref):
    y_ref[...] = x_ref[...] + row_ref[...]


def add(x, row, rows_last=False, block=(8, 128), extra=0):
    order = reversed if rows_last else tuple
    spec = pl.BlockSpec(block, lambda *ids: tuple(order(ids)))
    row_spec = pl.BlockSpec((1, block[1]), lambda *ids: (0, tuple(order(ids))[1]))
    grid = tuple(order((pl.cdiv(20, block[0]) + extra, pl.cdiv(300, block[1]))))
    return pl.pallas_call(add_kernel, X, grid=grid, in_specs=[spec, row_spec], out_specs=spec, interpret=True)(x, row)


@pytest.mark.parametrize(("rows_last", "times"), [(False, 3), (True, 1)])
def test_a_block_that_stays_is_not_copied_and_a_ragged_one_is_cut_short(rows_last, times):
    plan = pallas.plan(add, X, ROW, rows_last=rows_last)
    assert (plan.steps, plan.bytes) == (9, 4 * 300 * (2 * 20 + times))
    assert plan.vmem == 3 * 2 * 8 * 128 * 4  # a single row takes a whole tile
    assert plan.hazard() is None


def test_a_jitted_function_is_seen_although_jax_has_traced_it_before():
    function = jax.jit(add)
    function(jnp.ones(X.shape), jnp.ones(ROW.shape))
    assert pallas.plan(function, X, ROW).kernel == "add_kernel"
    assert "tpu_custom_call" in pallas.lowered_for_tpu(function, X, ROW)
    assert function(jnp.ones(X.shape), jnp.ones(ROW.shape)).min() == 2


def test_refusals_name_the_step_or_the_block_and_no_path():
    with pytest.raises(course.OutOfBounds, match=r"Grid step \(3, 0\) of add_kernel asks for block \(3, 0\) of x"):
        pallas.plan(add, X, ROW, extra=1)
    with pytest.raises(course.CompileError, match=r"add_kernel has block shape \(12, 200\)"):
        pallas.lowered_for_tpu(add, X, ROW, block=(12, 200))
    with pytest.raises(ValueError, match="does 0 times"):
        pallas.plan(jnp.add, X, ROW)


def test_a_blank_in_a_gradient_rule_is_not_attempted():
    answer = Edit("(2 * relu * up * dy)", "(...)").apply(solution("08.5").text)
    assert grade(find("08.5"), answer).status == "not attempted"


def double(x):
    return x + x


def triple(x):
    return 3 * x


def operands(tokens):
    return [jax.ShapeDtypeStruct((tokens, 128), jnp.bfloat16)]


FUNCTIONS, SHAPES = {"XLA": double, "again": double, "wrong": triple}, [{"tokens": 8}]
on_tpu = partial(pallas.tpu_profile, FUNCTIONS, operands, shapes=SHAPES, how="a guess")
on_gpu = partial(pallas.gpu_profile, "09_double", FUNCTIONS, operands, shapes=SHAPES)


@pytest.fixture
def shown(monkeypatch, tmp_path):
    shown = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("IPython.display.display", lambda data, **k: shown.append((data["text/plain"], k["metadata"])))
    return shown


def test_without_a_tpu_times_are_modelled_and_claim_no_record(shown):
    assert on_tpu(model=lambda tokens: {"XLA": 2.0 * tokens}).us("XLA") == 16
    assert shown == [("*Modelled, not measured: a guess.*", None)]


def test_on_a_tpu_the_same_cell_checks_and_measures(shown, monkeypatch, tmp_path):
    monkeypatch.setattr(profile, "has_tpu", lambda: True)
    times = on_tpu(model=None)
    assert times.quantiles("again").samples == 10 and times.us("again") > 0
    assert shown[0][0].startswith(f"*Measured now on {jax.devices()[0].device_kind}.*")
    assert "wrong at tokens=8: ValueError: result 0 is wrong" in shown[0][0]
    assert not list(tmp_path.iterdir())


def test_a_gpu_that_jax_cannot_use_replays(shown, monkeypatch):
    monkeypatch.setattr(records, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend GPU")
    monkeypatch.setattr(profile, "has_hopper", lambda: True)
    monkeypatch.setenv(records.MODE, "record")
    measured = on_gpu().us("XLA")
    monkeypatch.setattr(profile, "has_hopper", lambda: False)
    with pytest.raises(RuntimeError, match="can run 09_double"):
        on_gpu()
    monkeypatch.delenv(records.MODE)
    assert on_gpu().us("XLA") == measured
    assert [metadata[METADATA]["status"] for _, metadata in shown] == ["live", "recorded"]
    assert f"JAX {jax.__version__}" in shown[1][0]


def test_a_grid_spec_is_planned_as_its_parts_are():
    def scaled_kernel(scale_ref, x_ref, y_ref):
        y_ref[...] = scale_ref[0] * x_ref[...]

    def scaled(scale, x, index_map):
        spec = pl.BlockSpec((8, 128), index_map)
        grid_spec = pltpu.PrefetchScalarGridSpec(1, grid=(3, 3), in_specs=[spec], out_specs=spec)
        return pl.pallas_call(scaled_kernel, X, grid_spec=grid_spec)(scale, x)

    scale = jax.ShapeDtypeStruct((1,), jnp.int32)
    plan = pallas.plan(scaled, scale, X, index_map=lambda i, j, scale_ref: (i, j))
    assert (plan.steps, plan.bytes, [x.name for x in plan.operands]) == (9, 2 * 4 * 20 * 300, ["x", "y"])
    with pytest.raises(ValueError, match="cannot read prefetched scalars"):
        pallas.plan(scaled, scale, X, index_map=lambda i, j, scale_ref: (scale_ref[0], j))
