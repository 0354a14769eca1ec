"""Chapter 10: CuTe layouts. The DSL itself works out what each layout question's answer is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from cutlass import cute
from torch import Tensor
from torch.nn.functional import silu

from swiglu import Activation
from swiglu.course.cases import BFLOAT16, Cases, each, randn
from swiglu.course.cute import scratchpad
from swiglu.course.cute.exercise import CuteKernel
from swiglu.course.cute.notation import offsets, parse, sizes
from swiglu.course.cute.tracer import CuteTrace
from swiglu.course.grading import Compiled, Exercise, Wrong
from swiglu.kernels.cute.activation import gated


@dataclass
class Question:
    """`mistakes` maps an explanation to the layout that it explains. With `simplest`, the spelling counts too."""

    expected: Callable[[], cute.Layout]
    mistakes: dict[str, str]
    simplest: bool = False

    def fault(self, got: cute.Layout) -> str | None:
        expected = self.expected()
        if self.simplest and offsets(got) == offsets(expected):
            shortest = len(cute.flatten((got.shape,))) == cute.rank(expected)
            return None if shortest else f"{got} is the same function, but it can be written with fewer modes."
        if cute.size(got) != cute.size(expected):
            return f"{got} has {cute.size(got)} elements, and should have {cute.size(expected)}."
        if not self.simplest and sizes(got) != sizes(expected):
            return f"{got} has modes of sizes {sizes(got)}, and should have {sizes(expected)}."
        for index, (a, b) in enumerate(zip(offsets(got), offsets(expected), strict=True)):
            if a != b:
                place = tuple(map(int, np.unravel_index(index, sizes(got), order="F")))
                return f"{got} gives {a} at {place if len(place) > 1 else index}, and should give {b}."
        return None


def judge_layouts(questions: dict[str, Question], answers: Any) -> None:
    if not isinstance(answers, dict) or answers.keys() != questions.keys():
        raise Wrong(f"Your answer should be a dict with the keys {list(questions)}.")
    with scratchpad():
        for key, question in questions.items():
            got = parse(answers[key])
            if fault := question.fault(got):
                causes = [cause for cause, text in question.mistakes.items() if offsets(parse(text)) == offsets(got)]
                raise Wrong("\n".join([f"In {key!r}, {fault}", *(f"Likely cause: {cause}" for cause in causes[:1])]))


WRITTEN = {
    "a": Question(
        lambda: parse("(3,4):(2,6)"),
        {
            "those are a contiguous tensor's strides, but a view keeps the memory as it was.": "(3,4):(4,1)",
            "the slice skips every other element.": "(3,4):(1,6)",
        },
    ),
    "b": Question(lambda: parse("(3,5):(0,1)"), {"all three rows are the same five numbers in memory.": "(3,5):(5,1)"}),
    "c": Question(
        lambda: parse("(2,(4,3)):(24,(1,8))"),
        {
            "in a nested mode the first part runs fastest, so the run of four comes first.": "(2,(3,4)):(24,(8,1))",
            "a row holds the twelve ups as well.": "(2,(4,3)):(12,(1,8))",
            "four ups lie between one run of gates and the next.": "(2,12):(24,1)",
        },
    ),
    "d": Question(
        lambda: parse("((2,2),(3,3)):((3,18),(1,6))"),
        {"in a nested mode the first part runs fastest: the step inside a tile.": "((2,2),(3,3)):((18,3),(6,1))"},
    ),
}

ALGEBRA = {
    "coalesce": Question(
        lambda: cute.coalesce(parse("(2,(1,3),4):(4,(9,8),1)")),
        {"coalescing may not reorder modes, because that changes the function.": "24:1"},
        simplest=True,
    ),
    "composition": Question(
        lambda: cute.composition(parse("(4,6):(6,1)"), parse("(2,3):(2,8)")),
        {"B's strides are steps through A's indices, which run down A's columns first.": "(2,3):(2,8)"},
    ),
    "complement": Question(
        lambda: cute.complement(parse("3:2"), 18),
        {
            "a complement holds only the place where each copy starts.": "(3,2,3):(2,1,6)",
            "those copies leave the odd places empty. One more fits into the gaps of each.": "3:6",
            "those are the right places, but a complement lists them in increasing order.": "(3,2):(6,1)",
        },
        simplest=True,
    ),
    "zipped_divide": Question(
        lambda: cute.zipped_divide(parse("(6,8):(8,1)"), (3, 2)),
        {
            "that is logical_divide. Zipping gathers both modes of the tile first.": "((3,2),(2,4)):((8,24),(1,2))",
            "a tile is a view, so it keeps the matrix's row stride.": "((3,2),(2,4)):((2,1),(24,6))",
            "strides are in memory, where the next tile down is three whole rows on.": "((3,2),(2,4)):((8,1),(3,2))",
        },
    ),
}

TILE, THREADS = (8, 128), 64


@cute.kernel
def shared_out_kernel(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor, tv: cute.Layout) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    gate, up, y = [cute.composition(cute.zipped_divide(t, TILE)[None, block], tv)[thread, None] for t in (gate, up, y)]
    y.store(gated(gate.load().to(cute.Float32), up.load().to(cute.Float32), Activation()).to(y.element_type))


def with_layout(text: Any) -> Callable:
    """The launcher that shares out its tiles by the reader's thread-value layout."""
    with scratchpad():
        tv = parse(text)
        if sizes(tv) != (THREADS, 16):
            raise Wrong(f"{tv} has modes of sizes {sizes(tv)}. It needs two: {THREADS} threads, then 16 values.")
        if missed := sorted(set(range(TILE[0] * TILE[1])) - set(offsets(tv))):
            column, row = divmod(missed[0], TILE[0])
            raise Wrong(f"No thread holds row {row}, column {column} of the tile, whose index is {missed[0]}.")
        shape, stride = tv.shape, tv.stride

    @cute.jit
    def launcher(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor) -> None:
        blocks = cute.size(cute.zipped_divide(y, TILE), mode=[1])
        kernel = shared_out_kernel(gate, up, y, cute.make_layout(shape, stride=stride))
        kernel.launch(grid=(blocks, 1, 1), block=(THREADS, 1, 1))

    return launcher


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def interleaved(h: Tensor) -> Tensor:
    return swiglu(h[:, 0::2], h[:, 1::2])


