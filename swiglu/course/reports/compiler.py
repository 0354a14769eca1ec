"""Compiles the Triton kernels that a function launches, for a named GPU that need not be present."""

from collections.abc import Callable
from typing import Any

from swiglu.course.reports.report import GPUS, CompileError, CompileReport
from swiglu.course.runtime import mode, worker
from swiglu.course.runtime.observer import Call, InsideCustomOps, Observer


def compile_reports(function: Any, /, *args: Any, gpu: str, **kwargs: Any) -> list[CompileReport]:
    """Collects the launches where Triton interprets, and then compiles them where it compiles."""
    calls = worker.interpreted(_calls, function, args, kwargs, data=False)
    return worker.compiling(_compile, calls, gpu)


class _Collector(Observer):
    """Takes note of launches and lets none happen."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def launch(self, call: Call, run: Callable[[], None]) -> None:
        self.calls.append(call)


def _calls(function: Any, args: tuple, kwargs: dict[str, Any]) -> list[Call]:
    from swiglu.course.runtime import triton_internals

    collector = _Collector()
    with triton_internals.watching(collector), InsideCustomOps():
        (function[(1,)] if mode.is_kernel(function) else function)(*args, **kwargs)
    return [triton_internals.without_data(call) for call in collector.calls]


def _compile(calls: list[Call], gpu: str) -> list[CompileReport]:
    from swiglu.course.runtime import triton_internals

    reports = []
    for call in calls:
        name = call.kernel.fn.__name__
        try:
            reports.append(CompileReport(name, gpu, call.grid, **triton_internals.compile_call(call, GPUS[gpu][0])))
        except Exception as error:
            raise CompileError(
                f"{name} does not compile for {gpu}.\n{triton_internals.explain_compilation(error)}"
            ) from None
    return reports
