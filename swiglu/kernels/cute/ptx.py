"""Inline PTX, and shared memory by its 32-bit addresses, for kernels that work out their own swizzles."""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute


def ptx(code: str, results: int, *arguments: Any, result: Any = Int32) -> Any:
    """`code` reads {$r0} and on, and writes {$w0} and on. A single result is not put in a tuple."""
    return cute.arch.inline_ptx(code, write_only_types=[result] * results, read_only_args=list(arguments))


def type_name(dtype: Any) -> str:
    return "bf16" if dtype == BFloat16 else "f16"


def load_word(at: Uint32, kind: str = "b32") -> Int32:
    return ptx(f"ld.shared.{kind} {{$w0}}, [{{$r0}}];", 1, Int32(at))


def load_vector(at: Uint32, result: Any = Int32, space: str = "shared", words: int = 4) -> list[Any]:
    code = f"ld.{space}.v{words}.b32 {_vector('w', range(words))}, [{{$r0}}];"
    return list(ptx(code, words, Int32(at), result=result))


def load_transposed(row: Uint32) -> list[Int32]:
    """Each lane names a row of eight 16-bit elements. Lane 4c + r gets column c, and in word i rows 8i + 2r and on."""
    return list(
        ptx(f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {_vector('w', range(4))}, [{{$r0}}];", 4, Int32(row))
    )


def store_word(at: Uint32, value: Any) -> None:
    ptx("st.shared.b32 [{$r0}], {$r1};", 0, Int32(at), value)


def store_vector(at: Uint32, words: Sequence[Any]) -> None:
    ptx(f"st.shared.v{len(words)}.b32 [{{$r0}}], {_vector('r', range(1, 1 + len(words)))};", 0, Int32(at), *words)


def _vector(kind: str, numbers: range) -> str:
    return "{" + ", ".join(f"{{${kind}{i}}}" for i in numbers) + "}"


def copy_or_zeros(to: Uint32, source: Int64, size: int, exists: Boolean) -> None:
    """Starts a `cp.async` from global memory, of 4 or 16 aligned bytes."""
    instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B"
    ptx(f"{instruction} [{{$r0}}], [{{$r1}}], {size}, {{$r2}};", 0, Int32(to), source, ~exists)


def permute(low: Int32, high: Int32, selector: Any) -> Int32:
    """Each of the selector's four nibbles picks one of eight bytes. Its top bit asks for that byte's sign instead."""
    return ptx("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", 1, low, high, Int32(selector))


def mma(total: cute.Tensor, eighth: int, weights: Sequence[Int32], tokens: Sequence[Int32], dtype: Any) -> None:
    """Adds a product of 16 × 16 and 16 × 8 to eight columns of an accumulator, which is laid out as for wgmma."""
    name, sums = type_name(dtype), [total[4 * eighth + i] for i in range(4)]
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 " + _MMA_OPERANDS
    for i, value in enumerate(ptx(code, 4, *weights, *tokens, *sums, result=Float32)):
        total[4 * eighth + i] = value


_MMA_OPERANDS = (
    "{{$w0}, {$w1}, {$w2}, {$w3}}, {{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, {{$r6}, {$r7}, {$r8}, {$r9}};"
)


def kept(value: Any) -> Any:
    """The same value by way of a shuffle, so that ptxas keeps it in registers and does not work it out again."""
    return type(value)(cute.arch.shuffle_sync(value, cute.arch.lane_idx()))


@cute.jit
def when(condition: Boolean, action: Constexpr) -> None:
    """A branch at run time, for code that is plain Python."""
    if condition:
        action()
