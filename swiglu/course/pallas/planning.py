"""What a TPU would copy for a `pallas_call`, worked out from its grid and BlockSpecs. No kernel runs."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl

from swiglu.bench import style
from swiglu.course.pallas.profile import lowered
from swiglu.course.reports.report import CompileError
from swiglu.course.tracing.bounds import OutOfBounds, program_name
from swiglu.course.tracing.trace import Trace
from swiglu.course.tracing.traffic import Access, Step, TensorTraffic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STEPS = 2**20
_GRID_SPEC_FIELDS = ("grid", "in_specs", "out_specs", "scratch_shapes")


def size(nbytes: float) -> str:
    unit, name = (2**20, "MiB") if nbytes >= 2**20 else (2**10, "KiB")
    return f"{nbytes / unit:,.2f}".rstrip("0").rstrip(".") + f" {name}"


def in_vmem(shape: tuple[int, ...], itemsize: int) -> int:
    """The bytes of a buffer, which is made of whole tiles."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading) * pl.cdiv(rows * itemsize, 32) * 32 * pl.cdiv(columns, 128) * 128


@dataclass
class Operand:
    """An input or output. `indices` has a row for each grid step: the block that the step is given."""

    name: str
    shape: tuple[int, ...]
    itemsize: int
    block: tuple[int, ...]
    indices: np.ndarray
    is_output: bool

    @property
    def copied(self) -> np.ndarray:
        """For each step, whether its block is another than the last step's. If not, it stays in VMEM."""
        return np.append(True, np.diff(self.indices, axis=0).any(axis=1))

    @property
    def sizes(self) -> np.ndarray:
        """The bytes of each copy. One that hangs over an edge is cut short."""
        return np.minimum(self.block, self.shape - self.indices[self.copied] * self.block).prod(axis=1) * self.itemsize

    @property
    def transfer(self) -> int:
        return int(self.sizes.max())

    def window(self, step: int) -> tuple[slice, ...]:
        return tuple(slice(i * n, (i + 1) * n) for i, n in zip(self.indices[step].tolist(), self.block, strict=True))


