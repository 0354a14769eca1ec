import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from samples import MATMUL, ROWS, cell  # noqa: E402

import swiglu  # noqa: E402
from swiglu.course import OutOfBounds, trace  # noqa: E402
from swiglu.course.tracing.bounds import View  # noqa: E402


def pair(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype), torch.randn(*shape, dtype=dtype)


def test_bytes_launches_coverage_and_owners():
    gate, up = pair(3, 1500, dtype=torch.bfloat16)
    t = trace(cell(ROWS), gate, up)
    torch.testing.assert_close(t.result, (torch.nn.functional.silu(gate.float()) * up).bfloat16())
    assert (t["gate"].loaded, t["up"].loaded, t["out"].stored, t.bytes) == (9000, 9000, 9000, 27000)
    assert [(launch.name, launch.grid) for launch in t.launches] == [("rows_kernel", (3, 2))]
    assert t["out"].written_once and not t.torch_ops
    assert (t["out"].owner((2, 1023)), t["out"].owner((2, -1)), t["gate"].owner((0, 0))) == ((2, 0), (2, 1), None)
    assert repr(t).splitlines() == [
        "step                bytes loaded  bytes stored",
        "rows_kernel[3, 2]         18,000         9,000",
        "",
        "tensor, in kernels  bytes loaded  bytes stored",
        "gate (3, 1500)             9,000             0  read once",
        "up (3, 1500)               9,000             0  read once",
        "out (3, 1500)                  0         9,000  written once",
    ]


@pytest.mark.gpu
def test_gpu_tensors_are_traced_as_copies():
    gate, up = torch.randn(3, 64, device="cuda").chunk(2, -1)
    t = trace(cell(ROWS), gate, up)
    torch.testing.assert_close(t.result, (torch.nn.functional.silu(gate) * up).cpu())
    assert t.bytes == 3 * gate.nbytes


def test_unwritten_elements_are_counted_and_hold_nan():
    t = trace(cell(ROWS, "triton.cdiv(gate.shape[1], 1024)", "gate.shape[1] // 1024"), *pair(2, 1030))
    assert "12 of 2,060 never written" in repr(t)
    assert t.result[:, 1024:].isnan().all()


@pytest.mark.parametrize(
    ("edit", "width", "words"),
    [
        (("columns < width", "columns <= width"), 8, r"Program \(2, 0\) of rows_kernel .* load gate_ptr \+ 24,"),
        (("silu(gate) * up, mask", "silu(gate) * up"), 8, r"store to out_ptr \+ 24,(.|\n)*past its last"),
        (("row * up_stride", "row * up_stride - 1"), 8, "up_ptr - 1(.|\n)*before its first"),
        (("row * gate_stride", "row * width"), 12, r"gate_ptr \+ 8,(.|\n)*in a gap"),
    ],
)
def test_out_of_bounds(edit, width, words):
    with pytest.raises(OutOfBounds, match=words):
        trace(cell(ROWS, *edit), torch.randn(3, width)[:, :8], torch.randn(3, 8))


def test_a_stray_store_does_not_happen():
    @triton.jit
    def spill(out_ptr):
        tl.store(out_ptr + tl.arange(0, 8), 1.0)

    def launch():
        memory = torch.zeros(8)
        with pytest.raises(OutOfBounds):
            spill[(1,)](memory[:5])
        return memory

    assert not trace(launch).result.any()


def test_a_pointer_may_not_stray_into_the_next_allocation():
    @triton.jit
    def hop(a_ptr, b_ptr, DISTANCE: tl.constexpr):
        tl.load(a_ptr + (DISTANCE - 1) + 1)

    with pytest.raises(OutOfBounds, match="a_ptr"):
        trace(lambda a, b: hop[(1,)](a, b, (b.data_ptr() - a.data_ptr()) // 4 + 1), *pair(4))


def test_descriptors_loops_and_flops():
    x, w = torch.randn(128, 96).bfloat16(), torch.randn(192, 96).bfloat16()
    t = trace(cell(MATMUL), x, w)
    torch.testing.assert_close(t.result, (x.double() @ w.double().T).bfloat16())
    assert (t["x"].loaded, t["w"].loaded) == (3 * x.nbytes, 2 * w.nbytes)
    assert t.flops == 2 * 128 * 192 * 128  # the ragged K is padded to whole tiles
    assert t["x"].programs((70, 0), "load") == [(1, 0), (1, 1), (1, 2)]


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 2})], key=[])
@triton.jit
def _total(pointers, BLOCK: tl.constexpr):
    start = (tl.program_id(0) * 2 + tl.program_id(2)) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    tl.atomic_add(pointers[1], tl.sum(tl.load(pointers[0] + offsets, offsets < 14, other=0.0)))


