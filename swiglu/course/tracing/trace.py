"""What a trace found, as totals, a table and a picture."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from matplotlib.figure import Figure

from swiglu.course.tracing import picture
from swiglu.course.tracing.traffic import Step, TensorTraffic


@dataclass(repr=False)
class Trace:
    """The traffic of one call. Bytes are those requested: on a GPU, a cache may serve some of them."""

    result: Any
    steps: list[Step]
    tensors: dict[str, TensorTraffic]
    _: KW_ONLY
    origin: str = "Traced in the interpreter"  # A picture's caption is made of `origin` and `labels`.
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

    def draw(self, *names: str, program: int | tuple[int, ...] | None = None, counts: bool = False) -> Figure:
        """Colour the named tensors, or all of them, by the program that touched each element.

        `program` shows that program alone. `counts` shows how often each element was touched instead.
        """
        return picture.draw(
            {name: self[name] for name in names or self.tensors},
            programs=sorted({access.program for tensor in self.tensors.values() for access in tensor.accesses}),
            only=(program,) if isinstance(program, int) else program,
            counts=counts,
            number_launches=len(self.launches) > 1,
            caption=f"{self.origin}." + f" Labels are {self.labels}." * (not counts),
        )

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
