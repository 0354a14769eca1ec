"""The JSON file of a record, whether a suite's or a chapter's: where and on what code it was measured, and a body."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from swiglu.bench import schema
from swiglu.environment import versions

FORMAT = 1

T = TypeVar("T")


class RecordError(ValueError):
    """A file cannot be read as a record."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path.as_posix()} is not a readable record: {cause}")


@dataclass(frozen=True)
class Origin:
    """Where a record was measured. Benchmark records from version 0.2.0 have no fingerprint."""

    device: str
    versions: dict[str, str]
    fingerprint: str | None = None

    @classmethod
    def here(cls, fingerprint: str) -> "Origin":
        return cls(torch.cuda.get_device_name(), versions(), fingerprint)

    def status(self, fingerprint: str) -> Literal["recorded", "stale", "unknown"]:
        """How the record stands, now that its code has this fingerprint."""
        if self.fingerprint is None:
            return "unknown"
        return "recorded" if self.fingerprint == fingerprint else "stale"


def write(path: Path, origin: Origin, body: dict[str, Any]) -> None:
    """Replace `path` in one step, so that an interruption leaves either the old file or the new one."""
    text = json.dumps({"format": FORMAT} | asdict(origin) | body, indent=1, ensure_ascii=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.tmp")
    scratch.write_text(text + "\n", encoding="utf-8")
    scratch.replace(path)


def read(path: Path, unpack: Callable[[Origin, dict[str, Any]], T]) -> T:
    """What `unpack(origin, body)` makes of the file. It raises ValueError for a body that it cannot use.

    Raises:
        RecordError: Whatever is wrong with the file, naming the file and the cause.
    """
    try:
        body = schema.decode(dict[str, Any], _parse(path))
        schema.require(body, ["format"])
        if (found := schema.decode(int, body.pop("format"), "format")) != FORMAT:
            raise ValueError(f"its format is {found}, and this version reads {FORMAT}")
        header = {name: body.pop(name) for name in ("device", "versions", "fingerprint") if name in body}
        return unpack(schema.decode(Origin, {"fingerprint": None} | header), body)
    except ValueError as error:
        raise RecordError(path, error) from error


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # Given bytes, json detects the encoding and skips a byte order mark.
    except OSError as error:
        raise ValueError("it is a folder" if isinstance(error, IsADirectoryError) else error.strerror) from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