def test_atomics_tuples_autotuning_and_three_dimensions():
    def total(x):
        out = x.new_zeros(1)
        _total[(2, 1, 2)]((x, out))
        return out

    t = trace(total, torch.arange(14.0))
    assert t.result.item() == 91
    assert (t["x"].loaded, t["out"].loaded, t["out"].stored) == (56, 16, 16)
    assert t["x"].programs(13, "load") == [(1, 0, 1)]
    assert [(op.name, op.loaded, op.stored) for op in t.torch_ops] == [("new_zeros", 0, 4)]


def test_a_pointer_cast_to_a_wider_type_covers_both_halves():
    @triton.jit
    def words(x_ptr):
        tl.load(x_ptr.to(tl.pointer_type(tl.int32)) + tl.arange(0, 4))

    assert (trace(lambda x: words[(1,)](x), torch.zeros(8).half())["x"].counts("load") == 1).all()
    with pytest.raises(OutOfBounds):
        trace(lambda x: words[(1,)](x), torch.zeros(7).half())


def test_temporaries_between_launches_get_the_kernels_names():
    rows = cell(ROWS)
    t = trace(lambda a, b: rows(rows(a, b), b), *pair(2, 8))
    assert {name: (x.loaded, x.stored) for name, x in t.tensors.items()} == {
        "a": (64, 0),
        "b": (128, 0),
        "out": (0, 64),
        "out'": (64, 64),
    }


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_torch_operations(device):
    def eager(x, w):
        gate, up = torch.nn.functional.linear(x, w).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up.contiguous()

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            t = trace(eager, torch.ones(3, 5, device=device), torch.ones(8, 5, device=device))
        assert [(op.name, op.loaded, op.stored, op.flops) for op in t.steps] == [
            ("mm", 220, 96, 240),
            ("silu", 48, 48, 0),
            ("clone", 48, 48, 0),
            ("mul", 96, 48, 0),
        ]


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved"])
def test_the_packages_packed_kernels_move_the_least_possible(layout):
    def step(x, grad):
        out = swiglu.swiglu_packed(x.requires_grad_(), layout=layout, backend="triton")
        return {"out": out, "d_x": torch.autograd.grad(out, x, grad)[0]}

    x, grad = torch.randn(3, 96).bfloat16(), torch.randn(3, 48).bfloat16()
    t = trace(step, x, grad)
    assert len(t.launches) == 2 and not t.torch_ops
    assert t["out"].written_once and t["d_x"].written_once
    assert t.bytes == 3 * x.nbytes + 2 * grad.nbytes


@pytest.mark.parametrize("tokens", [2, 130])
def test_the_packages_gemm_reads_both_weights(tokens):
    x, (w_gate, w_up) = torch.randn(tokens, 64).bfloat16(), pair(128, 64, dtype=torch.bfloat16)
    t = trace(lambda x, w_gate, w_up: swiglu.gate_up(x, w_gate, w_up, backend="triton"), x, w_gate, w_up)
    assert t["w_gate"].loaded == t["w_up"].loaded >= w_up.nbytes
    assert t["out"].written_once and t.flops >= 4 * tokens * 64 * 128


def test_locating_elements_of_any_view():
    memory, random = torch.arange(400, dtype=torch.int32), np.random.default_rng(0)
    for _ in range(200):
        rank = random.integers(1, 4)
        view = memory.as_strided(random.integers(1, 5, rank).tolist(), random.integers(0, 30, rank).tolist(), 7)
        found = View(view).locate(memory.data_ptr() + 4 * np.arange(400))
        assert np.flatnonzero(found >= 0).tolist() == view.unique().tolist()
        assert view.flatten()[found[found >= 0]].tolist() == view.unique().tolist()


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="launches the kernel"):
        trace(_total)
    with pytest.raises(ValueError, match="needs CPU tensors"):
        trace(cell(ROWS), *(t.to("meta") for t in pair(2, 2)))
    with pytest.raises(TypeError, match="a grid is a tuple"):
        trace(cell(ROWS, "rows_kernel[grid]", "rows_kernel[4]"), *pair(2, 2))
    with pytest.raises(KeyError, match="only gate, up, out"):
        trace(cell(ROWS), *pair(2, 2))["x"]


