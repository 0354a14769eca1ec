"""Exercises whose answer is a function, graded on its values."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from swiglu.course.cases import Cases, randn
from swiglu.course.grading import compare
from swiglu.course.grading.exercise import Exercise, Wrong, attempt
from swiglu.course.runtime import worker
from swiglu.course.tracing import tracer
from swiglu.course.tracing.bounds import program_name
from swiglu.course.tracing.trace import Trace

Named = dict[str, Any]
INCOMING = "incoming gradient"
# This case is the first one again, with its gates scaled far past 88.7, where exp overflows float32.
LARGE_GATES, GATE_SCALE = "large gates", 1024
OVERFLOW = (
    "an exponential overflows, and inf / inf or 0 · inf is NaN. "
    "exp(g) / (1 + exp(g)) does so for a large gate, and 1 / (1 + exp(-g)) does not."
)


@dataclass
class Function(Exercise):
    """An answer that must agree with `reference` on every case, and leave its inputs alone.

    Attributes:
        reference: Gets the case's arguments in float64. Its parameters name the inputs in the feedback.
        mistakes: Maps an explanation to a variant of `reference` that makes that mistake.
        run: `run(answer, *args)` calls an answer that is not a plain function, such as a bare kernel.
        gate: The input that the gates grow with. If the reference has it, the first case is tried again with that
            input scaled up, to find an activation that overflows.
        outputs: Names for the results, if there are several.
        dtype: Of the results, if not that of the first floating-point input.
        dtypes: Of the named results that differ from that.
        tolerance: Relative and absolute, or a function from a dtype to them.
        gradients: Also compare the gradients of the floating-point inputs. The incoming gradient is random, unless a
            case supplies it after the arguments.
        saved: With `gradients`, `saved(*args)` is how many bytes may be saved for backward besides the inputs.
        verify: `verify(trace, *args)` raises `Wrong` at any further fault in a case.
    """

    reference: Callable
    cases: Cases
    _: KW_ONLY
    mistakes: dict[str, Callable] = field(default_factory=dict)
    run: Callable | None = None
    gate: str = "gate"
    outputs: tuple[str, ...] = ()
    dtype: torch.dtype | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    tolerance: tuple[float, float] | Callable = compare.default_tolerance
    gradients: bool = False
    saved: Callable[..., int] | None = None
    verify: Callable[..., object] | None = None

    def grade(self, answer: Any) -> list[str]:
        if self.run is None and not callable(answer):
            raise Wrong(f"Pass the function itself, without calling it. This is {compare.describe(answer)}.")
        worker.interpreted(self._grade_cases, answer)
        return [
            f"{len(self.cases)} case{'s' * (len(self.cases) > 1)}",
            *self._grade_more(answer),
            *super().grade(answer),
        ]

    def _grade_more(self, answer: Any) -> list[str]:
        return []

    def _grade_cases(self, answer: Any) -> None:
        # Every value comes before any cost, so that "right, but" is true.
        traces = {}
        for case in self.cases:
            with in_case(f'Case "{case}"', inputs := self._inputs(case)):
                traces[case] = self._grade_values(answer, case, inputs), inputs
        if self.gate in inspect.signature(self.reference).parameters:
            with in_case(f'Case "{LARGE_GATES}"', inputs := self._inputs(LARGE_GATES)):
                self._grade_values(answer, LARGE_GATES, inputs)
        for case, (trace, inputs) in traces.items():
            with in_case(f'Case "{case}"', inputs):
                self._grade_cost(trace, inputs)

    def _grade_cost(self, trace: Trace, inputs: Named) -> None:
        if self.saved and (saved := trace.result["saved"]) > (allowed := self.saved(*arguments(inputs))):
            raise Wrong(f"Right, but it saves {saved:,} bytes for backward besides its inputs. Allowed: {allowed:,}.")
        if self.verify:
            self.verify(trace, *arguments(inputs))

    # Running

    def _inputs(self, case: str) -> Named:
        if case != LARGE_GATES:
            return self._build(self.cases[case])
        inputs = self._build(next(iter(self.cases.values())))
        return inputs | {self.gate: GATE_SCALE * inputs[self.gate]}

    def _build(self, make: Callable[[], tuple]) -> Named:
        """Fresh inputs, with the same values every time. The notebook's own random numbers are not disturbed."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            names = [*inspect.signature(self.reference).parameters, INCOMING]
            inputs = dict(zip(names, make(), strict=False))
            if self.gradients and INCOMING not in inputs:
                out = self.reference(*map(_upcast, inputs.values()))
                make_gradient = functools.partial(torch.empty, device="meta") if out.is_meta else randn
                inputs[INCOMING] = make_gradient(*out.shape, dtype=self._dtype(inputs))
        return inputs

    def _dtype(self, inputs: Named) -> torch.dtype:
        return self.dtype or next((value.dtype for value in inputs.values() if _is_float(value)), torch.float64)

    def _call(self, answer: Any) -> Callable:
        run = self.run
        return (lambda *args: run(answer, *args)) if run else answer

    def _evaluate(self, function: Callable, inputs: Named) -> Named:
        """The function's results by name, and its gradients if they are graded."""
        if not self.gradients:
            result = function(*inputs.values())
            if not self.outputs:
                return {"out": result}
            if not isinstance(result, (tuple, list)) or len(result) != len(self.outputs):
                raise Wrong(f"It should return ({', '.join(self.outputs)}), but returned {type(result).__name__}.")
            return dict(zip(self.outputs, result, strict=True))

        leaves = {k: v.detach().requires_grad_() for k, v in inputs.items() if _is_float(v) and k != INCOMING}
        saved = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = function(*arguments(inputs | leaves))
        if not isinstance(out, Tensor) or out.shape != inputs[INCOMING].shape:
            return {"out": out}
        if not out.requires_grad:
            raise Wrong("The result has no grad_fn: autograd cannot see how it was made, so no gradient flows back.")
        for leaf in leaves.values():
            saved.pop(leaf.untyped_storage().data_ptr(), None)
        gradients = torch.autograd.grad(out, list(leaves.values()), inputs[INCOMING], allow_unused=True)
        named = {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {"out": out.detach(), **named, "saved": sum(saved.values())}

    def _trace(self, answer: Any, inputs: Named) -> Trace:
        return attempt(lambda: tracer.record(lambda: self._evaluate(self._call(answer), inputs), inputs), self.seconds)

    # Judging

    def _mismatch(self, got: Named, function: Callable, case: str) -> compare.Mismatch | None:
        inputs = self._inputs(case)
        dtype = self._dtype(inputs)
        for name, expected in self._evaluate(function, {k: _upcast(v) for k, v in inputs.items()}).items():
            if name == "saved":
                continue
            own = inputs[name.removeprefix("d_")].dtype if self.gradients and name != "out" else dtype
            own = self.dtypes.get(name, own)
            tolerance = self.tolerance(own) if callable(self.tolerance) else self.tolerance
            if case == LARGE_GATES and isinstance(expected, Tensor):
                # Rounding errors grow with the inputs, and the other cases have judged them already.
                tolerance = tolerance[0], max(tolerance[1], 0.01 * expected.abs().max().item())
            if found := compare.mismatch(name, got.get(name), expected, own, tolerance):
                return found
        return None

    def _grade_values(self, answer: Any, case: str, untouched: Named) -> Trace:
        """The answer gets inputs of its own, which must still equal `untouched` afterwards."""
        inputs = self._inputs(case)
        try:
            trace = self._trace(answer, inputs)
        except Wrong as wrong:
            strides = "overflowed" not in str(wrong) and self._stride_cause(answer, case)
            raise Wrong(f"{wrong}\nLikely cause: {strides}" if strides else str(wrong)) from None
        for name, before in untouched.items():
            if isinstance(before, Tensor) and (
                changed := compare.mismatch(name, inputs[name], before, before.dtype, (0, 0))
            ):
                place = compare.element(name, changed.index or ())
                raise Wrong(f"The input {place} was overwritten. Its owner, autograd perhaps, may still need it.")
        if found := self._mismatch(trace.result, self.reference, case):
            writer, cause = self._blame(trace, found)
            if case == LARGE_GATES and found.is_nan:
                cause = OVERFLOW
            cause = cause or self._known_cause(trace.result, case) or self._stride_cause(answer, case)
            if found.is_nan and trace.launches and not cause:
                cause = (
                    "inf / inf after an exponential overflowed, 0 / 0 or 0 · inf, "
                    "or a sum over lanes that a masked load without `other=` left undefined."
                )
            raise Wrong(found.message + writer + f"\nLikely cause: {cause}" * bool(cause))
        return trace

    def _blame(self, trace: Trace, found: compare.Mismatch) -> tuple[str, str | None]:
        return _blame_program(trace, found)

    def _known_cause(self, got: Named, case: str) -> str | None:
        variants = dict(self.mistakes)
        inputs = self._inputs(case)
        names = [name for name, value in inputs.items() if isinstance(value, Tensor) and name != INCOMING]
        if names[:2] == list(inputs)[:2] and len(names) > 1 and inputs[names[0]].shape == inputs[names[1]].shape:
            variants[f"{names[0]} and {names[1]} are swapped."] = lambda a, b, *rest: self.reference(b, a, *rest)
        return next((cause for cause, variant in variants.items() if not self._mismatch(got, variant, case)), None)

    def _stride_cause(self, answer: Any, case: str) -> str | None:
        inputs = self._inputs(case)
        strided = {k: v.contiguous() for k, v in inputs.items() if isinstance(v, Tensor) and not v.is_contiguous()}
        with contextlib.suppress(Wrong):
            if strided and not self._mismatch(self._trace(answer, inputs | strided).result, self.reference, case):
                return "a stride is ignored, or used for the wrong tensor. Contiguous copies of these inputs pass."
        return None


@contextlib.contextmanager
def in_case(title: str, inputs: Named) -> Iterator[None]:
    """Put a description of the inputs before any feedback."""
    try:
        yield
    except Wrong as wrong:
        described = "; ".join(f"{name} is {compare.describe(value)}" for name, value in inputs.items())
        raise Wrong(f"{title}: {described}.\n{wrong}") from None


def _blame_program(trace: Trace, found: compare.Mismatch) -> tuple[str, str | None]:
    """Returns a sentence on the program behind a wrong element, and the cause if the trace shows it."""
    if found.index is None or not trace.launches or found.output not in trace.tensors:
        return "", None
    tensor = trace[found.output]
    writers = [program_name(program) for program in dict.fromkeys(tensor.programs(found.index))]
    if not writers:
        cause = "no program wrote that element. Is the grid too small, a mask too tight or an offset missing?"
        return "", None if tensor.written_by_torch else cause
    if found.is_nan and not tensor.written_by_torch and all(access.kind == "atomic" for access in tensor.of("store")):
        return "", "an atomic combines with what is already there, and nothing was. Make the tensor with zeros."
    if len(writers) == 1:
        return f" Program {writers[0]} wrote it.", None
    if tensor.has_atomics:
        return f" {len(writers)} programs updated it.", None
    cause = (
        "several programs write to one element. Is the program id missing from an offset, or a mask too wide? "
        "If each holds a part of the result, they need an atomic, or a place each."
    )
    return f" Programs {writers[0]} and {writers[-1]} both wrote it.", cause


def arguments(inputs: Named) -> list[Any]:
    return [value for name, value in inputs.items() if name != INCOMING]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _upcast(value: Any) -> Any:
    return value.double() if _is_float(value) else value
