"""The TPU kernels: under the TPU interpreter's checks, lowered for real chips, and within their VMEM budget."""

import contextlib
import itertools
import math
import re
import types
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch
from contract.harness import ACTIVATIONS, DEVICE, DTYPES, LAYOUTS, SILU, Op, ops
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import swiglu.jax
from swiglu.kernels.pallas import tpu
from swiglu.kernels.pallas.tpu import blocks, chip
from swiglu.kernels.pallas.tpu.launch import launch

from .bridge import function, step, to_jax, verify

# Two cores share the axes that are marked parallel, in a shuffled order. Memory starts as NaN.
CHECKED = pltpu.InterpretParams(detect_races=True, out_of_bounds_reads="raise", num_cores_or_threads=2, random_seed=0)
MIB = 2**20
# The keys are the values of `device_kind` that JAX knows.
CHIPS = {
    "TPU v2": pltpu.ChipVersion.TPU_V2,
    "TPU v3": pltpu.ChipVersion.TPU_V3,
    "TPU v4": pltpu.ChipVersion.TPU_V4,
    "TPU v4 lite": pltpu.ChipVersion.TPU_V4I,
    "TPU v5 lite": pltpu.ChipVersion.TPU_V5E,
    "TPU v5e": pltpu.ChipVersion.TPU_V5E,
    "TPU v5": pltpu.ChipVersion.TPU_V5P,
    "TPU v5p": pltpu.ChipVersion.TPU_V5P,
    "TPU v6 lite": pltpu.ChipVersion.TPU_V6E,
    "TPU v6e": pltpu.ChipVersion.TPU_V6E,
    "TPU7x": pltpu.ChipVersion.TPU_7X,
    "TPU8i": pltpu.ChipVersion.TPU_8I,
}
LOWERED_FOR = ["TPU v3", "TPU v4", "TPU v5e", "TPU v5p", "TPU v6e"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    pltpu.reset_tpu_interpret_mode_state()


@pytest.fixture
def checked(monkeypatch, capsys):
    """Runs the public functions in the TPU interpreter, with blocks so small that every axis ends in a ragged one."""

    def call(name, arrays, backend, for_gemm, **options):
        return getattr(tpu, name)(*arrays, **options, interpret=CHECKED)

    monkeypatch.setattr(swiglu.jax, "call", call)
    monkeypatch.setattr(swiglu.jax, "_run", swiglu.jax._run.__wrapped__)  # This bypasses jit's cache.
    monkeypatch.setattr(blocks, "MIN_TRANSFER", 2**15)
    monkeypatch.setattr(blocks, "MAX_COLUMNS", 128)
    monkeypatch.setattr(blocks, "gemm_block", lambda *args: (128, 128, 128))
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out  # Before JAX 0.12, a data race is only printed.


@ops("swiglu", "gate_up")
def test_ragged_grids_stay_in_bounds_and_have_no_races(op, checked):
    verify(op, op.inputs((150,), 140, 130, torch.float32 if op.layout == "up_gate" else torch.bfloat16))


def test_the_checks_catch_a_reduction_axis_marked_parallel_and_a_block_out_of_bounds(capsys):
    def run(index, semantics):
        def total(x_ref, y_ref):
            y_ref[...] = x_ref[...]

        x, block = jnp.ones((16, 128)), (8, 128)
        inputs, outputs = [(x, pl.BlockSpec(block, index))], [(x[:8], pl.BlockSpec(block, lambda k: (0, 0)))]
        try:
            jax.block_until_ready(launch(total, (2,), (semantics,), inputs, outputs, CHECKED))
        except Exception as error:
            pltpu.reset_tpu_interpret_mode_state()
            return str(error)
        return capsys.readouterr().out

    assert run(lambda k: (k, 0), "arbitrary") == ""
    assert re.search("race", run(lambda k: (k, 0), "parallel"), re.IGNORECASE)
    assert re.search("out.of.bounds", run(lambda k: (k + 1, 0), "arbitrary"), re.IGNORECASE)


@pytest.mark.parametrize("layout", ["gate_up", "up_gate"])
def test_halves_too_wide_for_whole_rows(layout):
    op = Op("swiglu", layout)
    assert blocks.elementwise_vmem(blocks.elementwise_block(3, 65537, 2, layout), 2, 3) > chip.LARGE_VMEM_BUDGET
    verify(op, op.inputs((3,), 65537), backend="pallas")


def test_blocks_whose_columns_shrank_give_the_right_values():
    op, preferred = Op("swiglu", "interleaved"), blocks.elementwise_block(130, 1900, 4, "interleaved")
    assert blocks.fit_elementwise(preferred, 4, op.layout, 6, chip.vmem_budget()) == (128, 1024) != preferred
    verify(op, op.inputs((130,), 1900, dtype=torch.float32), backend="pallas")


def targeting(kind):
    """Returns a context that names the chip to lower for. With None, no chip is named."""
    if kind is None:
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice(kind, 1, "tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def exported(op, kind, tokens, width, hidden, dtype, **options):
    """Returns the StableHLO of inference and a training step, exported for a TPU of this kind."""
    parts, packed = (1, 2 * width) if op.layout else (2, width)
    shapes = [(tokens, packed)] * parts
    if op.kind == "gate_up":
        shapes = [(tokens, hidden), *[(packed, hidden)] * parts, *[(packed,)] * parts]
    arrays = [
        jax.ShapeDtypeStruct(shape, to_jax(torch.zeros(1, dtype=dtype)).dtype) for shape in [(tokens, width), *shapes]
    ]
    f = function(op, **options)
    with targeting(kind):
        both = jax.jit(lambda dy, *arrays: (f(*arrays), step(f)(dy, *arrays)))
        return jax.export.export(both, platforms=["tpu"])(*arrays).mlir_module()


def kernels(text):
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text))


