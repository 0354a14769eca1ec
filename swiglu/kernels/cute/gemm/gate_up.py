"""y = act(x·Wgᵀ + bg) · (x·Wuᵀ + bu): 4·M·N·K FLOPs, and no pre-activation in memory unless it is asked for.

The kernel is the shared main loop with `epilogue.py`. This file hands it its operands.
"""

import functools
from typing import Any

from cutlass import cute

from swiglu.kernels import costs
from swiglu.kernels.cute.gemm import epilogue, kernel, matrices, staging, tiles, tma
from swiglu.kernels.cute.gemm.epilogue import Config
from swiglu.kernels.cute.gemm.mainloop import Gemm
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers
from swiglu.kernels.interface import GateUp, Options, Plan, Refusal, rank_of, takes, tma_can_store
from swiglu.layout import rows
from swiglu.operands import fields, unpacked


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: Config) -> None:
    m, n, k, tile = numbers["m"], numbers["n"], numbers["k"], config.tile

    def matrix(name: str, shape: tuple[Any, Any]) -> cute.Tensor:
        return matrices.matrix(arguments[name], shape, numbers[f"{name} stride"])

    def output(name: str, spread: int = 1) -> tma.Copy:
        return tma.storer(matrix(name, (m, spread * n)), (staging.ROWS, spread * config.width))

    def vector(name: str, size: Any) -> cute.Tensor | None:
        return matrices.vector(arguments.get(name), size, numbers.get(f"{name} stride"))

    saved = [name for name in ("h_gate", "h_up") if name in arguments]
    w_scales = ("w_scale", "w_scale") if "w_scale" in arguments else ("w_gate_scale", "w_up_scale")
    operands = epilogue.Operands(
        y=output("y"),
        h=(output("h_gate", spread=2),) if config.paired else tuple(map(output, saved)),
        biases=(vector("b_gate", n), vector("b_up", n)),
        w_scales=tuple(vector(name, n) for name in w_scales),
        x_scale=vector("x_scale", m),
        y_scale=vector("y_scale", 1),
        actual_scale=vector("actual_scale", 1),
    )
    gemm = Gemm(
        arguments["x"].dtype,
        tile,
        matrices=2,
        piece=tile.n // 2,
        k_major=True,
        buffer_bytes=tile.spare_bytes,
        epilogue=functools.partial(epilogue.epilogue, config, arguments["y"].dtype),
        prologue=functools.partial(epilogue.prologue, config),
        rank=config.rank,
    )
    x, weights = matrix("x", (m, k)), [matrix("w_gate", (n, k)), matrix("w_up", (n, k))]
    adapter = matrices.adapter(arguments, (m, n), config.rank, numbers.get("factor_gate stride"))
    kernel.launch("swiglu_cute_gate_up", stream, numbers["blocks"], gemm, x, weights, tuple(operands), adapter=adapter)


@takes(
    *("x", "w_gate", "w_up", "b_gate", "b_up", "y", "h_gate", "h_up", "u", "factor_gate", "factor_up"),
    *("x_scale", "w_scale", "w_gate_scale", "w_up_scale", "y_scale", "actual_scale"),
)
def plan_gate_up(operands: GateUp, options: Options) -> Plan[GateUp]:
    t, problem, quantization = unpacked(operands, options.layout), costs.gate_up_problem(operands), options.quantization
    assert t.w_up is not None and options.activation is not None
    if not matrices.can_implement(rows(t.x), (t.w_gate, t.w_up)) or not tma_can_store(operands, options):
        return matrices.CANNOT_IMPLEMENT
    if not matrices.can_adapt(t.u, t.factor_gate, t.factor_up):
        return matrices.CANNOT_IMPLEMENT
    if not t.x.dtype == t.w_gate.dtype == t.w_up.dtype:
        return Refusal("its GEMM needs x and the weights in one dtype")
    if quantization and not quantization.saturate and t.y.element_size() == 1:
        return Refusal("its conversion to FP8 always saturates")
    candidates = tiles.GATE_UP_FP8 if t.x.element_size() == 1 else tiles.GATE_UP
    if (tile := costs.fastest(problem, candidates, costs.rival(options, options.layout is None))) is None:
        return costs.SLOWER
    numbers = {"blocks": tile.blocks(problem), "m": problem.m, "n": t.y.shape[-1], "k": t.x.shape[-1]}
    for field, view in zip(fields(GateUp), t, strict=True):
        if view is not None:  # A scalar gets a stride of zero, so that it can be read as a vector.
            matrix = rows(view) if field.per_token and view.numel() > 1 else view
            numbers[f"{field.name} stride"] = matrix.stride(0) if view.numel() > 1 else 0
    paired = options.layout == "interleaved" and t.h_gate is not None
    config = Config(tile, options.activation, paired, quantization, rank=rank_of(t))
    return CuteLauncher(host, config, operands, options.layout, numbers)
