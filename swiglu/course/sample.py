"""Real activations of a small language model. chapters/data/README.md describes them, and credits the model."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# The folder is looked for beside the notebook, and then in the checkout that holds this package.
FOLDERS = (Path("data"), Path(__file__).parents[2] / "chapters" / "data")
FILE = "activations.safetensors"
LAYERS = ("ordinary", "outliers")


class Activations(NamedTuple):
    """One MLP's input, its two pre-activations, and the loss's gradient at their gated product. All are bfloat16."""

    x: Tensor
    gate: Tensor
    up: Tensor
    dy: Tensor


def activations(layer: str = "ordinary", device: torch.device | str = "cpu") -> Activations:
    """48 tokens of SmolLM2-135M-Instruct (576 → 1536), from an `"ordinary"` layer or from one with `"outliers"`.

    Args:
        layer: `"ordinary"` or `"outliers"`.
        device: Where to put the tensors, `x`, `gate`, `up` and `dy`, which are bfloat16.
    """
    from safetensors.torch import load

    if layer not in LAYERS:
        raise ValueError(f"the sample has no layer {layer!r}: expected one of {LAYERS}")
    for folder in FOLDERS:
        if (folder / FILE).is_file():
            tensors = load((folder / FILE).read_bytes())
            return Activations(*(tensors[f"{layer}.{name}"].to(device, copy=True) for name in Activations._fields))
    raise FileNotFoundError(f"data/{FILE} is not here: open the notebook in the repository's chapters folder")
