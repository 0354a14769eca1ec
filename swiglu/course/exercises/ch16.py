"""Chapter 16: frozen weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from swiglu.course.cases import BFLOAT16, randn
from swiglu.course.exercises.ch06 import ONE_ROUNDING, SWAPPED, meta
from swiglu.course.exercises.ch15 import RIDGE
from swiglu.course.grading import Compiled, Exercise, Kernel, Value
from swiglu.mxfp4 import BIAS, BLOCK, BLOCK_BYTES, MIDPOINTS, MXFP4, NAN_SCALE, decode

# The adapter


def tokens_to_merge(passes: int, tokens_per_row: int) -> dict[str, float]:
    """A pass over a weight takes as long as a GEMM of RIDGE rows. An expert gets one row from so many tokens."""
    return {"dense": 10.0 * passes * RIDGE, "Qwen3-30B": 10.0 * passes * RIDGE * tokens_per_row}


def dgrad_operands(tokens: int, inputs: int, outputs: int, rank: int) -> tuple[Tensor, ...]:
    new = functools.partial(randn, dtype=BFLOAT16)
    d_out, w = new(tokens, outputs), new(outputs, inputs, scale=outputs**-0.5)
    return d_out, w, new(tokens, rank), new(rank, inputs, scale=rank**-0.5)


def dgrad(d_out: Tensor, w: Tensor, d_u: Tensor, a: Tensor) -> Tensor:
    return d_out @ w + d_u @ a


def first_ranks(step: int, d_out: Tensor, w: Tensor, d_u: Tensor, a: Tensor) -> Tensor:
    return dgrad(d_out, w, d_u[:, :step], a[:step])


def added_each_step(step: int, d_out: Tensor, w: Tensor, d_u: Tensor, a: Tensor) -> Tensor:
    return dgrad(d_out, w, d_u, len(w.split(step)) * a)


NO_ADAPTER = "the adapter is never added."
DGRAD_MISTAKES: dict[str, Callable] = {NO_ADAPTER: functools.partial(first_ranks, 0)}
for step in (16, 32, 64):
    DGRAD_MISTAKES |= {
        f"only the first {step} ranks are summed. The rank needs a loop too.": functools.partial(first_ranks, step),
        f"the adapter is added at every step of {step} terms, and belongs outside that loop.": (
            functools.partial(added_each_step, step)
        ),
    }


# The format


def quantise(w: Tensor) -> tuple[Tensor, Tensor]:
    blocks, scales = MXFP4.quantize(w)
    return blocks.flatten(-2), scales


def ties() -> tuple[Tensor]:
    """One block, whose scale is 1, with every midpoint between two codes and both its signs."""
    midpoints = torch.tensor([*MIDPOINTS, 6.0])
    return (torch.cat([midpoints, -midpoints, randn(16)]).to(BFLOAT16)[None],)


def blocks_of_many_sizes() -> tuple[Tensor]:
    blocks = randn(75, BLOCK) * torch.exp2(torch.arange(75.0) - 40)[:, None]
    blocks[3] = 0
    return (blocks.view(25, 3 * BLOCK).to(BFLOAT16),)


def nibbles_swapped(codes: Tensor) -> Tensor:
    return codes << 4 | codes >> 4


def packed_backwards(w: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = quantise(w)
    return nibbles_swapped(codes), scales


def by_the_standards_rule(w: Tensor) -> tuple[Tensor, Tensor]:
    blocks = w.unflatten(-1, (-1, BLOCK))
    limit = 6 * torch.exp2(blocks.abs().amax(-1, keepdim=True).log2().floor() - 2)
    return quantise(blocks.clamp(-limit, limit).flatten(-2))


NIBBLE_ORDER = "the two codes of a byte are swapped. The even weight is in the low four bits."
TIES = "A tie goes to the even code, so the comparisons with the midpoints alternate between > and >=."
QUANTISE_MISTAKES: dict[str, Callable] = {
    NIBBLE_ORDER: packed_backwards,
    f"every tie is rounded away from zero. {TIES}": lambda w: quantise(w * (1 + 2**-20)),
    f"every tie is rounded towards zero. {TIES}": lambda w: quantise(w * (1 - 2**-20)),
    "the scale puts the amax in [4, 8), as the standard's rule does. It belongs in [3.5, 7).": by_the_standards_rule,
}


def expand(codes: Tensor, scales: Tensor) -> Tensor:
    return decode(codes, scales, torch.float64)


def every_code(*scales: int) -> tuple[Tensor, Tensor]:
    """A row for each scale, of one block. Its bytes have every code in each half, and never the same in both."""
    low = torch.arange(BLOCK_BYTES, dtype=torch.uint8)
    codes = low | (low + 3) % 16 << 4
    return codes.repeat(len(scales), 1), torch.tensor(scales, dtype=torch.uint8)[:, None]


def scale_times_rebias(codes: Tensor, scales: Tensor) -> Tensor:
    return expand(codes, scales) * torch.where(scales > BIAS + 1, torch.inf, 1).repeat_interleave(BLOCK, -1)


def scale_as_an_exponent_field(byte: int, value: float, codes: Tensor, scales: Tensor) -> Tensor:
    unscaled = expand(codes, torch.full_like(scales, BIAS))
    return torch.where((scales == byte).repeat_interleave(BLOCK, -1), unscaled * value, expand(codes, scales))


EXPAND_MISTAKES: dict[str, Callable] = {
    NIBBLE_ORDER: lambda codes, scales: expand(nibbles_swapped(codes), scales),
    "2¹²⁶ times the scale overflows. Multiply the weight by one, and then by the other.": scale_times_rebias,
    "a scale of 0 stands for 2⁻¹²⁷, but as an exponent field it makes zero.": (
        functools.partial(scale_as_an_exponent_field, 0, 0.0)
    ),
    "a scale of 255 stands for NaN, but as an exponent field it makes infinity.": (
        functools.partial(scale_as_an_exponent_field, NAN_SCALE, torch.inf)
    ),
}


def meta_weight(rows: int, columns: int) -> tuple[Tensor, ...]:
    return tuple(torch.empty(rows, columns // n, dtype=torch.uint8, device="meta") for n in (2, BLOCK))


# Both at once


def gate_up_operands(tokens: int, hidden: int, width: int) -> tuple[Tensor, ...]:
    x, u = randn(tokens, hidden, dtype=BFLOAT16), randn(tokens, 16, dtype=BFLOAT16)
    return x, *quantise(randn(2 * width, hidden, scale=hidden**-0.5)), u, randn(2 * width, 16, dtype=BFLOAT16) / 4


def gated(h: Tensor) -> Tensor:
    return silu(h[:, 0::2]) * h[:, 1::2]


def gate_up(x: Tensor, codes: Tensor, scales: Tensor, u: Tensor, b: Tensor) -> Tensor:
    return gated(x @ expand(codes, scales).T + u @ b.T)


GATE_UP_MISTAKES: dict[str, Callable] = {
    NO_ADAPTER: lambda x, codes, scales, u, b: gate_up(x, codes, scales, u, 0 * b),
    SWAPPED: lambda x, codes, scales, u, b: gated((x @ expand(codes, scales).T + u @ b.T).flip(1)).flip(1),
    NIBBLE_ORDER: lambda x, codes, scales, u, b: gate_up(x, nibbles_swapped(codes), scales, u, b),
    "the scales are never applied.": lambda x, codes, scales, u, b: gate_up(x, codes, 0 * scales + BIAS, u, b),
    "every step uses the scales of the first. They move along K with the codes.": (
        lambda x, codes, scales, u, b: gate_up(x, codes, scales[:, torch.arange(scales.shape[1]) % 8], u, b)
    ),
}


# The budget

GPUS = {"H200": (132, 4.8e12), "B200": (148, 8e12)}  # These are the SMs, and the bytes per second.


def budget(per_clock: int = 128, weight_bytes: float = (BLOCK_BYTES + 1) / BLOCK) -> dict[str, float]:
    return {name: sms * per_clock * 1.98e9 * weight_bytes / bandwidth for name, (sms, bandwidth) in GPUS.items()}


EXERCISES: dict[str, Exercise] = {
    "16.1": Value(
        "The price of merging",
        tokens_to_merge(passes=2, tokens_per_row=128 // 8),
        rtol=0.03,
        mistakes={
            "the merged weight has to be written, as well as W read.": tokens_to_merge(1, 128 // 8),
            "every expert is merged, but each multiplies only some of the tokens.": tokens_to_merge(2, 1),
            "each token goes to 8 experts, and not to one.": tokens_to_merge(2, 128),
        },
    ),
    "16.2": Kernel(
        "The mirror",
        dgrad,
        {"tiny": lambda: dgrad_operands(2, 8, 16, 3), "ragged": lambda: dgrad_operands(70, 72, 88, 72)},
        mistakes=DGRAD_MISTAKES,
        tolerance=ONE_ROUNDING,
        compiled=Compiled(meta((4096, 14336), (14336, 4096), (4096, 16), (16, 4096)), matrix="wgmma", spills=0),
    ),
    "16.3": Kernel(
        "Round to four bits",
        quantise,
        {"ties": ties, "blocks of many sizes": blocks_of_many_sizes},
        outputs=("codes", "scales"),
        mistakes=QUANTISE_MISTAKES,
        traffic=1,
        compiled=Compiled(meta((14336, 4096)), load_bits=128, spills=0),
    ),
    "16.4": Kernel(
        "Right for the usual scales",
        expand,
        {
            "usual scales": lambda: every_code(120, 127),
            "large scales": lambda: every_code(129, 250),
            "the smallest scales": lambda: every_code(0, 1),
            "the NaN scale": lambda: every_code(127, NAN_SCALE),
        },
        mistakes=EXPAND_MISTAKES,
        dtype=BFLOAT16,
        tolerance=(0, 0),
        large=lambda: meta_weight(14336, 4096),
    ),
    "16.5": Kernel(
        "Four bits, and an adapter on top",
        gate_up,
        {"tiny": lambda: gate_up_operands(2, 32, 8), "ragged": lambda: gate_up_operands(5, 352, 24)},
        gate="x",
        mistakes=GATE_UP_MISTAKES,
        tolerance=ONE_ROUNDING,
        compiled=Compiled(
            lambda: (*meta((8, 2880))(), *meta_weight(5760, 2880), *meta((8, 16), (5760, 16))()), matrix="mma", spills=0
        ),
    ),
    "16.6": Value(
        "The budget shrinks",
        budget(),
        rtol=0.02,
        mistakes={
            "the scales are bytes too: a block of 32 weights takes 17.": budget(weight_bytes=0.5),
            "an instruction is issued for a warp, and serves 32 threads.": budget(per_clock=4),
            "that is the ALU's budget, and the question counts every instruction.": budget(per_clock=64),
        },
    ),
}
