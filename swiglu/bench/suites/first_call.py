"""The wait for the first result, in a new process with nothing compiled."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import torch

from swiglu.bench import peers
from swiglu.bench.record import OURS, Case, Row
from swiglu.bench.suite import Call, Suite
from swiglu.bench.suites import elementwise, gate_up, mlp
from swiglu.bench.targets import Target
from swiglu.bench.timing import Quantiles
from swiglu.environment import describe


def operation(case: Case) -> str:
    return "activation" if not case.hidden else "gate_up" if case.tokens <= 16 else "mlp step"


def first_call_us(case: Case, device: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    functions = {"eager": peers.eager(case.layout), OURS: elementwise.ours(case.layout)}
    calls: list[Call]
    if operation(case) == "activation":
        calls = [partial(function, *elementwise.operands(case, device)) for function in functions.values()]
    elif operation(case) == "gate_up":
        x, weights = gate_up.operands(case, device)
        calls = [partial(f, x, *weights) for f in (peers.after_gemms(functions["eager"]), gate_up.ours(case.layout))]
    else:
        inputs, dy = mlp.operands(case, device)
        calls = [
            mlp.Step(f, inputs, case.layout, dy) for f in (peers.as_mlp(functions["eager"]), mlp.ours(case.layout))
        ]
    for call in calls:  # Eager goes first, and pays for starting CUDA, cuBLAS and autograd.
        start = time.perf_counter()
        call()
        torch.cpu.synchronize() if device == "cpu" else torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def in_new_process(case: Case, device: str) -> list[Row]:
    row = Row(operation(case), case)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as process:
        try:
            row.times[OURS] = Quantiles.of([process.submit(first_call_us, case, device, cache).result()])
        except Exception as error:
            row.problems[OURS] = describe(error)
    return [row]


class FirstCall(Suite):
    def measure(self, cases: Sequence[Case], skip: Collection[str], device: str = "cuda") -> Iterator[list[Row]]:
        torch.cuda.empty_cache()
        # With four cores for each process, they do not slow each other.
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as threads:
            yield from threads.map(partial(in_new_process, device=device), cases)


SUITE = FirstCall(
    name="first_call",
    title="The first call",
    about="Wall time of the first call in a new process with an empty kernel cache, once eager torch has run the same "
    "operation. It includes loading Triton or CuTe DSL, and compiling. Each figure is one measurement.",
    cases=[Case(8192, 0, 14336), Case(1, 4096, 14336), Case(8192, 4096, 14336)],
    targets=[Target("Under 5 seconds", (), slack=5e6)],
)
