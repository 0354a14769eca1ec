"""out[row] = x[its token]: a copy of x in the order of the experts' rows, from which TMA can load a tile at a time."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import cutlass
import torch
from cutlass import Int32, Int64, Uint32, cute

from swiglu.kernels.cute import vectors
from swiglu.kernels.cute.gemm import matrices
from swiglu.kernels.cute.launch import Arguments, CuteLauncher, Numbers, named
from swiglu.kernels.interface import Plan, Refusal
from swiglu.kernels.launcher import Launcher
from swiglu.operands import Axes

THREADS, LANES = 128, 8
AT_ONCE = 4  # A thread has this many loads in flight.


class SortRows(NamedTuple):
    x: Annotated[torch.Tensor, Axes("tokens hidden")]
    tokens: Annotated[torch.Tensor, Axes("rows")]
    out: Annotated[torch.Tensor, Axes("rows hidden")]


@cute.kernel
def kernel(x: cute.Tensor, tokens: cute.Tensor, out: cute.Tensor) -> None:
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    row, part, _ = cute.arch.block_idx()
    mine = [(part * AT_ONCE + i) * THREADS + cute.arch.thread_idx()[0] for i in range(AT_ONCE)]
    token = cutlass.min(Uint32(tokens[row]), Uint32(x.shape[1][1]) - 1)  # A row past the last group may name any token.
    loaded = [vectors.load(x, (vectors.clamp(vector, x.shape[1][0]), Int32(token))) for vector in mine]
    for i in cutlass.range_constexpr(AT_ONCE):
        if mine[i] < x.shape[1][0]:
            vectors.store(out, (mine[i], row), loaded[i])


def host(stream: Any, arguments: Arguments, numbers: Numbers, config: None) -> None:
    across, rows = Int32(numbers["k"]) // LANES, Int32(numbers["rows"])
    x = vectors.view(*arguments["x"], LANES, (across, Int32(numbers["tokens"])), (LANES, numbers["x stride"]))
    out = vectors.view(*arguments["out"], LANES, (across, rows), (LANES, Int64(numbers["k"])))
    named("swiglu_cute_sort_rows", kernel)(x, matrices.vector(arguments["tokens"], rows), out).launch(
        grid=[rows, (across + AT_ONCE * THREADS - 1) // (AT_ONCE * THREADS), 1],
        block=[THREADS, 1, 1],
        stream=stream,
        use_pdl=True,
    )


class GathersFirst:
    """Runs a GEMM on a sorted copy of its first operand. The copy lives only for the call."""

    def __init__(self, gemm: Launcher, t: Any, rows: int) -> None:
        x, self.gemm, self.rows = t[0], gemm, rows
        numbers = {"k": x.shape[1], "rows": rows, "tokens": len(x), "x stride": x.stride(0)}
        self.copy = CuteLauncher(host, None, SortRows(x, t.tokens, x), None, numbers)

    def compile_ahead(self, device: torch.device) -> None:
        self.gemm.compile_ahead(device)
        self.copy.compile_ahead(device)

    def __call__(self, operands: Any) -> None:
        with_copy = _with_room(operands, self.rows)
        self.copy(SortRows(operands[0], operands.tokens, with_copy[0]))
        self.gemm(with_copy)


def gathering_first(planner: Callable[[Any], Any], operands: Any, rows: int) -> Plan[Any]:
    """`planner` gets operands with a row of x for each of the experts' rows, and no tokens. x must be addressable."""
    gemm = planner(_with_room(operands, rows))
    return gemm if isinstance(gemm, Refusal) else GathersFirst(gemm, operands, rows)


def _with_room(t: Any, rows: int) -> Any:
    return type(t)(t[0].new_empty((rows, t[0].shape[1])), *t[1:])._replace(tokens=None)
