"""The experts' GEMMs whose groups are rows of the output: gate-up, down, and the dgrad of each.

They are the dense main loop and epilogues under `RaggedRows`. Those that read x or d_out gather it, in their loads or,
for a wide output, beforehand. Weights are read where they lie, whichever of their last two dimensions is contiguous.
The down projection's dgrad also takes quantised weights. The other GEMMs on those are in `weight_only/`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import Int32, Int64

from swiglu.kernels import grouped
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.gemm import (
    decoder,
    down_backward,
    epilogue,
    grouped_tiles,
    kernel,
    matrices,
    plain,
    staging,
    tma,
)
from swiglu.kernels.cute.gemm.grouped_scheduler import RaggedRows
from swiglu.kernels.cute.gemm.loaders import MN_PIECE
from swiglu.kernels.cute.gemm.mainloop import Gemm
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers
from swiglu.kernels.cute.sorted_rows import gathering_first
from swiglu.kernels.grouped import GroupedDownBackward, GroupedGateUp, GroupedLinear
from swiglu.kernels.interface import Options, Plan, Refusal, rank_of, takes, without_scales
from swiglu.kernels.launcher import sm_count
from swiglu.layout import split
from swiglu.weight_only import shape_of, transposed


class Config(NamedTuple):
    epilogue: Any  # It is the epilogue's own config.
    k_major: bool
    rank: int


def launch(
    name: str, stream: Any, arguments: Arguments, numbers: Numbers, gemm: Gemm, x: str, w: Sequence[str], operands: Any
) -> None:
    """`x` and `w` name the GEMM's operands. x is gathered if the rows' tokens are given."""
    rows, n, k, gathered = numbers["rows"], numbers["n"], numbers["k"], "tokens" in arguments
    source: Any = matrices.matrix(arguments[x], (rows, k), numbers["x stride"])
    if gathered:
        source = source, matrices.vector(arguments["tokens"], rows)
    if gemm.format:
        weights: Any = decoder.describe(arguments, numbers, w[0], gemm.format)
    else:
        shape, strides = (n, k, numbers["experts"]), (numbers["w stride"], numbers["w step"])
        weights = [matrices.stack(arguments[each], shape, *strides, gemm.k_major) for each in w]
    sizes = Int32(n), Int32(k), *matrices.sorted_tiles(arguments, numbers)
    gemm = gemm._replace(scheduler=RaggedRows, gathered="x" if gathered else None)
    adapter = matrices.adapter(arguments, (rows, n, numbers["experts"]), gemm.rank, n * len(w))
    name = f"swiglu_cute_grouped_{name}"
    kernel.launch(name, stream, numbers["blocks"], gemm, source, weights, operands, sizes, adapter)


def output(argument: Any, rows: Int64, columns: Int64, stride: Int64, width: int) -> tma.Copy:
    return tma.storer(tma.clippable(matrices.matrix(argument, (rows, columns), stride)), (staging.ROWS, width))


def gate_up_host(stream: Any, arguments: Arguments, numbers: Numbers, both: Config) -> None:
    config, rows, n, width = both.epilogue, numbers["rows"], numbers["n"], numbers["width"]
    sides, spread = (("gate",), 2) if config.alternating else (("gate", "up"), 1)
    saved = [arguments[f"h_{side}"] for side in sides if "h_gate" in arguments]
    b_layout = (n, numbers["experts"]), (numbers["b stride"], numbers["b step"])
    operands = epilogue.Operands(
        y=output(arguments["y"], rows, width, width, config.width),
        h=tuple(output(h, rows, n, 2 * width, spread * config.width) for h in saved),
        biases=tuple(matrices.vector(arguments.get(f"b_{side}"), *b_layout) for side in sides),
        w_scales=(None, None),
        x_scale=None,
        y_scale=None,
        actual_scale=None,
    )
    gemm = Gemm(
        arguments["x"].dtype,
        config.tile,
        matrices=len(sides),
        piece=config.tile.n // len(sides) if both.k_major else MN_PIECE,
        k_major=both.k_major,
        buffer_bytes=config.tile.spare_bytes,
        epilogue=functools.partial(epilogue.epilogue, config, arguments["y"].dtype),
        prologue=functools.partial(epilogue.prologue, config),
        rank=both.rank,
    )
    launch("gate_up", stream, arguments, numbers, gemm, "x", [f"w_{side}" for side in sides], tuple(operands))


def linear_host(stream: Any, arguments: Arguments, numbers: Numbers, both: Config) -> None:
    tile, n = both.epilogue, numbers["n"]
    gemm = plain.gemm(arguments["x"].dtype, tile, tile.n if both.k_major else MN_PIECE, both.k_major)
    gemm = gemm._replace(rank=both.rank)
    out = output(arguments["out"], numbers["rows"], n, n, plain.width(tile))
    launch("linear", stream, arguments, numbers, gemm, "x", ["w"], out)


def down_backward_host(stream: Any, arguments: Arguments, numbers: Numbers, both: Config) -> None:
    rows, n, sums = numbers["rows"], numbers["n"], numbers["partial sums"]
    views = down_backward.views(arguments, rows, n, 2 * n, both.epilogue)._replace(
        partials=matrices.vector(arguments.get("partials"), (sums, rows), (1, sums)),
        weights=matrices.vector(arguments["weights"], rows),
        slots=matrices.vector(arguments["slots"], rows),
    )
    gemm = down_backward.gemm(arguments["d_out"].dtype, both.epilogue)._replace(k_major=both.k_major)
    launch("down_backward", stream, arguments, numbers, gemm, "d_out", ["w_down"], tuple(views))


class Stack(NamedTuple):
    """What a planner knows of a GEMM's weights."""

    experts: int
    n: int
    k: int
    k_major: bool
    format: decoding.Format | None
    numbers: dict[str, int]


