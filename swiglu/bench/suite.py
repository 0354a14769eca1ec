"""What a suite is made of, and how its contenders are checked and then timed."""

import copy
import gc
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

import swiglu
from swiglu.bench import timing
from swiglu.bench.fingerprint import DENSE_KERNELS, Kernels
from swiglu.bench.record import AGAIN, CEILINGS, LIMIT, OURS, TRITON, Case, Row
from swiglu.bench.targets import Target
from swiglu.environment import describe
from swiglu.kernels.backends import BACKENDS

Module = TypeVar("Module", bound=nn.Module)
T = TypeVar("T")
Call = Callable[[], Any]  # It returns a tensor, or a sequence of them.
Timer = Callable[[timing.Contenders], dict[str, timing.Quantiles]]
Faults = Mapping[str, Mapping[str, str]]  # For a `Suite.key`, the contenders whose kernels faulted there, and how.

# Relative Frobenius error: a few times eager torch's own, and far below that of any wrong formula.
TOLERANCE = {"bfloat16": 1.5e-2, "float16": 3e-3, "float32": 2e-5}


@dataclass
class Trial:
    """One operation on one case's tensors, which becomes one row.

    Attributes:
        expected: Computes the right result, in higher precision.
        rows: The part of each result that `expected` gives.
        memory: Measures the memory of the contender with that name.
        decode: Turns a result into tensors for the check. It is not timed.
        tolerance: Replaces the dtype's tolerance.
        own_expected: Replaces `expected` for the contenders that are named, whose weights have other values.
        own_tolerance: Replaces `tolerance` for the contenders that are named.
        timer: Replaces the suite's timer.
        context: Is entered once, around all calls of all contenders. `expected` runs outside it.
        limit_us: Computes the least time that the operation could take. It is asked only in a timed run.
    """

    op: str
    contenders: dict[str, Call]
    expected: Call
    rows: Tensor | slice = field(default_factory=lambda: slice(None))
    bytes_moved: int = 0
    memory: Callable[[str], timing.Memory] | None = None
    decode: Callable[[Any], Tensor | Sequence[Tensor]] = lambda result: result
    tolerance: float | None = None
    own_expected: Mapping[str, Call] = field(default_factory=dict)
    own_tolerance: Mapping[str, float] = field(default_factory=dict)
    timer: Timer | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    limit_us: Callable[[], float] | None = None


@dataclass(frozen=True)
class Compiling:
    """How a suite's kernels are compiled ahead, in parallel processes.

    Attributes:
        apart: The contenders that get a job of their own for each case.
        rest: Whether the other contenders have anything to compile. They share one job for each case.
        nbytes: About how much GPU memory one job needs.
    """

    apart: tuple[str, ...] = ()
    rest: bool = True
    nbytes: Callable[[Case], int] = lambda case: min(4 << 30, footprint(case))


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    about: str  # This is Markdown, for the performance page.
    cases: Sequence[Case]
    targets: Sequence[Target]
    trials: Callable[[Case, str], Iterable[Trial]] = lambda case, device: ()
    timer: Timer = timing.device_times
    chart: Literal["sweep", "bars", "ladder"] | None = None
    kernels: Kernels = DENSE_KERNELS  # A change in these makes the suite's record stale.
    compiling: Compiling | None = field(default_factory=Compiling)
    columns: Sequence[str] = (TRITON,)  # `--brief` shows these contenders beside ours.

    def accepts(self, case: Case) -> bool:
        return any(
            (bool(own.hidden), bool(own.experts)) == (bool(case.hidden), bool(case.experts)) for own in self.cases
        )

    def key(self, case: Case) -> str:
        return f"{self.name}, {case}"

    def measure(
        self, cases: Sequence[Case], skip: Collection[str], device: str = "cuda", faults: Faults | None = None
    ) -> Iterator[list[Row]]:
        """The rows of each case in turn."""
        clean_up()
        gc.freeze()  # Whatever earlier suites have left on the GPU, no collection here walks through the libraries.
        try:
            for case in cases:
                yield self._rows(case, skip, device, (faults or {}).get(self.key(case), {}))
                torch.cuda.synchronize()  # This raises if a kernel has faulted. The process can then run no other.
                clean_up()
        finally:
            forget_kept()
            gc.unfreeze()

    def _rows(self, case: Case, skip: Collection[str], device: str, faulted: Mapping[str, str]) -> list[Row]:
        rows = []
        try:
            for trial in self.trials(case, device):
                rows.append(self._row(trial, case, skip, faulted))
                del trial
        except Exception as error:
            rows.append(Row(self.name, case, problems={"all": describe(error)}))
        return rows

    def _row(self, trial: Trial, case: Case, skip: Collection[str], faulted: Mapping[str, str]) -> Row:
        row = Row(trial.op, case, round(trial.bytes_moved / timing.l2_bytes(), 3))
        row.problems = {name: why for name, why in faulted.items() if name in trial.contenders and name not in skip}
        if OURS in faulted:  # This package's other contenders are likely to run the same kernel.
            skip = [*skip, *(name for name in trial.contenders if name.startswith(OURS) and name != TRITON)]
        references = {name: trial.own_expected.get(name, trial.expected) for name in trial.contenders}
        references = {name: call for name, call in references.items() if name not in (*skip, *faulted)}
        results = {call: call() for call in dict.fromkeys(references.values())}
        with trial.context():
            right = _screen(trial, {name: results[call] for name, call in references.items()}, row)
            del results
            row.times = (trial.timer or self.timer)(right | ({AGAIN: right[OURS]} if OURS in right else {}))
        if trial.limit_us:
            row.times[LIMIT] = timing.Quantiles.of([trial.limit_us()])
        return row


