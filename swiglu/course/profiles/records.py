"""Measure on a GPU if there is one, and otherwise replay what was recorded on one."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from swiglu.bench.record import FORMAT, versions, write_json
from swiglu.course.profiles.fingerprint import fingerprint

FOLDER = Path("records")  # beside the notebook

# The commands of `python -m swiglu.course` set these for the notebooks that they run.
MODE = "SWIGLU_PROFILES"  # "replay", "dry-run", "record" or "record-missing"
OUT = "SWIGLU_RECORDS_OUT"

_PACKAGES = {"Triton": "triton", "JAX": "jax", "CuTe DSL": "nvidia-cutlass-dsl"}


class NoRecord(LookupError):
    """A figure was asked for that has been neither measured nor recorded."""


@dataclass(frozen=True)
class Outcome:
    """Some data, and where it came from: "live", "recorded", "stale", "missing" or "dry-run"."""

    name: str
    fingerprint: str
    status: str
    source: str  # the same in words, for captions
    data: Any = None


def obtain(
    name: str,
    sources: Iterable[object],
    settings: dict[str, Any],
    measure: Callable[[], Any],
    rehearse: Callable[[], Any] | None,
    able: bool = True,
    compiler: str = "Triton",
) -> Outcome:
    """The data of `measure()`, now or from the record. A dry run calls `rehearse()`, if there is one.

    `able` is false where `measure` needs something that this machine's GPU, or its software, lacks.
    A record's caption gives the version of `compiler`.
    """
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"a record's name is made of letters, digits, _ and -, unlike {name!r}")
    mode = os.environ.get(MODE, "")
    key = fingerprint([json.dumps(settings, sort_keys=True), *sources])
    if mode == "dry-run" and rehearse:
        return Outcome(name, key, "dry-run", "Dry run: placeholders, not measurements", _as_saved(rehearse()))
    recorded = _replay(name, key, compiler)
    if mode in ("replay", "dry-run") or (mode == "record-missing" and recorded.status == "recorded"):
        return recorded
    recording = mode.startswith("record")
    if not (has_gpu() and able):
        if recording:
            raise RuntimeError(f"recording needs a CUDA GPU that can run {name}, with TRITON_INTERPRET unset")
        return recorded
    try:
        data = _as_saved(measure())
    except torch.OutOfMemoryError:
        if recording:
            raise
        print("This GPU has too little free memory for these shapes, so the record is shown.")
        return recorded
    device = torch.cuda.get_device_name()
    if recording:
        header = {"format": FORMAT, "device": device, "versions": versions(), "fingerprint": key}
        write_json(Path(os.environ.get(OUT, FOLDER), f"{name}.json"), header | settings | {"data": data})
    return Outcome(name, key, "live", f"Measured now on {device}", data)


def has_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"


def _as_saved(data: Any) -> Any:
    """So that a cell sees the same types whether it measures or replays."""
    return json.loads(json.dumps(data))


def _replay(name: str, key: str, compiler: str) -> Outcome:
    path = FOLDER / f"{name}.json"
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(f"format {record['format']}")
        fresh, data = record["fingerprint"] == key, record["data"]
        used = record["versions"]
        where = f"{record['device']}, torch {used['torch']}, {compiler} {used[_PACKAGES[compiler]]}"
    except FileNotFoundError:
        return Outcome(name, key, "missing", f"Not measured: this needs a GPU, and there is no {path.as_posix()}")
    except (KeyError, TypeError, ValueError) as error:
        return Outcome(name, key, "missing", f"Not measured: {path.as_posix()} is not a readable record ({error})")
    if fresh:
        return Outcome(name, key, "recorded", f"Recorded on {where}", data)
    return Outcome(
        name, key, "stale", f"STALE: the code or shapes have changed since this was recorded on {where}", data
    )
