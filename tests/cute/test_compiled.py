"""What the CuTe kernels compile to, with no GPU. The cases cover every activation, dtype, layout and tile."""

import ast
import importlib.util
import itertools
import math
from pathlib import Path

import pytest
import torch

pytest.importorskip("cutlass")

from swiglu import Activation, course
from swiglu.activation import resolve
from swiglu.kernels import costs
from swiglu.kernels.cute import launch
from swiglu.kernels.cute.backend import CuteBackend
from swiglu.kernels.cute.gemm import tiles
from swiglu.kernels.interface import Activate, ActivateBackward, DownBackward, GateUp, Options, Quantization

backend = CuteBackend()
ACTIVATIONS = [*map(resolve, ("silu", "gpt_oss", "gelu_tanh", "gelu", "relu")), Activation("gelu_tanh", approx=True)]
LAYOUTS = (None, "gate_up", "up_gate", "interleaved")
BF16, F16, F32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def pair(layout, *shape, dim=-1, dtype=BF16):
    if layout is None:
        return empty(*shape, dtype=dtype), empty(*shape, dtype=dtype)
    return torch.cat([empty(*shape, dtype=dtype)] * 2, dim), None


def report(launcher, gpu="H100"):
    compiled = course.compile_report(*launch.traceable(launcher.variant), gpu=gpu)
    assert compiled.fits
    assert compiled.spills == compiled.count(r"\.f64") == 0
    return compiled


def elementwise(layout, dtype, width, activation=ACTIVATIONS[0], gpu="H100"):
    x, y = pair(layout, 4, width, dtype=dtype), empty(4, width, dtype=dtype)
    forward = report(backend.activate(Activate(*x, y), Options(activation, layout)), gpu)
    return forward, report(backend.activate_backward(ActivateBackward(y, *x, *x), Options(activation, layout)), gpu)


