"""What quantising costs a real model: `python -m swiglu.bench.perplexity [TEXT_FILE] [--patch] [--model NAME]`.

Prints a model's perplexity as it is, and with every MLP replaced by a `FlexMLP`, or patched in each format. It runs on
the CPU, in float32, where the operands are quantised as on a GPU but the GEMMs accumulate in float32.
"""

import argparse
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from swiglu.flex import FlexMLP
from swiglu.patching import patch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512  # FlexMLP uses a delayed scale only above 256 tokens per call.


@torch.no_grad()
def losses(model: Any, windows: Tensor, name: str) -> Tensor:
    """The mean next-token loss of each window. No window sees the text before it."""
    progress = tqdm(windows, name, leave=False, disable=None)
    return torch.stack([F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:]) for ids in progress]).double()


def compare(model: Any, windows: Tensor) -> dict[str, Tensor]:
    """`losses` with the model's own MLPs, and with each kind of `FlexMLP`. The model is left with the last kind."""
    originals = {layer: layer.mlp for layer in model.model.layers}
    results = {"original": losses(model, windows, "original")}
    for name, delayed in {"FP8": False, "FP8, delayed scaling": True}.items():
        for layer, mlp in originals.items():
            layer.mlp = FlexMLP.from_module(mlp, delayed=delayed)
        results[name] = losses(model, windows, name)
    return results


def compare_patched(model: Any, windows: Tensor) -> dict[str, Tensor]:
    """`losses` with the model as it is, and patched in each format that some of its layers have."""
    results = {"original": losses(model, windows, "original")}
    for name in ("FP8", "MXFP4"):
        lines = patch(model, fp8=name == "FP8", mxfp4=name == "MXFP4").patched.values()
        if count := sum(line.endswith(f", in {name}") for line in lines):
            results[f"{name}, {count} of {len(lines)}"] = losses(model, windows, name)
    return results


def report(results: dict[str, Tensor]) -> str:
    """Each perplexity, and its rise over the first, with the standard error of that rise across windows."""
    (first, before), *others = results.items()
    lines = [f"{first:<22}{before.mean().exp():8.3f}"]
    for name, after in others:
        rise, error = (after - before).mean().exp(), (after - before).std() / len(after) ** 0.5
        lines.append(f"{name:<22}{after.mean().exp():8.3f}  {rise - 1:+.2%} ± {rise * error:.2%}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m swiglu.bench.perplexity", description="What quantising costs.")
    parser.add_argument("text_file", nargs="?", type=Path, help="UTF-8 (default: Python's own pydoc_data.topics)")
    parser.add_argument("--windows", type=int, default=16, help=f"how many of {WINDOW} tokens to read (default: 16)")
    parser.add_argument("--patch", action="store_true", help="compare patch(fp8=True) and patch(mxfp4=True)")
    parser.add_argument("--model", default=MODEL, help=f"with --patch, any causal language model (default: {MODEL})")
    args = parser.parse_args(argv)
    if args.model != MODEL and not args.patch:
        parser.error("--model needs --patch")
    if args.windows < 2:
        parser.error("--windows must be at least 2: delayed scaling learns its scale from the first")
    try:
        text = args.text_file.read_text(encoding="utf-8-sig") if args.text_file else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{args.text_file} cannot be read as UTF-8 text: {error}")
    try:
        transformers = import_module("transformers")
    except ModuleNotFoundError:
        raise SystemExit("This needs transformers, which swiglu does not install: pip install transformers") from None

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(text, truncation=True, max_length=args.windows * WINDOW)["input_ids"])
    if len(ids) < 2 * WINDOW:
        parser.error(f"the text has {len(ids)} tokens, and this needs at least {2 * WINDOW}")
    windows = ids.unfold(0, WINDOW, WINDOW)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(f"Perplexity of {args.model} on {args.text_file or 'pydoc_data.topics'}, {len(windows)} × {WINDOW} tokens")
    print(report((compare_patched if args.patch else compare)(model, windows)))


if __name__ == "__main__":
    main()
