"""The suites. To add one, write a file that defines a `SUITE` and list it here."""

from pathlib import Path

from swiglu.bench.envelope import RecordError
from swiglu.bench.record import Record
from swiglu.bench.suites import (
    call,
    elementwise,
    experts,
    experts_model,
    experts_step,
    first_call,
    flex,
    flex_mlp,
    gate_up,
    jax,
    ladder,
    lora_experts,
    lora_mlp,
    lora_model,
    mlp,
    model,
    mxfp4_experts,
    mxfp4_mlp,
    mxfp4_model,
    sweep,
)

# JAX goes last, as it never hands its GPU memory back.
SUITES = {
    module.SUITE.name: module.SUITE
    for module in (
        ladder,
        elementwise,
        gate_up,
        mlp,
        call,
        first_call,
        flex,
        flex_mlp,
        model,
        experts,
        experts_step,
        experts_model,
        lora_mlp,
        lora_experts,
        lora_model,
        mxfp4_mlp,
        mxfp4_experts,
        mxfp4_model,
        sweep,
        jax,
    )
}


def load(path: Path) -> Record:
    """The record of one of these suites. Raises RecordError for any other file."""
    record = Record.load(path)
    if record.suite not in SUITES:
        raise RecordError(path, f"its suite is {record.suite!r}, and the suites are {', '.join(SUITES)}")
    return record
