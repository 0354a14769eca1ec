"""The GEMMs that `kernel.py` serves: gate-up, down and dgrad, which are dense, grouped, or for unsorted experts."""

import functools
import math
from typing import Any, NamedTuple

import torch

from swiglu.kernels import grouped
from swiglu.kernels.cute import decoding
from swiglu.kernels.cute.launch import DTYPES, CuteLauncher
from swiglu.kernels.cute.sorted_rows import gathering_first
from swiglu.kernels.cute.weight_only import tiles
from swiglu.kernels.cute.weight_only.adapter import TERMS
from swiglu.kernels.cute.weight_only.block import Gemm
from swiglu.kernels.cute.weight_only.epilogue import LANES
from swiglu.kernels.cute.weight_only.host import DOWN, GATE_UP, LINEAR, Config, Names, host
from swiglu.kernels.grouped import DecodeExperts, GroupedGateUp, GroupedLinear
from swiglu.kernels.interface import GateUp, Linear, Options, Plan, Refusal, rank_of, takes
from swiglu.kernels.launcher import sm_count
from swiglu.layout import addressable, are_dense, rows
from swiglu.operands import unpacked
from swiglu.weight_only import is_transposed

MOST_BLOCKS = 8  # This is the largest cluster that every Hopper takes.
MOST_TILES = 65535  # A grid's y and z go no further.
CANNOT_IMPLEMENT = Refusal("its weight-only GEMM needs contiguous, aligned rows")
NO_OPTIONS = Options(None, None)


class Request(NamedTuple):
    """One launch, as a planner asks for it."""

    names: Names
    scheduler: str
    tokens: float  # A task is expected to have this many.
    tasks: int | None  # None stands for one to each tile of tokens.
    terms: int = 1  # A cluster adds up the products of this many experts.


@takes(*GateUp._fields[:8], "w_gate_scale", "w_up_scale", "u", "factor_gate", "factor_up")
def plan_gate_up(t: GateUp, options: Options) -> Plan[GateUp]:
    return _plan_dense(t, options, GATE_UP)


@takes("x", "w", "w_scale", "b", "out", "u", "factor", "addend")
def plan_linear(t: Linear) -> Plan[Linear]:
    return _plan_dense(t, NO_OPTIONS, LINEAR)


def _plan_dense(t: Any, options: Options, names: Names) -> Plan[Any]:
    tokens = len(rows(t.x))
    return _launcher(t, options, {"rows": tokens}, [Request(names, "dense", tokens, None)])


@takes(*GroupedGateUp._fields)
def plan_grouped_gate_up(t: GroupedGateUp, options: Options) -> Plan[GroupedGateUp]:
    if not addressable(t.x):
        return CANNOT_IMPLEMENT
    planner = functools.partial(_plan_grouped, options=options, names=GATE_UP, slots=len(t.y), experts=len(t.w_gate))
    return gathering_first(planner, t, len(t.y))


@takes(*GroupedLinear._fields)
def plan_grouped_linear(t: GroupedLinear, options: Options) -> Plan[GroupedLinear]:
    return _plan_grouped(t, NO_OPTIONS, LINEAR, len(t.out), len(t.w))


def _plan_grouped(t: Any, options: Options, names: Names, slots: int, experts: int) -> Plan[Any]:
    most_tiles = min(grouped.most_tiles(slots, experts), slots)
    numbers = {"rows": slots, "experts": experts, "most tiles": most_tiles}
    return _launcher(t, options, numbers, [Request(names, "grouped", slots / experts, most_tiles)])


@takes(*DecodeExperts._fields)
def plan_decode(t: DecodeExperts, options: Options) -> Plan[DecodeExperts]:
    tokens, choices = t.index.shape
    if choices > MOST_BLOCKS:
        return Refusal(f"its clusters combine up to {MOST_BLOCKS} experts")
    numbers = {"rows": tokens * choices, "experts": len(t.w_gate), "choices": choices}
    both = [Request(GATE_UP, "by_slot", 1, tokens * choices), Request(DOWN, "by_token", 1, tokens, choices)]
    return _launcher(t, options, numbers, both)