def bfloat16(count: int, **shapes: tuple[int, ...]) -> Cases:
    make = partial(randn, dtype=BFLOAT16, scale=3)
    return {name.replace("_", " "): each(partial(make, *shape), count) for name, shape in shapes.items()}


def large(*shape: int, count: int = 2) -> Callable[[], tuple]:
    return each(lambda: torch.empty(shape, dtype=BFLOAT16, device="meta"), count)


def efficient(trace: CuteTrace, *inputs: Tensor, store_bits: int = 128, spare: int = 0, advice: str = "") -> None:
    """Checks that nothing is read twice, all but `spare` bytes each way are in vectors, and warps coalesce."""
    for name, tensor in trace.tensors.items():
        if tensor.loaded > tensor.bytes:
            raise Wrong(f"Right, but it reads {name} {tensor.loaded / tensor.bytes:.3g} times over.")
    for kind, least, hint in (("load", 128, advice), ("store", store_bits, "One `.store()` writes a whole vector.")):
        narrow = {bits: size for bits, size in trace.widths(kind).items() if bits < least}
        if sum(narrow.values()) > spare:
            raise Wrong(
                f"Right, but it {kind}s {sum(narrow.values()):,} bytes in pieces of {max(narrow)} bits, and could move "
                f"{least}. {hint}"
            )
    if inputs[0].shape[-1] % 128 == 0 and trace.sector_use < 1:
        raise Wrong(
            f"Right, but its warps use only {trace.sector_use:.0%} of the sectors that they ask for. In each load and "
            "store, neighbouring threads should get neighbouring addresses."
        )


NEIGHBOURS = "A thread's values must be neighbours in memory, in a way that its layout shows."

EXERCISES: dict[str, Exercise] = {
    "10.1": Exercise("Write the layout", judge=partial(judge_layouts, WRITTEN)),
    "10.2": Exercise("The algebra by hand", judge=partial(judge_layouts, ALGEBRA)),
    "10.3": CuteKernel(
        "Two vectors per thread",
        swiglu,
        bfloat16(2, one_tile=TILE, four_tiles=(16, 256)),
        build=with_layout,
        verify=partial(efficient, advice="In a tile of 8 rows, the next element of a row is 8 indices on."),
    ),
    "10.4": CuteKernel(
        "Three bugs at the edges",
        swiglu,
        bfloat16(2, whole_tiles=(16, 128), wide=(8, 256), spare_rows=(11, 128), spare_columns=(8, 72), tiny=(1, 8)),
        verify=partial(efficient, advice=NEIGHBOURS),
        compiled=Compiled(large(8192, 14336), load_bits=128, store_bits=128, spills=0),
    ),
    "10.5": CuteKernel(
        "Any length",
        swiglu,
        bfloat16(2, whole_vectors=(2048,), ragged=(13,), short=(3,), long=(5003,), one_over=(1025,), one_short=(1023,)),
        verify=partial(efficient, spare=28, advice="Only the last, partial vector may go element by element."),
        compiled=Compiled(large(8191 * 14335)),
    ),
    "10.6": CuteKernel(
        "Interleaved",
        interleaved,
        # The first has two vectors per row, to tell the mistakes apart. Only a tall one exposes uncoalesced warps.
        bfloat16(1, small=(2, 16), tiny=(1, 8), aligned=(32, 256), ragged=(5, 344), tall=(67, 24), wide=(2, 4104)),
        gate="h",
        mistakes={
            "gate and up are swapped: the gates are at the even indices.": lambda h: swiglu(h[:, 1::2], h[:, 0::2]),
            "that takes the first half of a row for the gates.": lambda h: swiglu(*h.chunk(2, 1)),
            "that takes the first four of a thread's eight values for gates. In `reshape`, the first mode runs "
            "fastest.": lambda h: swiglu(*h.unflatten(1, (-1, 2, 4)).unbind(2)).flatten(1),
        },
        verify=partial(efficient, store_bits=64, advice="Load gates and ups together, and part them in registers."),
        compiled=Compiled(large(8192, 28672, count=1), load_bits=128, store_bits=64, spills=0),
    ),
}