def vmem_limits(text):
    """Returns the limits, in bytes, that the program's kernels hand to the TPU compiler."""
    return set(map(int, re.findall(r"scoped_memory_configs[^]]*size\\22: ?(\d+)", text)))


def capacity(kind):
    return pltpu.get_tpu_info_for_chip(CHIPS[kind], 1).vmem_capacity_bytes


@pytest.mark.parametrize("kind", LOWERED_FOR)
@ops("swiglu", "gate_up")
def test_an_export_from_this_host_holds_the_real_kernels(op, kind):
    shapes = [(4096, 14336, 4096), (1, 77, 35), (1000, 3420, 896)]
    turn = LAYOUTS.index(op.layout) + LOWERED_FOR.index(kind)
    # Three activations in a row meet every shape and dtype, so without a GPU the cases take turns at the two halves.
    activations = list(enumerate(ACTIVATIONS.values()))
    for i, activation in activations if DEVICE == "cuda" else activations[3 * (turn % 2) :][:3]:
        dtype = DTYPES[(i + turn) % 3]
        text = exported(op, kind, *shapes[i % 3], dtype, activation=activation)
        expected = {"swiglu_forward" if op.kind == "swiglu" else "swiglu_gate_up", "swiglu_backward"}
        if kind == "TPU v3" and dtype == torch.bfloat16:
            expected.discard("swiglu_gate_up")
        assert kernels(text) == expected
        assert max(vmem_limits(text)) < capacity(kind)
        assert "while" not in text  # The interpreter would have turned the grid into a while loop.


@pytest.mark.parametrize("kind", CHIPS)
def test_the_budget_and_the_refusals_agree_with_what_jax_knows_of_the_chip(kind):
    with targeting(kind):
        info = pltpu.get_tpu_info()
        assert chip.generation() == info.generation
        assert chip.vmem_budget() == min(32 * MIB, info.vmem_capacity_bytes - MIB)
        for dtype in (jnp.bfloat16, jnp.float32):
            assert (chip.gemm_refusal(dtype) is None) == info.is_matmul_supported(dtype, dtype)


