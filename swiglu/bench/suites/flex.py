"""The activation with an FP8 output and its amax."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu import flex, reference
from swiglu.bench import peers, timing
from swiglu.bench.record import OURS, Case, Row
from swiglu.bench.suite import Call, Suite, Trial, random, some_rows
from swiglu.bench.targets import Target
from swiglu.layout import LAYOUTS, Layout

SCALE = 0.05  # This scale fits the y of unit normal gates and ups.
TOLERANCE = 0.04  # Rounding to e4m3 costs 2.7%.
ALL_ROWS = f"{OURS} all rows"


def packing(case: Case) -> Layout:
    return "gate_up" if case.layout == "separate" else case.layout


def in_torch(layout: str, x: Tensor, x_scale: Tensor | None, scale: Tensor) -> Any:
    """What `flex.swiglu` returns with an expected scale, as a user would write it."""
    gate, up = peers.halves(layout, x.float() if x_scale is None else x.float() * x_scale)
    y = F.silu(gate) * up
    return ((y / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale), y.abs().amax() / 448


def decode(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else flex.FlexTensor(*result[0]).dequantize()


def trials(case: Case, device: str) -> Iterator[Trial]:
    layout, scale, rows = packing(case), torch.full((), SCALE, device=device), some_rows(case, device)
    packed = random(case, device, case.tokens, 2 * case.width)
    ours = partial(flex.swiglu, layout=layout, expected_scale=scale)
    inputs: dict[str, Any] = {"from 16 bits": packed, "from FP8": flex.quantize(packed)}
    for op, x in inputs.items():
        data, x_scale = x if isinstance(x, flex.FlexTensor) else (x, None)
        moved = data.nbytes + data.numel() // 2
        calls: dict[str, Call] = {
            OURS: partial(ours, x),
            "eager": partial(in_torch, layout, data, x_scale, scale),
            "torch.compile": partial(peers.compiled(in_torch), layout, data, x_scale, scale),
            "copy": peers.copy(moved, device),
        }
        sample = (data if x_scale is None else x.dequantize())[rows].double()
        expected = partial(reference.swiglu_packed, sample, layout=layout)
        yield Trial(op, calls, expected, rows, moved, decode=decode, tolerance=TOLERANCE)

    if case.tokens >= 8:
        live, out = torch.full((), case.tokens // 8, device=device), ours(packed).output.data.zero_()
        calls = {OURS: partial(ours, packed, n_tokens=live, out=out), ALL_ROWS: partial(ours, packed)}
        first = slice(min(256, case.tokens // 8))
        expected = partial(reference.swiglu_packed, packed[first].double(), layout=layout)
        yield Trial("an eighth live", calls, expected, first, decode=decode, tolerance=TOLERANCE)


def headline(row: Row) -> bool:
    return (row.case.tokens, row.case.width) == (8192, 14336)


SUITE = Suite(
    name="flex",
    title="The activation into FP8",
    about="`flex.swiglu` with an expected scale, to e4m3, finding the amax and so the actual scale as it goes. The "
    "peers compute the same two results. `an eighth live` passes `n_tokens` and `out`.",
    cases=[
        *(Case(8192, 0, 14336, layout=layout) for layout in LAYOUTS),
        Case(16, 0, 14336, layout="gate_up"),
        Case(20000, 0, 2880, layout="interleaved"),
        Case(5000, 0, 3420, "float16", "gate_up"),
    ],
    trials=trials,
    timer=partial(timing.device_times, seconds=0.012),
    targets=[
        Target("95% of copy bandwidth at 8192 × 14336", ("copy",), 1 / 0.95, where=headline),
        Target("An eighth of the rows in a fifth of the time", (ALL_ROWS,), 1 / 5, where=headline),
    ],
)
