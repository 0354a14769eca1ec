"""What the CuTe kernels compile to, with no GPU. The cases cover every activation, dtype, layout and tile."""

import itertools

import pytest
import torch

pytest.importorskip("cutlass")

from swiglu import Activation, course
from swiglu.activation import resolve
from swiglu.flex.ops import Format
from swiglu.kernels.cute import backend, launch
from swiglu.kernels.cute.gemm import tiles

ACTIVATIONS = [*map(resolve, ("silu", "gpt_oss", "gelu_tanh", "gelu", "relu")), Activation("gelu_tanh", approx=True)]
LAYOUTS = (None, "gate_up", "up_gate", "interleaved")
BF16, F16, F32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def pair(layout, *shape, dim=-1, dtype=BF16):
    if layout is None:
        return empty(*shape, dtype=dtype), empty(*shape, dtype=dtype)
    return torch.cat([empty(*shape, dtype=dtype)] * 2, dim), None


def report(launcher, *tensors, gpu="H100"):
    compiled = course.compile_report(*launch.traceable(launcher.variant(tensors)[0]), gpu=gpu)
    assert compiled.fits
    assert compiled.spills == compiled.count(r"\.f64") == 0
    return compiled


def elementwise(layout, dtype, width, activation=ACTIVATIONS[0], gpu="H100"):
    x, y = pair(layout, 4, width, dtype=dtype), empty(4, width, dtype=dtype)
    forward = report(backend.forward(layout, activation), *x, y, gpu=gpu)
    return forward, report(backend.backward(layout, activation), y, *x, *x, None, gpu=gpu)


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


def assert_pipelined(compiled, tile, steps=1):
    assert {"init", "arrive.expect_tx", "try_wait"} <= set(compiled.barriers)
    assert compiled.count("setmaxnreg") == 2
    assert compiled.count(rf"[HQ]GMMA\.64x{tile.n}x", code="sass") == 4 * steps * tile.m // 64
    # When ptxas gives up on overlapping them, it fences every wgmma, and not only each step's first.
    assert compiled.count(r"WARPGROUP\.ARRIVE", code="sass") == steps


def cover(table):
    """Each tile once as inference meets it most, and then the widest, which is shortest of registers, in every form."""
    widest = next(iter(table))
    return [(tile, None, BF16, ACTIVATIONS[0], False) for tile in table] + [
        (widest, LAYOUTS[(i + 2) % 4], (F16, BF16)[i % 2], activation, True) for i, activation in enumerate(ACTIVATIONS)
    ]


@pytest.mark.parametrize(("tile", "layout", "dtype", "activation", "extras"), cover(tiles.GATE_UP), ids=str)
def test_gate_up(tile, layout, dtype, activation, extras, monkeypatch):
    monkeypatch.setattr(tiles, "gate_up", lambda *args: tile)
    w, y = pair(layout, 96, 64, dim=0, dtype=dtype), empty(4, 96, dtype=dtype)
    b, h = (pair(layout, *shape, dtype=dtype) if extras else (None, None) for shape in ((96,), (4, 96)))
    compiled = report(backend.gate_up(layout, activation, False), empty(4, 64, dtype=dtype), *w, *b, y, *h)
    assert_pipelined(compiled, tile)
    assert compiled.count("UTMALDG", code="sass") == 3  # the tokens and the two weights, wherever those lie
    assert compiled.count("UTMASTG", code="sass") > 0 == compiled.count(r"\bSTG", code="sass")


@pytest.mark.parametrize(("tile", "layout", "dtype", "activation", "extras"), cover(tiles.DOWN_BACKWARD), ids=str)
def test_down_backward(tile, layout, dtype, activation, extras, monkeypatch):
    monkeypatch.setattr(tiles, "down_backward", lambda *args: tile)
    h, y = pair(layout, 4, 96, dtype=dtype), empty(4, 96, dtype=dtype) if extras else None
    d_out, w_down = empty(4, 64, dtype=dtype), empty(64, 96, dtype=dtype)
    compiled = report(backend.down_backward(layout, activation, False), d_out, w_down, *h, *h, y)
    assert_pipelined(compiled, tile)
    assert set(compiled.loads) == {128}


@pytest.mark.parametrize("tile", tiles.FP8, ids=str)
@pytest.mark.parametrize(("dtype", "out", "activation"), [(E4M3, E4M3, 0), (E5M2, F16, 1), (E4M3, BF16, 3)], ids=str)
def test_flex_gate_up(tile, dtype, out, activation, monkeypatch):
    monkeypatch.setattr(tiles, "flex_gate_up", lambda *args: tile)
    one, launcher = empty(dtype=F32), backend.flex_gate_up("gate_up", ACTIVATIONS[activation], Format(out, True, True))
    inputs = empty(128, 64, dtype=dtype), one, empty(192, 64, dtype=dtype), one, empty(192) if activation else None
    compiled = report(launcher, *inputs, None if out == BF16 else one, None, empty(128, 96, dtype=out), one, None)
    assert_pipelined(compiled, tile, steps=2)
    # Some versions of ptxas drop this conversion without a word.
    assert compiled.count(r"F2FP\.SATFINITE", code="sass") == (tile.n // 8 if out == E4M3 else 0)


def test_a_new_token_count_compiles_nothing_beyond_a_handful_of_variants():
    w, meta = pair(None, 14336, 4096, dim=0), {"dtype": BF16, "device": "meta"}
    products, activations = set(), set()
    for tokens in (n * n for n in range(1, 130)):
        x, y = torch.empty(tokens, 4096, **meta), torch.empty(tokens, 14336, **meta)
        products.add(backend.gate_up(None, ACTIVATIONS[0], False).variant((x, *w, None, None, y, None, None))[0])
        activations.add(backend.forward(None, ACTIVATIONS[0]).variant((y, y, y))[0])
    assert 1 < len(products) <= 6
    assert len(activations) == 1


def test_a_compiled_kernel_is_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = empty(4, 64)
    silu, relu = (backend.forward(None, resolve(name)).variant((x, x, x))[0] for name in ("silu", "relu"))
    for variant in (silu, relu):
        launch.load.__wrapped__(variant, "sm_90a")
    assert len({path.read_bytes() for path in tmp_path.rglob("*.o")}) == 2
    monkeypatch.delattr(launch.cute, "compile")
    assert callable(launch.load.__wrapped__(silu, "sm_90a"))