@pytest.mark.parametrize("kind", [None, "TPU v99"])
def test_an_unknown_chip_gets_a_budget_that_fits_every_known_one(kind):
    with targeting(kind):
        budget = chip.vmem_budget()
    assert all(budget < pltpu.get_tpu_info_for_chip(version, 1).vmem_capacity_bytes for version in pltpu.ChipVersion)


def test_one_chips_lowering_is_not_reused_for_the_next():
    for kind, budget in [("TPU v5e", 32), ("TPU v4", 15), ("TPU v6e", 32), (None, 15)]:
        assert vmem_limits(exported(Op("gate_up", None), kind, 2048, 1024, 512, torch.bfloat16)) == {budget * MIB}


def test_the_attached_chip_is_the_target_unless_a_mesh_names_another(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(device_kind="TPU v5 lite")])
    assert chip.vmem_budget() == 32 * MIB
    with targeting("TPU v4"):
        assert chip.vmem_budget() == 15 * MIB


@pytest.mark.parametrize("kind", ["TPU v2", "TPU v3"])
def test_without_a_bfloat16_matmul_the_default_is_xla_and_pallas_says_why(kind):
    arguments = Op("gate_up", None), kind, 256, 256, 256
    assert kernels(exported(*arguments, torch.bfloat16)) == {"swiglu_backward"}
    assert "swiglu_gate_up" in kernels(exported(*arguments, torch.float32, backend="pallas"))
    with pytest.raises(RuntimeError, match=f"no bfloat16 matmul on {kind}"):
        exported(*arguments, torch.bfloat16, backend="pallas")


@pytest.mark.parametrize(
    ("kind", "widest_forward", "widest_backward"), [("TPU v4", 22272, 17536), ("TPU v5e", 47616, 37376)]
)
def test_halves_too_wide_for_the_chip_are_left_to_xla_unless_pallas_is_asked_for(kind, widest_forward, widest_backward):
    def found(width, **options):
        return kernels(exported(Op("swiglu", "gate_up"), kind, 4096, width, 0, torch.bfloat16, **options))

    assert found(widest_backward) == {"swiglu_forward", "swiglu_backward"}
    assert found(widest_backward + 1) == found(widest_forward) == {"swiglu_forward"}
    assert found(widest_forward + 1) == set()
    assert found(widest_forward + 1, backend="pallas") == {"swiglu_forward", "swiglu_backward"}


sizes = st.one_of(st.integers(1, 300), st.integers(1, 2**17))
budgets = st.sampled_from([chip.SMALL_VMEM_BUDGET, chip.LARGE_VMEM_BUDGET])


@settings(max_examples=300)
@given(sizes, sizes, sizes, st.sampled_from([2, 4]), st.sampled_from(LAYOUTS), budgets)
def test_blocks_are_whole_tiles_within_the_budget(tokens, width, hidden, itemsize, layout, budget):
    step = blocks.row_step(itemsize, layout)
    block = blocks.fit_elementwise(
        blocks.elementwise_block(tokens, width, itemsize, layout), itemsize, layout, 6, budget
    )
    if block is None:
        assert layout in ("gate_up", "up_gate")
        assert blocks.elementwise_vmem((step, width), itemsize, 6) > budget
    else:
        rows, columns = block
        assert rows > 0 and rows % step == rows * itemsize % 32 == 0
        assert columns == width if layout in ("gate_up", "up_gate") else columns % 128 == 0
        assert blocks.elementwise_vmem(block, itemsize, 6) <= budget
    preferred = blocks.gemm_block(tokens, width, hidden, itemsize, layout)
    rows, columns, depth = block = blocks.fit_gemm(preferred, itemsize, 3, budget)
    assert rows > 0 and rows % step == columns % 128 == depth % 128 == 0
    assert blocks.gemm_vmem(block, itemsize, 3) <= budget
    assert block == preferred or budget == chip.SMALL_VMEM_BUDGET


