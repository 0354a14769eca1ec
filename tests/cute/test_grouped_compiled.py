"""What the grouped CuTe GEMMs compile to, with no GPU, and which calls their planners take.

The cases are a cover: every tile, layout and storage order appears, and each kernel in both orders.
Each kernel that takes an adapter appears with one and without.
"""

import re

import pytest
import torch

pytest.importorskip("cutlass")

from swiglu import course
from swiglu.activation import resolve
from swiglu.kernels import grouped
from swiglu.kernels.cute import launch
from swiglu.kernels.cute.backend import CuteBackend
from swiglu.kernels.cute.gemm import matrices
from swiglu.kernels.cute.gemm.tiles import Tile
from swiglu.kernels.cute.sorted_rows import GathersFirst
from swiglu.kernels.interface import Options, Refusal

from .test_compiled import assert_overlapped

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS, K = 4, 2
TINY, SMALL, MEDIUM, LARGE = 2, 32, 256, 2048  # These are mean rows per expert.
RECORDS = {
    "gate_up": grouped.GroupedGateUp,
    "linear": grouped.GroupedLinear,
    "down_backward": grouped.GroupedDownBackward,
    "wgrad": grouped.GroupedWgrad,
}
GPT_OSS = {"layout": "interleaved", "activation": "gpt_oss", "transposed": True, "bias": True}
kernels = pytest.mark.parametrize("kernel", RECORDS)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan(
    kernel,
    mean_rows=MEDIUM,
    hidden=768,
    width=384,
    dtype=BF16,
    layout="gate_up",
    activation="silu",
    transposed=False,
    bias=False,
    only_if_faster=False,
    rank=0,
    **given,
):
    """The kernel's plan for one layer. `given` replaces operands by name."""
    rows = mean_rows * EXPERTS

    def stack(out, inner):
        return empty(EXPERTS, inner, out, dtype=dtype).mT if transposed else empty(EXPERTS, out, inner, dtype=dtype)

    x, y, h = (empty(*shape, dtype=dtype) for shape in ((rows // K, hidden), (rows, width), (rows, 2 * width)))
    b = empty(EXPERTS, 2 * width, dtype=dtype) if bias else None
    sums = {"weights": empty(rows // K, K), "partials": empty(rows, grouped.partial_sums(width), dtype=F32)}
    operands = {
        "gate_up": dict(x=x, w_gate=stack(2 * width, hidden), b_gate=b, y=y, h_gate=h),
        "linear": dict(x=y, w=stack(hidden, width), out=empty(rows, hidden, dtype=dtype)),
        "down_backward": dict(d_out=x, w_down=stack(hidden, width), gate=h, d_gate=h, y=y, **sums),
        "wgrad": dict(by_row=h, by_token=x, out=stack(2 * width, hidden)),
    }[kernel]
    if rank:
        factor = empty(EXPERTS, rank, {"gate_up": 2 * width, "linear": hidden}.get(kernel, width), dtype=dtype)
        operands |= dict(u=empty(rows, rank, dtype=dtype), factor=factor, factor_gate=factor)
    flat = empty(sum(grouped.Routing.sizes(rows, EXPERTS)), dtype=torch.int32)
    operands = grouped.Routing.of(flat, rows, EXPERTS)._asdict() | operands | given
    options = [] if kernel == "wgrad" else [Options(resolve(activation), layout, only_if_faster=only_if_faster)]
    record = RECORDS[kernel]
    return getattr(CuteBackend(), f"grouped_{kernel}")(record(*map(operands.get, record._fields)), *options)


def variant_of(launcher):
    return (launcher.gemm if isinstance(launcher, GathersFirst) else launcher).variant


def tile_of(launcher):
    config = variant_of(launcher).config
    while not isinstance(config, Tile):  # Each config starts with its tile, or with another config.
        config = config[0]
    return config


COVER = [
    ("gate_up", SMALL, {"layout": "up_gate", "transposed": True, "dtype": F16, "bias": True, "rank": 48}),
    ("gate_up", MEDIUM, {"rank": 16}),
    ("gate_up", LARGE, GPT_OSS | {"width": 4224}),  # It is wide enough for its rows to be gathered beforehand.
    ("linear", MEDIUM, {"hidden": 256, "dtype": F16, "rank": 256}),
    ("linear", LARGE, {"transposed": True}),
    ("down_backward", MEDIUM, {"layout": "up_gate", "rank": 32}),
    ("down_backward", MEDIUM, GPT_OSS | {"width": 256}),
    ("wgrad", MEDIUM, {}),
    ("wgrad", MEDIUM, {"transposed": True, "width": 128, "dtype": F16}),
]


@pytest.mark.parametrize(("kernel", "mean_rows", "options"), COVER, ids=str)
def test_a_grouped_gemm_overlaps_its_wgmma(kernel, mean_rows, options):
    launcher = plan(kernel, mean_rows, **options)
    compiled, tile = course.compile_report(*launch.traceable(variant_of(launcher)), gpu="H100"), tile_of(launcher)
    rank = options.get("rank", 0)
    assert compiled.fits and compiled.spills <= 64
    assert compiled.count(r"\.f64|\b(atom|red)\.") == 0
    assert compiled.count("setmaxnreg") == 2
    assert compiled.count(rf"HGMMA\.64x{tile.n}x", code="sass") == (4 + rank // 16) * tile.m // 64
    assert_overlapped(compiled, 1, rank)
    gathers = kernel != "linear" and not isinstance(launcher, GathersFirst)
    assert (compiled.count("LDGSTS", code="sass") > 0) == gathers  # That is cp.async.
    if tile.streams:  # It is launched while the kernel before it may still be writing the routing.
        before, wait, _ = compiled.sass.partition("ACQBULK")
        assert wait and not re.search(r"\b(LDG|UTMALDG|STG|UTMASTG)", before)


def test_the_cover_has_every_tile_that_is_chosen():
    sizes = [(rows, hidden, width) for rows in (SMALL, MEDIUM, LARGE) for hidden in (256, 768) for width in (128, 384)]
    chosen = {tile_of(plan(kernel, *size)) for kernel in RECORDS for size in sizes}
    assert chosen <= {tile_of(plan(kernel, rows, **options)) for kernel, rows, options in COVER}


@kernels
def test_a_new_token_count_compiles_nothing_beyond_a_handful_of_variants(kernel):
    assert len({variant_of(plan(kernel, n * n)) for n in range(1, 60)}) <= 3


@pytest.mark.parametrize("kernel", ["gate_up", "linear"])
def test_tiny_groups_are_left_to_triton_unless_cute_is_named(kernel):
    assert "Triton" in plan(kernel, TINY, only_if_faster=True).reason
    assert not isinstance(plan(kernel, TINY), Refusal)
    assert not isinstance(plan(kernel, SMALL, only_if_faster=True), Refusal)


@pytest.mark.parametrize("kernel", ["gate_up", "linear"])
def test_weights_stream_past_l2_only_if_one_tile_is_likely_to_read_them(kernel):
    assert tile_of(plan(kernel, SMALL)).streams and not tile_of(plan(kernel, LARGE)).streams


@pytest.mark.parametrize(("mean_rows", "copies"), [(LARGE, True), (2**34 // 8192 // EXPERTS, False)])
def test_a_wide_layer_sorts_a_copy_of_x_unless_that_would_be_huge(mean_rows, copies):
    assert isinstance(launcher := plan("gate_up", mean_rows, hidden=8192, width=4096), GathersFirst) == copies
    assert not isinstance(launcher, Refusal)


@pytest.mark.parametrize(("hidden", "columns"), [(128, 128), (768, 192), (2880, 192)])
def test_a_wide_tile_is_chosen_unless_it_would_overhang(hidden, columns):
    assert tile_of(plan("linear", LARGE, hidden)).n == columns


def test_transposed_halves_get_a_tile_of_whole_pieces():
    assert tile_of(plan("gate_up", LARGE)).n % 128 and not tile_of(plan("gate_up", LARGE, transposed=True)).n % 128


@kernels
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("options", [{"dtype": F32}, {"hidden": 100}, {"width": 50}, {"mean_rows": 2**28}], ids=str)
def test_what_tma_cannot_move_is_refused(kernel, transposed, options):
    assert plan(kernel, transposed=transposed, **options) is matrices.CANNOT_GROUP


TOKENS = MEDIUM * EXPERTS // K
UNFIT = {
    "x with gaps": {"x": empty(TOKENS, 768, 2)[..., 0]},
    "x expanded": {"x": empty(1, 768).expand(TOKENS, -1)},
    "x's rows unaligned": {"x": empty(TOKENS, 772)[:, :768]},
    "x past a gather's 32 bits": {"x": empty(TOKENS, 2**34 // TOKENS)[:, :768]},
    "w with gaps": {"w_gate": empty(EXPERTS, 768, 768, 2)[..., 0]},
    "w expanded": {"w_gate": empty(1, 768, 768).expand(EXPERTS, -1, -1)},
    "w's experts unaligned": {"w_gate": empty(EXPERTS, 768 * 768 + 4)[:, :-4].view(EXPERTS, 768, 768)},
    "w's start unaligned": {"w_gate": torch.empty(EXPERTS * 768 * 768 + 1, dtype=BF16)[1:].view(EXPERTS, 768, 768)},
}


@pytest.mark.parametrize("given", UNFIT.values(), ids=UNFIT)
def test_strides_that_do_not_fit_are_refused(given):
    assert plan("gate_up", **given) is matrices.CANNOT_GROUP


@kernels
def test_other_gpus_are_refused(kernel, monkeypatch):
    monkeypatch.setattr(matrices, "is_hopper", lambda device: False)
    assert plan(kernel) is matrices.CANNOT_GROUP