@dataclass(repr=False)
class Plan:
    """One `pallas_call`. Sizes are in bytes."""

    kernel: str
    grid: tuple[int, ...]
    semantics: tuple[str, ...]
    operands: list[Operand]
    scratch: int

    @property
    def steps(self) -> int:
        return math.prod(self.grid)

    @property
    def bytes(self) -> int:
        """Copied between HBM and VMEM, in all."""
        return sum(int(x.sizes.sum()) for x in self.operands)

    @property
    def step_bytes(self) -> int:
        """One block of each operand."""
        return sum(x.transfer for x in self.operands)

    @property
    def vmem(self) -> int:
        """Two buffers for each operand, and the scratch. The compiler's own temporaries are not counted."""
        return self.scratch + sum(2 * in_vmem(x.block, x.itemsize) for x in self.operands)

    def ids(self, step: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(step, self.grid))) if self.grid else (0,)

    def name(self, step: int) -> str:
        return program_name(self.ids(step))

    def check_bounds(self) -> None:
        for x in self.operands:
            counts = tuple(map(pl.cdiv, x.shape, x.block))
            for step in np.flatnonzero(((x.indices < 0) | (x.indices >= counts)).any(axis=1))[:1]:
                raise OutOfBounds(
                    f"Grid step {self.name(step)} of {self.kernel} asks for block {tuple(x.indices[step].tolist())} of "
                    f"{x.name}, which is {x.shape} and so has {' × '.join(map(str, counts))} blocks of {x.block}. "
                    "An index map counts in blocks, not in elements, and the grid must end where the array does."
                )

    def hazard(self) -> str | None:
        """A use of an output that a TPU does not allow, and that `interpret=True` would let pass."""
        parallel = [axis for axis, kind in enumerate(self.semantics) if kind == "parallel"]
        for x in (x for x in self.operands if x.is_output):
            first: dict[bytes, int] = {}
            for step, (index, copied) in enumerate(zip(x.indices, x.copied, strict=True)):
                earlier = first.setdefault(index.tobytes(), step)
                if earlier == step:
                    continue
                both = f"grid steps {self.name(earlier)} and {self.name(step)} have the same block of {x.name}"
                if copied:
                    return (
                        f"{both}, with other blocks between them. An output block is never copied back in, so its "
                        "steps must follow one another. The axis that is summed over goes last in the grid."
                    )
                if axes := [axis for axis in parallel if self.ids(earlier)[axis] != self.ids(step)[axis]]:
                    return f'{both}, and axis {axes[0]} is marked "parallel", so two cores may race for it.'
        return None

    def draw(self, *names: str) -> "Figure":
        """Colour the named operands, or all of them, by the grid step that is given each element."""
        if (largest := max(math.prod(x.shape) for x in self.operands)) > 2**22:
            raise ValueError(f"an array of {largest:,} elements is too large to draw: plan a smaller one")
        tensors = {}
        for x in self.operands:
            elements, kind = np.arange(math.prod(x.shape)).reshape(x.shape), "store" if x.is_output else "load"
            accesses = [Access(kind, 0, self.ids(i), elements[x.window(i)].ravel(), 0) for i in range(self.steps)]
            tensors[x.name] = TensorTraffic(x.shape, elements.size * x.itemsize, False, accesses)
        figure = Trace(None, [Step(self.kernel, self.grid)], tensors).draw(*names)
        style.caption(figure, "Worked out from the BlockSpecs. Labels are grid steps.")
        return figure

    def __repr__(self) -> str:
        rows = [("", "block", "a copy", "copies", "in all")]
        rows += [
            (x.name, str(x.block), size(x.transfer), f"{len(x.sizes):,}", size(x.sizes.sum())) for x in self.operands
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        steps = f"{self.steps:,} step{'s' * (self.steps != 1)}"
        total = f"{size(self.bytes)} copied. {size(self.vmem)} of VMEM in buffers{' and scratch' * bool(self.scratch)}."
        return "\n".join([f"{self.kernel}: grid {self.grid}, {steps}", *lines, total])


def plan(function: Callable[..., Any], *args: Any, **options: Any) -> Plan:
    """The plan of the one `pallas_call` in `function(*args, **options)`. Shapes will do for the arrays in `args`."""
    found = plans(lambda *arrays: function(*arrays, **options), *args)
    if len(found) != 1:
        raise ValueError(f"plan needs a function that calls pl.pallas_call once, and this one does {len(found)} times")
    return found[0]


def plans(function: Callable[..., Any], *args: Any) -> list[Plan]:
    calls: list[tuple] = []
    jax.eval_shape(overriding(function, True, calls), *args)
    found = [_plan(*call) for call in calls]
    for one in found:
        one.check_bounds()
    return found


def lowered_for_tpu(function: Callable[..., Any], *args: Any, **options: Any) -> str:
    """The program as a TPU's compiler would get it, whatever `interpret` the function asks for."""
    try:
        return lowered(overriding(lambda *arrays: function(*arrays, **options), False, []), *args, platform="tpu")
    except Exception as error:
        reason = re.sub(r" at \S+:\d+|Blocked\(block_size=(\d+)\)", r"\1", str(error).strip().partition("\n")[0])
        raise CompileError(f"it does not lower for a TPU. {reason.partition(', and index_map')[0]}") from error


def overriding(function: Callable[..., Any], interpret: bool, calls: list[tuple]) -> Callable[..., Any]:
    """`function`, with this `interpret` for each of its `pl.pallas_call`s, which are noted in `calls`."""
    original: Any = pl.pallas_call

    def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            with jax.disable_jit(False):
                results = original(kernel, out_shape, **options | {"interpret": interpret})(*arrays)
            calls.append((kernel, jax.tree.leaves(arrays), jax.tree.leaves(results), options))
            return results

        return call

    def overridden(*args: Any) -> Any:
        # Under jit, JAX would replay an earlier trace without calling `pallas_call`.
        with mock.patch.object(pl, "pallas_call", pallas_call), jax.disable_jit():
            return function(*args)

    return overridden


class _Prefetched:
    """Stands in for an array of prefetched scalars, whose values a plan cannot know."""

    def __getitem__(self, index: Any) -> None:
        raise ValueError("a plan is made from shapes alone, so its index maps cannot read prefetched scalars")


def _plan(kernel: Callable[..., None], inputs: list[Any], outputs: list[Any], options: dict[str, Any]) -> Plan:
    if grid_spec := options.get("grid_spec"):
        options = options | {key: getattr(grid_spec, key) for key in _GRID_SPEC_FIELDS}
    # Prefetched scalars come first among the inputs. They live in scalar memory, and every index map is given them.
    scalars = [_Prefetched()] * getattr(grid_spec, "num_scalar_prefetch", 0)
    grid = tuple(np.atleast_1d(options.get("grid", ())).tolist())
    if not 0 < (steps := math.prod(grid)) <= MAX_STEPS:
        raise ValueError(f"the grid is {grid}, which makes {steps:,} steps. These tools take 1 to {MAX_STEPS:,}")
    ids = np.indices(grid).reshape(len(grid), steps)
    parameters = inspect.signature(kernel).parameters.values()
    names = iter([p.name.removesuffix("_ref") for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][len(scalars) :])
    operands: list[Operand] = []
    for arrays, key in ((inputs[len(scalars) :], "in_specs"), (outputs, "out_specs")):
        given: list[Any] = jax.tree.leaves(options.get(key)) or [pl.no_block_spec]
        specs: list[Any] = [pl.BlockSpec() if spec is pl.no_block_spec else spec for spec in given]
        for x, spec in zip(arrays, specs * len(arrays), strict=False):  # One spec may stand for all the arrays.
            block = tuple(1 if n is None else n for n in spec.block_shape or x.shape)
            index = spec.index_map(*ids, *scalars) if spec.index_map else (0,) * x.ndim
            indices = np.stack([np.broadcast_to(i, steps) for i in jax.tree.leaves(index)], axis=1)
            name = next(names, f"operand {len(operands)}")
            operands.append(Operand(name, x.shape, x.dtype.itemsize, block, indices, key == "out_specs"))
    semantics = getattr(options.get("compiler_params"), "dimension_semantics", None) or ()
    scratch = sum(in_vmem(x.shape, np.dtype(x.dtype).itemsize) for x in options.get("scratch_shapes", ()))
    name = options.get("name") or getattr(kernel, "func", kernel).__name__
    return Plan(name, grid, tuple(getattr(kind, "value", kind) for kind in semantics), operands, scratch)
