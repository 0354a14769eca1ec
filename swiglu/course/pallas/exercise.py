"""Exercises whose answer is a JAX function that calls Pallas TPU kernels. They are graded on the CPU."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxprs_in_params

from swiglu.course.grading import compare
from swiglu.course.grading.exercise import Wrong, attempt
from swiglu.course.grading.function import Function, Named, in_case
from swiglu.course.pallas.planning import Plan, lowered_for_tpu, overriding, plans, size
from swiglu.course.reports.report import CompileError
from swiglu.course.tracing.bounds import OutOfBounds
from swiglu.course.tracing.trace import Trace

# Buffers get half of the package's VMEM budget. The rest is left for the compiler's temporaries.
BUFFER_BUDGET = 16 * 2**20
ONE_ROUNDING = (1.01 * 2**-8, 1e-6)  # These relative and absolute tolerances allow one rounding to bfloat16.

# Each key is a part of one of JAX's error messages, and its value is the likely cause.
_CAUSES = {
    "Invalid dtype for `swap`": "a store does not convert. Round with `.astype(ref.dtype)` first.",
    "Attempted boolean conversion": "Python's `if` cannot look at a traced value. Use `@pl.when` or `jnp.where`.",
    "Custom VJP bwd rule must produce": "the backward rule must return a tuple, with a gradient for each input.",
    "Custom VJP fwd rule": "the forward rule must return a pair: the result, and what to save for backward.",
}


@dataclass(repr=False)
class Planned(Trace):
    plans: list[Plan]


@dataclass
class Pallas(Function):
    """A `Function` of JAX arrays. Its cases and its reference are in torch, like any other's.

    Attributes:
        large: Builds meta tensors of a real size, at which VMEM, copies and traffic are judged.
        calls: How many `pallas_call`s there should be.
        transfer: The fewest bytes that a copy of the largest block may move.
        traffic: The most bytes that the kernels may copy, as a function of the arguments.
    """

    _: KW_ONLY
    large: Callable[[], tuple]
    traffic: Callable[..., int]
    calls: int = 1
    transfer: int = 0

    def grade(self, answer: Any) -> list[str]:
        if not callable(answer):
            raise Wrong("Pass the function itself, without calling it.")
        with jax.default_device(jax.devices("cpu")[0]):
            self._grade_cases(answer)
            inputs = self._build(self.large)
            with in_case("At full size", inputs):
                self._grade_lowering(answer, inputs)
                self._grade_large(answer, inputs)
            for case in self.cases:
                with in_case(f'Case "{case}"', inputs := self._inputs(case)):
                    self._grade_lowering(answer, inputs)
        return [f"{len(self.cases)} cases", "VMEM", "copies", "lowered for a TPU"]

    def _plans(self, answer: Any, inputs: Named) -> list[Plan]:
        def find() -> list[Plan]:
            try:
                return plans(self._call(answer), *map(_shape, inputs.values()))
            except OutOfBounds as error:
                raise Wrong(str(error)) from None
            except Exception as error:
                error.__notes__ = [f"Likely cause: {cause}" for words, cause in _CAUSES.items() if words in str(error)]
                raise  # JAX's own note is now gone: it is about a traceback that the reader is not shown.

        found = attempt(find, self.seconds)
        for hazard in filter(None, (plan.hazard() for plan in found)):
            raise Wrong(f"On a TPU this would go wrong: {hazard}")
        return found

    def _trace(self, answer: Any, inputs: Named) -> Trace:
        found = self._plans(answer, inputs)
        # XLA's simplifier turns `x * mask` into a `where`, which would hide garbage that a TPU adds in.
        # It would also drop the roundings between one bfloat16 operation and the next.
        literally: dict[str, Any] = {"xla_disable_hlo_passes": "algsimp", "xla_allow_excess_precision": False}
        function = jax.jit(overriding(self._call(answer), True, []), compiler_options=literally)

        def run(*tensors: torch.Tensor) -> Any:
            arrays = [t.float().numpy().astype(_shape(t).dtype) for t in tensors]
            return jax.tree.map(lambda y: torch.from_dlpack(jax.block_until_ready(y)), function(*arrays))

        return Planned(attempt(lambda: self._evaluate(run, inputs), self.seconds), [], {}, found)

    def _blame(self, trace: Any, found: compare.Mismatch) -> tuple[str, str | None]:
        if found.index is None:
            return "", None
        got = trace.result[found.output]
        # Results are taken to come from the kernels in order: the first from the first output of its shape.
        place = [name for name, y in trace.result.items() if y.shape == got.shape].index(found.output)
        outputs = [(p, x) for p in trace.plans for x in p.operands if x.is_output and x.shape == got.shape]
        if place >= len(outputs):
            return "", None
        plan, x = outputs[place]
        steps = np.flatnonzero((x.indices == np.array(found.index) // x.block).all(axis=1))
        if not len(steps):
            return "", "no grid step is given that block. Is the grid too small, or an index map wrong?"
        first, last = plan.name(steps[0]), plan.name(steps[-1])
        owner = f"grid step {first}" if len(steps) == 1 else f"grid steps {first} to {last}"
        garbage = (
            "the interpreter puts NaN where a TPU has garbage: in an output or scratch block before it is first "
            "written, and past the edge of a ragged block. Only `jnp.where` removes it: 0 × NaN is NaN."
        )
        return f" It belongs to {owner} of {plan.kernel}.", garbage if got[found.index].isnan() else None

    def _grade_cost(self, trace: Any, inputs: Named) -> None:
        if not trace.plans:
            raise Wrong("Right, but no Pallas kernel did the work. Call it as `pl.pallas_call`.")
        if len(trace.plans) != self.calls:
            raise Wrong(f"Right, but the number of kernel calls is {len(trace.plans)}, and should be {self.calls}.")
        for name, exact in self._evaluate(self.reference, {k: v.double() for k, v in inputs.items()}).items():
            got = trace.result[name]
            if got.dtype == torch.bfloat16 and (found := compare.mismatch(name, got, exact, got.dtype, ONE_ROUNDING)):
                raise Wrong(
                    f"Nearly right, but further off than one rounding: {found.message}\nLikely cause: the arithmetic "
                    "is in bfloat16. Convert the blocks with `.astype(jnp.float32)`, and round only to store."
                )

    def _grade_large(self, answer: Any, inputs: Named) -> None:
        found = self._plans(answer, inputs)
        for plan in found:
            if plan.vmem > BUFFER_BUDGET:
                raise Wrong(f"Right, but it needs {size(plan.vmem)} of VMEM. Allowed: {size(BUFFER_BUDGET)}.\n\n{plan}")
            if (most := max(x.transfer for x in plan.operands)) < self.transfer:
                raise Wrong(f"Right, but a copy moves only {size(most)}. Wanted: {size(self.transfer)}.\n\n{plan}")
        if (moved := sum(plan.bytes for plan in found)) > (allowed := self.traffic(*inputs.values())):
            tables = "\n\n".join(map(str, found))
            raise Wrong(f"Right, but it copies {size(moved)}. Allowed: {size(allowed)}.\n\n{tables}")
        program = jax.make_jaxpr(overriding(self._call(answer), True, []))(*map(_shape, inputs.values()))
        if outside := _outside(program.jaxpr, max(t.numel() for t in inputs.values()) // 4):
            raise Wrong(f"Right, but JAX makes large arrays outside your kernels, in {', '.join(outside)}.")

    def _grade_lowering(self, answer: Any, inputs: Named) -> None:
        try:
            lowered_for_tpu(self._call(answer), *map(_shape, inputs.values()))
        except CompileError as error:
            raise Wrong(f"Right in the interpreter, but {error}") from None


def _shape(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def _outside(jaxpr: Any, elements: int) -> list[str]:
    """The primitives, other than kernels, whose results have at least this many elements."""
    names = []
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            continue
        inner = list(jaxprs_in_params(equation.params))
        names += [name for part in inner for name in _outside(part, elements)]
        if not inner and any(result.aval.size >= elements for result in equation.outvars):
            names.append(equation.primitive.name)
    return list(dict.fromkeys(names))