def _stack(x: torch.Tensor, name: str, w: torch.Tensor, scale: Any, *others: torch.Tensor) -> Stack | Refusal:
    """Refuses weights that cannot be loaded, and an x or other matrices that cannot."""
    if not matrices.can_group(x, w, *others):
        return matrices.CANNOT_GROUP
    (experts, n, k), k_major = shape_of(w, scale), matrices.is_k_major(w)
    if scale is None:
        return Stack(experts, n, k, k_major, None, {"w stride": w.stride(1 if k_major else 2), "w step": w.stride(0)})
    stored = decoder.stored(x, name, w, scale)
    return stored if isinstance(stored, Refusal) else Stack(experts, n, k, False, *stored)


@takes(*without_scales(GroupedGateUp))
def plan_gate_up(t: GroupedGateUp, options: Options) -> Plan[GroupedGateUp]:
    assert options.activation is not None and options.layout is not None
    alternating, layout = options.layout == "interleaved", options.layout
    w, columns = t.w_gate if alternating else split(t.w_gate, layout, 1)[0], t.w_gate.shape[1]
    stack = _stack(t.x, "w_gate", w, None, t.y)
    if isinstance(stack, Refusal) or not matrices.can_adapt(t.u, t.factor_gate):
        return matrices.CANNOT_GROUP
    # Each half of the accumulator is made of whole pieces.
    multiple, mean_rows = 1 if stack.k_major or alternating else 2 * MN_PIECE, len(t.y) / stack.experts
    tile = grouped_tiles.for_groups(columns, mean_rows, multiple)
    config = epilogue.Config(tile, options.activation, paired=False, quantization=None, alternating=alternating)
    b_step, b_stride = (0, 0) if t.b_gate is None else t.b_gate.stride()
    extra = {"width": t.y.shape[1], "b stride": b_stride, "b step": b_step}
    plan = functools.partial(_launcher, gate_up_host, config, layout, stack, len(t.y), extra)
    return _with_gather(plan, t, len(t.y), columns, stack)


@takes(*without_scales(GroupedLinear))
def plan_linear(t: GroupedLinear, options: Options) -> Plan[GroupedLinear]:
    if isinstance(stack := _stack(t.x, "w", t.w, None, t.out), Refusal):
        return stack
    if not matrices.can_adapt(t.u, t.factor):
        return matrices.CANNOT_GROUP
    tile = grouped_tiles.for_linear(stack.n, stack.k, len(t.out) / stack.experts)
    return _launcher(linear_host, tile, None, stack, len(t.out), {}, t)


@takes(*GroupedDownBackward._fields)
def plan_down_backward(t: GroupedDownBackward, options: Options) -> Plan[GroupedDownBackward]:
    assert options.activation is not None and down_backward.WIDTH == grouped.PARTIAL_COLUMNS
    stack, rows = _stack(t.d_out, "w_down", t.w_down.mT, transposed(t.w_down_scale), t.gate, t.d_gate), len(t.gate)
    if isinstance(stack, Refusal):
        return stack
    if not matrices.can_adapt(t.u, t.factor) or stack.n % 8 or t.weights.dtype == torch.float64:
        return matrices.CANNOT_GROUP
    tile = grouped_tiles.for_down_backward(stack.n, is_quantized=stack.format is not None)
    lanes = 4 if options.layout == "interleaved" else 8
    config = down_backward.Config(tile, options.activation, lanes, rank_of(t), stack.format)
    extra = {"partial sums": grouped.partial_sums(stack.n)}
    plan = functools.partial(_launcher, down_backward_host, config, options.layout, stack, rows, extra)
    return _with_gather(plan, t, rows, stack.n, stack)


def _with_gather(plan: Callable[[Any], CuteLauncher], operands: Any, rows: int, columns: int, stack: Stack) -> Any:
    first = grouped_tiles.gathers_first(rows, columns, stack.k, stack.experts)
    return gathering_first(plan, operands, rows) if first else plan(operands)


def _launcher(
    host: Callable[..., None],
    epilogue: Any,
    layout: str | None,
    stack: Stack,
    rows: int,
    extra: dict[str, int],
    operands: Any,
) -> CuteLauncher:
    x, config = operands[0], Config(epilogue, stack.k_major, rank_of(operands))
    numbers = {"blocks": sm_count(x.device), "rows": rows, "n": stack.n, "k": stack.k, "experts": stack.experts}
    numbers |= {"most tiles": grouped.most_tiles(rows, stack.experts), "x stride": x.stride(0)}
    return CuteLauncher(host, config, operands, layout, numbers | stack.numbers | extra)