def test_the_picture_colours_and_labels_each_program():
    t = trace(cell(MATMUL), torch.ones(128, 64).half(), torch.ones(128, 64).half())
    x, out = t.draw("x", "out").axes
    assert [text.get_text() for text in out.texts] == ["0,0", "0,1", "1,0", "1,1"]
    assert len(np.unique(out.images[0].get_array().reshape(-1, 3), axis=0)) == 4
    assert [text.get_text() for text in x.texts] == ["2 programs"] * 2
    assert x.figure.legends[0].texts[0].get_text() == "several programs"
    assert [text.get_text() for text in t.draw("x", program=(1, 0)).axes[0].texts] == ["1,0"]
    assert (t.draw("x", counts=True).axes[0].images[0].get_array() == 2).all()
    with pytest.raises(ValueError, match="nothing to draw"):
        t.draw(program=9)


@triton.jit
def _addresses(x_ptr, out_ptr):
    i = tl.arange(0, 2)
    tl.store(out_ptr + i, (x_ptr + i).to(tl.int64))


def test_a_pointer_becomes_its_address():
    def offsets(x):
        out = torch.empty(2, dtype=torch.int64)
        _addresses[(1,)](x, out)
        return out - x.data_ptr()

    assert trace(offsets, torch.ones(2)).result.tolist() == [0, 4]


@triton.jit
def _gather_rows(table_ptr, first_ptr, out_ptr, BY: tl.constexpr):
    entry, i = tl.load(table_ptr + tl.program_id(0)), tl.arange(0, 4)
    if BY == "address":
        row = entry.to(tl.pointer_type(tl.float32))
    elif BY == "distance":
        row = first_ptr + entry
    else:
        row = first_ptr + (entry - first_ptr.to(tl.int64)) // 4
    tl.store(out_ptr + tl.program_id(0) * 4 + i, tl.load(row + i))


def gather_rows(rows, by):
    addresses = torch.tensor([row.data_ptr() for row in rows])
    out = torch.empty(len(rows), 4)
    _gather_rows[(len(rows),)]((addresses - addresses[0]) // 4 if by == "distance" else addresses, rows[0], out, by)
    return out


@pytest.mark.parametrize("by", ["address", "distance", "difference"])
def test_a_table_of_pointers_reaches_its_tensors(by):
    rows = pair(4)
    t = trace(gather_rows, rows, by)
    assert torch.equal(t.result, torch.stack(rows)) and t["rows[1]"].loaded == 16
    with pytest.raises(OutOfBounds):
        trace(gather_rows, (rows[0], torch.ones(3)), by)


def test_a_table_of_pointers_reaches_tensors_that_are_not_arguments():
    rows = pair(4)
    assert torch.equal(trace(lambda: gather_rows(rows, "address")).result, torch.stack(rows))


@triton.jit
def _scaled_dot(a_ptr, b_ptr, out_ptr, FORMAT: tl.constexpr, BYTES: tl.constexpr):
    i, k = tl.arange(0, 16), tl.arange(0, BYTES)
    a, b = tl.load(a_ptr + i[:, None] * BYTES + k), tl.load(b_ptr + k[:, None] * 16 + i)
    one = tl.full((16, 2), 127, tl.uint8)
    tl.store(out_ptr + i[:, None] * 16 + i, tl.dot_scaled(a, one, FORMAT, b, one, FORMAT))


@pytest.mark.parametrize(("format", "ones", "row_bytes"), [("e4m3", 0x38, 64), ("e2m1", 0x22, 32)])
def test_a_scaled_dot_counts_its_flops(format, ones, row_bytes):
    def gemm(a):
        _scaled_dot[(1,)](a, a, out := torch.empty(16, 16), format, row_bytes)
        return out

    try:
        t = trace(gemm, torch.full((16 * row_bytes,), ones, dtype=torch.uint8))
    except NotImplementedError as error:
        pytest.skip(str(error))
    assert t.flops == 2 * 16 * 16 * 64 and (t.result == 64).all()