@pytest.mark.parametrize(("itemsize", "layout"), list(itertools.product([2, 4], LAYOUTS)))
def test_preferred_blocks_of_large_inputs_move_half_a_mebibyte_per_transfer(itemsize, layout):
    for width in (768, 3420, 11008, 14336):
        assert math.prod(blocks.elementwise_block(4096, width, itemsize, layout)) * itemsize >= 2**19
        rows, columns, depth = blocks.gemm_block(4096, width, 4096, itemsize, layout)
        assert min(rows * depth, columns * depth, rows * columns) * itemsize >= 2**19


@pytest.fixture
def launches(monkeypatch):
    """Replaces `pallas_call`, and lists each launch's bytes of buffers and scratch, its block of y, and its limit."""
    found = []

    def pallas_call(kernel, *, in_specs, out_specs, out_shape, scratch_shapes, compiler_params, **_):
        elements = sum(math.prod(filter(None, spec.block_shape)) for spec in in_specs + out_specs)
        used = 2 * elements * out_shape[0].dtype.itemsize + 4 * sum(math.prod(s.shape) for s in scratch_shapes)
        found.append((used, out_specs[-1].block_shape, compiler_params.vmem_limit_bytes))
        assert compiler_params.dimension_semantics[2:] == (("arbitrary",) if scratch_shapes else ())
        return lambda *arrays: [jnp.zeros(x.shape, x.dtype) for x in out_shape]

    monkeypatch.setattr(pl, "pallas_call", pallas_call)
    return found


def trace_launchers(op, width, dtype):
    """Calls the launchers as the torch backend does: for inference, and then for training with every output."""
    packed = 2 * width if op.layout else width
    shapes = (4096, packed), (4096, width), (4096, 4096), (packed, 4096)
    h, y, x, w = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    h_up, w_up = (None, None) if op.layout else (h, w)
    options = {"layout": op.layout, "activation": SILU, "interpret": False}
    if op.kind == "swiglu":
        jax.eval_shape(partial(tpu.forward, **options), h, h_up)
        jax.eval_shape(partial(tpu.backward, wanted=(True, not op.layout, True), **options), y, h, h_up)
    else:
        for keep in (False, True):
            jax.eval_shape(partial(tpu.gate_up, keep=keep, **options), x, w, w_up, None, None)


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5p"])
@ops("swiglu", "gate_up")
def test_the_real_buffers_and_the_allowance_for_temporaries_fit_the_chip(op, kind, launches):
    with targeting(kind):
        for width, dtype in itertools.product((1920, 14336, 28672, 53248), (jnp.bfloat16, jnp.float16, jnp.float32)):
            trace_launchers(op, width, dtype)
    assert len(launches) == 24
    for used, block, limit in launches:
        assert used + 4 * blocks.TEMPORARIES * math.prod(block) <= limit < capacity(kind)


@ops("swiglu", "gate_up")
def test_the_arithmetic_counts_the_buffers_that_the_kernels_have(op, launches, monkeypatch):
    monkeypatch.setattr(blocks, "TEMPORARIES", 0)
    trace_launchers(op, 4096, jnp.bfloat16)
    if op.kind == "swiglu":
        block = blocks.elementwise_block(4096, 4096, 2, op.layout)
        counted = [blocks.elementwise_vmem(block, 2, operands) for operands in (3, 6)]
    else:
        block = blocks.gemm_block(4096, 4096, 4096, 2, op.layout)
        biases = 2 * 2 * 16 * 512 * 2  # The arithmetic counts two biases, each padded to a tile. These calls have none.
        counted = [blocks.gemm_vmem(block, 2, outputs) - biases for outputs in (1, 3)]
    assert [used for used, _, _ in launches] == counted
