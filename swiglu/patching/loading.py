"""Asking transformers to keep a checkpoint's experts in MXFP4."""

from typing import Any


def mxfp4_config() -> Any:
    """A `quantization_config` with which `from_pretrained` loads a gpt-oss checkpoint in MXFP4, as it ships.

    The experts are patched, and stay in four bits: they generate, take LoRA adapters, and are saved in the same format.
    No kernel from the hub is needed. This imports transformers, and affects only the loads that are given its result.
    """
    from swiglu.patching.gpt_oss import Mxfp4Config

    return Mxfp4Config()