@pytest.mark.parametrize(
    ("layout", "dtype", "activation", "gpu"),
    [
        (*case, ACTIVATIONS[(i + i // 6) % 6], ("H100", "A100")[i % 2])
        for i, case in enumerate(itertools.product(LAYOUTS, (BF16, F16, F32)))
    ],
    ids=str,
)
def test_elementwise_kernels_move_sixteen_bytes_at_a_time(layout, dtype, activation, gpu):
    forward, backward = elementwise(layout, dtype, 768, activation, gpu)
    assert set(forward.loads) == set(backward.stores) == {128}
    assert (forward.count("tanh.approx") > 0) == activation.approx


@pytest.mark.parametrize(("width", "bits"), [(3420, 64), (1366, 32), (77, 16)])
def test_vectors_narrow_with_the_second_halfs_alignment(width, bits):
    for compiled in elementwise("gate_up", BF16, width):
        assert set(compiled.loads) == set(compiled.stores) == {bits}


def assert_overlapped(compiled, steps, rank):
    """When ptxas gives up on overlapping them, it fences every wgmma, and not only each step's first.

    In some kernels with an adapter, it puts two more fences round a tile's first wgmma.
    """
    extra = compiled.count(r"WARPGROUP\.ARRIVE", code="sass") - steps - rank // math.gcd(rank, 64)
    assert extra in ((0, 2) if rank else (0,))


def assert_pipelined(compiled, tile, steps=1, rank=0):
    assert {"init", "arrive.expect_tx", "try_wait"} <= set(compiled.barriers)
    assert compiled.count("setmaxnreg") == 2
    assert compiled.count(rf"[HQ]GMMA\.64x{tile.n}x", code="sass") == (4 * steps + rank // 16) * tile.m // 64
    assert_overlapped(compiled, steps, rank)


def cover(table):
    """Each tile once as inference meets it most, and then the widest, which is shortest of registers, in every form."""
    widest = next(iter(table))
    return [(tile, None, BF16, ACTIVATIONS[0], False, 0) for tile in table] + [
        (widest, LAYOUTS[(i + 2) % 4], (F16, BF16)[i % 2], activation, True, rank)
        for i, (activation, rank) in enumerate(zip(ACTIVATIONS, (32, 0, 128, 0, 48, 0), strict=True))
    ]


@pytest.mark.parametrize(("tile", "layout", "dtype", "activation", "extras", "rank"), cover(tiles.GATE_UP), ids=str)
def test_gate_up(tile, layout, dtype, activation, extras, rank):
    w, y = pair(layout, 96, 64, dim=0, dtype=dtype), empty(4, 96, dtype=dtype)
    b, h = (pair(layout, *shape, dtype=dtype) if extras else (None, None) for shape in ((96,), (4, 96)))
    operands = GateUp(empty(4, 64, dtype=dtype), *w, *b, y, *h)
    if rank:
        gate, up = pair(layout, rank, 96, dtype=dtype)
        operands = operands._replace(u=empty(4, rank, dtype=dtype), factor_gate=gate, factor_up=up)
    with costs.forced(tile):
        compiled = report(backend.gate_up(operands, Options(activation, layout)))
    assert_pipelined(compiled, tile, rank=rank)
    assert rank or compiled.count("UTMALDG", code="sass") == 3  # the tokens and the two weights, wherever those lie
    assert compiled.count("UTMASTG", code="sass") > 0 == compiled.count(r"\bSTG", code="sass")


@pytest.mark.parametrize(
    ("tile", "layout", "dtype", "activation", "extras", "rank"), cover(tiles.DOWN_BACKWARD), ids=str
)
def test_down_backward(tile, layout, dtype, activation, extras, rank):
    h, y = pair(layout, 4, 96, dtype=dtype), empty(4, 96, dtype=dtype) if extras else None
    d_out, w_down = empty(4, 64, dtype=dtype), empty(64, 96, dtype=dtype)
    adapter = (empty(4, rank, dtype=dtype), empty(rank, 96, dtype=dtype)) if rank else ()
    operands = DownBackward(d_out, w_down, *h, *h, y, *adapter)
    with costs.forced(tile):
        compiled = report(backend.down_backward(operands, Options(activation, layout)))
    assert_pipelined(compiled, tile, rank=rank)
    assert set(compiled.loads) == {128}


@pytest.mark.parametrize("tile", tiles.GATE_UP_FP8, ids=str)
@pytest.mark.parametrize(("dtype", "out", "activation"), [(E4M3, E4M3, 0), (E5M2, F16, 1), (E4M3, BF16, 3)], ids=str)
def test_gate_up_in_fp8(tile, dtype, out, activation):
    one, x, w = empty(dtype=F32), empty(128, 64, dtype=dtype), empty(192, 64, dtype=dtype)
    scales = {"x_scale": one, "w_scale": one, "y_scale": None if out == BF16 else one, "actual_scale": one}
    operands = GateUp(x, w, None, empty(192) if activation else None, None, empty(128, 96, dtype=out), **scales)
    with costs.forced(tile):
        compiled = report(backend.gate_up(operands, Options(ACTIVATIONS[activation], "gate_up", Quantization(out))))
    assert_pipelined(compiled, tile, steps=2)
    # Some versions of ptxas drop this conversion without a word.
    assert compiled.count(r"F2FP\.SATFINITE", code="sass") == (tile.n // 8 if out == E4M3 else 0)


def test_a_new_token_count_compiles_nothing_beyond_a_handful_of_variants():
    w, meta = pair(None, 14336, 4096, dim=0), {"dtype": BF16, "device": "meta"}
    gemms, activations = set(), set()
    for tokens in (n * n for n in range(1, 130)):
        x, y = torch.empty(tokens, 4096, **meta), torch.empty(tokens, 14336, **meta)
        gemms.add(backend.gate_up(GateUp(x, *w, None, None, y), Options(ACTIVATIONS[0], None)).variant)
        activations.add(backend.activate(Activate(y, y, y), Options(ACTIVATIONS[0], None)).variant)
    assert 1 < len(gemms) <= 6
    assert len(activations) == 1


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads an activation's kernel as a new process would, and returns whether it had to be compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, compile = empty(4, 64), launch.cute.compile

    def load(name="silu"):
        compilations = []
        monkeypatch.setattr(launch.cute, "compile", lambda *a, **k: compilations.append(1) or compile(*a, **k))
        variant = backend.activate(Activate(x, x, x), Options(resolve(name), None)).variant
        assert callable(launch.load.__wrapped__(variant, "sm_90a"))
        return bool(compilations)

    return load


def test_a_compiled_kernel_is_kept_on_disk(load, tmp_path):
    assert [load("silu"), load("relu"), load("silu")] == [True, True, False]
    assert len({path.read_bytes() for path in tmp_path.rglob("*.o")}) == 2


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_truncated_file_is_built_again(load, tmp_path, keep):
    load()
    (path,) = tmp_path.rglob("*.o")
    part = path.read_bytes()[:keep]
    path.unlink()  # The loaded kernel may have this file mapped.
    path.write_bytes(part)
    assert [load(), load()] == [True, False]


def test_another_cpu_does_not_get_this_ones_host_code(load, monkeypatch):
    assert any("sse2" in features or "asimd" in features for features in launch._host_cpu())
    load()
    monkeypatch.setattr(launch, "_host_cpu", lambda: ("x86_64", "sse2 avx2"))
    assert load()


def test_the_key_covers_every_file_that_a_kernel_imports():
    covered = set(launch.source_files())
    for file in Path(launch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("swiglu"):
                assert Path(importlib.util.find_spec(node.module).origin) in covered