_KEPT: dict[Hashable, Any] = {}


def kept(make: Callable[..., T], *arguments: Hashable) -> T:
    """`make(*arguments)`, which cases in a row share. It is kept until another is asked for, or the suite ends."""
    if (key := (make, *arguments)) not in _KEPT:
        forget_kept()
        _KEPT[key] = make(*arguments)
    return _KEPT[key]


def forget_kept() -> None:
    _KEPT.clear()


def clean_up() -> None:
    """Let go of a case's tensors and compiled graphs, so that the next case gets static shapes too."""
    torch.compiler.reset()
    if torch.cuda.memory_allocated() > 2**29:
        gc.collect()
    if torch.cuda.memory_allocated() <= 2**29:
        gc.freeze()  # What is left is the libraries' own, and walking through it takes most of a collection.


def _screen(trial: Trial, expected: Mapping[str, Any], row: Row) -> dict[str, Call]:
    """Returns the contenders that give their `expected`. Their memory, and what is wrong with others, goes in `row`."""
    right = {}
    for name, wanted in expected.items():
        call = trial.contenders[name]
        tolerance = trial.own_tolerance.get(name, trial.tolerance or TOLERANCE[row.case.dtype])
        try:
            result = call()
            if name not in CEILINGS:
                check(trial.decode(result), wanted, trial.rows, tolerance)
            del result
            torch.cuda.synchronize()
            if trial.memory:
                row.memory[name] = trial.memory(name)
            right[name] = call
        except Exception as error:
            row.problems[name] = describe(error)
    return right


def check(
    results: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor], rows: Tensor | slice, tolerance: float
) -> None:
    """Raise unless each result is close to its expected value. The results are spoilt on the way."""
    pairs = zip(*((x,) if isinstance(x, Tensor) else x for x in (results, expected)), strict=True)
    for index, (result, wanted) in enumerate(pairs):
        got = result.detach()[rows]
        if got.shape != wanted.shape:
            raise ValueError(f"result {index} has shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
        error = ((got - wanted).norm() / wanted.norm()).item()
        # The next contender will be handed this memory, and must not find the answer already in it.
        result.data.neg_()
        if not error <= tolerance:
            raise ValueError(f"result {index} is wrong: relative error {error:.1e}, above {tolerance:.1e}")


def random(case: Case, device: str, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, case.dtype), device=device).normal_(std=scale)


def sharing_weights(module: Module) -> Module:
    """A copy for one contender to change, which reads the very same parameters."""
    return copy.deepcopy(module, {id(p): p for p in module.parameters()})


def in_float32(module: Module) -> Module:
    """A copy to compute the expected result with. Parameters that are frozen stay so."""
    upcast = {id(p): nn.Parameter(p.detach().float(), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, upcast)


def patched(module: Module, backend: str | None = None) -> Module:
    """`module` after `swiglu.patch`. It raises if anything was left alone, which would then be timed as ours."""
    if (report := swiglu.patch(module, backend=backend)).left or not report.patched:
        raise ValueError(report)
    return module


def deferred(make: Callable[[], Callable[..., T]]) -> Callable[..., T]:
    """The function that `make` returns. It is made at its first call, so a failure leaves out only that contender."""
    made = cache(make)
    return lambda *inputs: made()(*inputs)


def on_each_backend(call: Callable[..., Any], case: Case, device: str) -> dict[str, Call]:
    """`call` as a contender for each GPU backend that can run it, such as `swiglu triton`."""
    where = torch.device(device), getattr(torch, case.dtype)
    names = [name for name in ("triton", "cute") if not BACKENDS[name].refusal(*where)]
    return {f"{OURS} {name}": partial(call, backend=name) for name in names}


def graphed(call: Call, device: str) -> Call:
    """`call` as the replay of a CUDA graph, which is captured at the first call. A CPU has no graphs."""

    @cache
    def captured() -> tuple[torch.cuda.CUDAGraph, Any]:
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, call()

    def replay() -> Any:
        graph, result = captured()
        graph.replay()
        return result

    return call if device == "cpu" else replay


def some_rows(case: Case, device: str) -> Tensor:
    """Up to 256 tokens, from the first to the last: enough to check, and small enough to check in float64."""
    return torch.linspace(0, case.tokens - 1, min(case.tokens, 256), dtype=torch.float64, device=device).long()


def gets_extra_row(case: Case, chosen: Collection[Case], defaults: Collection[Case]) -> bool:
    """To keep the benchmark short, only the `chosen` default cases get some rows. A user's own case gets them all."""
    return case in chosen or case not in defaults


def footprint(case: Case) -> int:
    """A generous estimate of the GPU memory that all of a case's contenders and its reference need, in bytes."""
    if case.experts:
        activations = 24 * case.itemsize * case.tokens * case.top_k * (case.width + case.hidden)
        return activations + 12 * case.experts * case.expert_bytes
    return case.itemsize * (20 * case.tokens * (case.width + case.hidden) + 32 * case.hidden * case.width)
