"""What a trace found: the launches and torch operations, and each tensor's accesses."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Step:
    """A launch, or a torch operation that moves data, which has no grid. `loaded` and `stored` are bytes."""

    name: str
    grid: tuple[int, ...] | None
    loaded: int = 0
    stored: int = 0
    flops: int = 0  # of matrix products only


@dataclass
class Access:
    """One "load", "store" or "atomic" by one program, with the flat index of each element that it touched."""

    kind: str
    launch: int
    program: tuple[int, ...]
    elements: np.ndarray
    bytes: int
    site: int = 0  # equal for accesses that the same code made, through the same calls


@dataclass
class TensorTraffic:
    """What the kernels did to one tensor. An atomic counts as a load and as a store."""

    shape: tuple[int, ...]
    bytes: int  # its size, with an element that a stride of 0 repeats counted once
    written_by_torch: bool
    accesses: list[Access] = field(default_factory=list, repr=False)

    def of(self, kind: str) -> list[Access]:
        return [access for access in self.accesses if access.kind in (kind, "atomic")]

    @property
    def loaded(self) -> int:
        return sum(access.bytes for access in self.of("load"))

    @property
    def stored(self) -> int:
        return sum(access.bytes for access in self.of("store"))

    def counts(self, kind: str) -> np.ndarray:
        """How often each element had a "load" or a "store", in the tensor's shape."""
        elements = np.concatenate([np.empty(0, int), *(access.elements for access in self.of(kind))])
        return np.bincount(elements, minlength=math.prod(self.shape)).reshape(self.shape)

    @property
    def written_once(self) -> bool:
        return bool((self.counts("store") == 1).all())

    def programs(self, index: int | tuple[int, ...], kind: str = "store") -> list[tuple[int, ...]]:
        """The programs that stored (or loaded) the element at `index`, in the order in which they ran."""
        flat = np.arange(math.prod(self.shape)).reshape(self.shape)[index]
        return [access.program for access in self.of(kind) if flat in access.elements]

    def owner(self, index: int | tuple[int, ...]) -> tuple[int, ...] | None:
        """The last program to store the element at `index`, if any did."""
        return next(reversed(self.programs(index)), None)


@dataclass(repr=False)
class Trace:
    """The traffic of one call. Bytes are those requested: on a GPU, a cache may serve some of them."""

    result: Any
    steps: list[Step]
    tensors: dict[str, TensorTraffic]
    _: KW_ONLY
    origin: str = "Traced in the interpreter"  # these two are for a picture's caption
    labels: str = "program ids"

    def __getitem__(self, name: str) -> TensorTraffic:
        if name not in self.tensors:
            raise KeyError(f"the trace has no tensor {name!r}, only {', '.join(self.tensors)}")
        return self.tensors[name]

    @property
    def launches(self) -> list[Step]:
        return [step for step in self.steps if step.grid is not None]

    @property
    def torch_ops(self) -> list[Step]:
        return [step for step in self.steps if step.grid is None]

    @property
    def loaded(self) -> int:
        return sum(step.loaded for step in self.steps)

    @property
    def stored(self) -> int:
        return sum(step.stored for step in self.steps)

    @property
    def bytes(self) -> int:
        return self.loaded + self.stored

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)

    def draw(self, *names: str, program: int | tuple[int, ...] | None = None, counts: bool = False) -> "Figure":
        """Colour the named tensors, or all of them, by the program that touched each element.

        `program` shows that program alone. `counts` shows how often each element was touched instead.
        """
        from swiglu.course.tracing.picture import draw

        return draw(self, names, (program,) if isinstance(program, int) else program, counts)

    def __repr__(self) -> str:
        steps = [["step", "bytes loaded", "bytes stored", "FLOPs" if self.flops else ""]]
        for step in [*self.steps, *[Step("total", (), self.loaded, self.stored, self.flops)] * (len(self.steps) != 1)]:
            name = f"torch: {step.name}" if step.grid is None else f"{step.name}{list(step.grid) or ''}"
            steps.append([name, f"{step.loaded:,}", f"{step.stored:,}", f"{step.flops:,}" if step.flops else ""])
        tensors = [
            [f"{name} {tensor.shape}", f"{tensor.loaded:,}", f"{tensor.stored:,}", _summary(tensor)]
            for name, tensor in self.tensors.items()
            if tensor.accesses
        ]
        heading = [[""] * 4, ["tensor, in kernels", "bytes loaded", "bytes stored", ""]] if tensors else []
        rows = steps + heading + tensors
        first, second, third = (max(len(row[i]) for row in rows) for i in range(3))
        return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}  {d}".rstrip() for a, b, c, d in rows)


def _summary(tensor: TensorTraffic) -> str:
    parts = []
    if tensor.loaded:
        parts.append("read once" if (tensor.counts("load") == 1).all() else f"read {tensor.loaded / tensor.bytes:.2f}×")
    if tensor.written_once:
        parts.append("written once")
    elif tensor.stored:
        counts = tensor.counts("store")
        faults = {"never written": (counts == 0).sum(), "written more than once": (counts > 1).sum()}
        parts += [f"{count:,} of {counts.size:,} {fault}" for fault, count in faults.items() if count]
    return ", ".join(parts)
