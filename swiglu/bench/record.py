"""What a suite measured, and its JSON file."""

import contextlib
import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

from swiglu.bench.timing import Memory, Quantiles
from swiglu.layout import Layout

Storage = Layout | Literal["separate"]

FORMAT = 1
SHIPPED = Path(__file__).with_name("records")

OURS = "swiglu"  # every contender from this package has a name that starts so
AGAIN = "swiglu again"  # the same call under a second name: the gap between the two is noise
CEILINGS = ("copy", "cuBLAS alone")  # these do only part of the work, so they are limits and not peers


@dataclass(frozen=True)
class Case:
    """A problem's size and storage. `hidden` is the inner dimension of the product, or 0 where there is none."""

    tokens: int
    hidden: int
    width: int
    dtype: str = "bfloat16"
    layout: Storage = "separate"

    @property
    def shape(self) -> str:
        return f"{self.tokens}, {self.hidden} → {self.width}" if self.hidden else f"{self.tokens} × {self.width}"

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.shape}, {self.dtype}, {self.layout}"


@dataclass
class Row:
    """One operation on one case. A contender is either in `times` or, with the reason, in `problems`."""

    op: str
    case: Case
    bytes_over_l2: float = 0
    times: dict[str, Quantiles] = field(default_factory=dict)
    memory: dict[str, Memory] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def values(self, metric: str = "time") -> dict[str, float]:
        """Each contender's median "time" in µs, or its "saved" or "working" memory in MiB."""
        if metric == "time":
            return {name: times.median for name, times in self.times.items()}
        return {name: getattr(memory, metric) / 2**20 for name, memory in self.memory.items()}

    def peers(self) -> dict[str, float]:
        return {name: us for name, us in self.values().items() if not name.startswith(OURS) and name not in CEILINGS}

    def __str__(self) -> str:
        return f"{self.op}, {self.case}"


@dataclass
class Record:
    suite: str
    device: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, "unit": "µs and bytes"} | asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Record":
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']}, and this version reads {FORMAT}")
            return cls(data["suite"], data["device"], data["versions"], [_row(**row) for row in data["rows"]])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a benchmark record: {error!r}") from error


def _row(case: dict, times: dict, memory: dict, **rest: Any) -> Row:
    return Row(
        case=Case(**case),
        times={name: Quantiles(**values) for name, values in times.items()},
        memory={name: Memory(**values) for name, values in memory.items()},
        **rest,
    )


def write_json(path: Path, data: object) -> None:
    """Replace `path` in one step, so that an interruption leaves either the old file or the new one."""
    text = json.dumps(data, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.tmp")
    scratch.write_text(text + "\n", encoding="utf-8")
    scratch.replace(path)


def versions() -> dict[str, str]:
    """The versions of whatever can affect a measurement."""
    found = {"Python": platform.python_version(), "CUDA": str(torch.version.cuda)}
    for name in ("torch", "triton", "nvidia-cutlass-dsl", "jax", "transformers", "liger-kernel", "quack-kernels"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