def _launcher(operands: Any, options: Options, numbers: dict[str, int], requests: list[Request]) -> Plan[Any]:
    by_name, configs = unpacked(operands, options.layout)._asdict(), []
    rank = rank_of(operands) if "u" in by_name else 0
    for request in requests:
        if isinstance(planned := _plan_launch(by_name, options, rank, request), Refusal):
            return planned
        configs.append(planned[0])
        numbers = numbers | planned[1]
    return CuteLauncher(host, tuple(configs), operands, options.layout, numbers)


def _plan_launch(
    t: dict[str, Any], options: Options, rank: int, request: Request
) -> tuple[Config, dict[str, int]] | Refusal:
    names, scheduler, tokens, tasks, terms = request
    x, out, h = rows(t[names.x]), rows(t[names.out]), [t.get("h_gate"), t.get("h_up")]
    weights = [(t[name], t[f"{name}_scale"]) for name in names.weights]
    transposed = names is LINEAR and is_transposed(*weights[0])
    if isinstance(stored := decoding.stored(x, names.weights[0], weights, transposed), Refusal):
        return stored
    b_strides, factor_strides = (
        _shared_strides([t.get(name) for name in each]) for each in (names.biases, names.factors)
    )
    can_load = addressable(x) and (not rank or (rank % TERMS == 0 and t["u"].data_ptr() % 8 == 0))
    can_load &= t.get("addend") is None or (t["addend"].is_contiguous() and t["addend"].data_ptr() % 8 == 0)
    if not (can_load and _can_store(out, h, options.layout) and b_strides and factor_strides):
        return CANNOT_IMPLEMENT

    n, is_gated = out.shape[1], names is GATE_UP
    problem = tiles.Problem(
        scheduler=scheduler,
        tokens=tokens,
        matrices=(tasks or 1) * terms,
        rows=len(weights) * n,
        k=x.shape[1],
        row_bytes=math.ceil(x.shape[1] / stored.format.unit) * decoding.UNIT_BYTES,
        most_splits=MOST_BLOCKS // terms,
        sm_count=sm_count(x.device),
        transposed=transposed,
    )
    tile = tiles.choose(problem)
    tasks = tasks or math.ceil(tokens / tile.tokens[-1])
    if max(tasks, len(weights) * n / tile.rows) > MOST_TILES:
        return Refusal(f"its weight-only GEMM takes up to {MOST_TILES} tiles each way")
    gemm = Gemm(
        DTYPES[x.dtype],
        stored.format,
        tile,
        options.activation if is_gated else None,
        scheduler,
        one_token=tokens == 1 and scheduler != "grouped" and tile.tokens == (8,),
        cluster=tile.splits * terms,
        rank=rank,
        transposed=transposed,
    )
    own = {"x rows": len(x), "x stride": x.stride(0), "out rows": len(out), "out stride": out.stride(0)}
    own |= {"n": n, "k": x.shape[1], "h stride": 2 * n if options.layout else n, "tasks": tasks}
    own |= {f"b stride {i}": b_strides[i] for i in range(2)}
    own |= {f"factor stride {i}": factor_strides[i] for i in range(3)}
    config = Config(names, gemm, paired=options.layout == "interleaved" and h[0] is not None)
    return config, stored.numbers | {f"{names.weights[0]} {name}": number for name, number in own.items()}


def _shared_strides(sides: list[torch.Tensor | None]) -> tuple[int, ...] | None:
    """The strides that gate and up share, from the last on, and padded with zeros. It is None if they differ."""
    found = {t.stride()[::-1] for t in sides if t is not None} or {()}
    return (*found.pop(), 0, 0, 0) if len(found) == 1 else None


def _can_store(out: torch.Tensor, h: list[Any], layout: str | None) -> bool:
    """The epilogue stores vectors of four."""
    whole = out.stride(1) == 1 and out.shape[1] % LANES == out.stride(0) % LANES == out.data_ptr() % 8 == 0
    if h[0] is None:
        return whole
    aligned = h[0].data_ptr() % 16 == 0 if layout == "interleaved" else all(t.data_ptr() % 8 == 0 for t in h)
    return whole and aligned and are_dense(h, layout)
