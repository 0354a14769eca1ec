"""The course's PTX interpreter. The expected bits are worked out from the number formats."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swiglu.course.ptx import kernel
from swiglu.course.ptx.inline import run


def result(asm, constraints, *inputs, pack=1):
    out = np.empty_like(inputs[0])
    run(asm, constraints, inputs, [out], pack)
    return out.tolist()


def test_operands_keep_their_order_and_constants_their_bits():
    a, b = np.float32([1, 8]), np.float32([4, 2])
    assert result("div.approx.f32 $0, $1, $2;", "=f,f,f", a, b) == [0.25, 4]
    assert result("fma.rn.f32 $0, $1, 0f3F000000, -1.5; // a half", "=r,r", a) == [-1, 2.5]


def test_the_first_of_a_pair_is_the_low_half_and_the_instruction_gives_the_type():
    asm = "{ .reg .b32 c; mov.b32 c, 0x40003f00; mul.%s $0, $1, c; }"
    assert result(asm % "f16x2", "=r,r", np.float16([1, 1, 2, 2]), pack=2) == [1.75, 2, 3.5, 4]
    assert result(asm % "bf16x2", "=r,r", np.uint16([0x3F80] * 2), pack=2) == [0x3F00, 0x4000]


def test_mov_joins_two_halves_with_the_low_one_first():
    asm = "{ .reg .b16 a, b; .reg .b32 c; mov.b16 a, 0x3800; mov.b16 b, 0x4000; mov.b32 c, {a, b}; %s }"
    assert result(asm % "mul.f16x2 $0, $1, c;", "=r,r", np.float16([1, 1, 2, 2]), pack=2) == [0.5, 2, 1, 4]


def test_a_pack_wider_than_a_register_takes_several():
    assert result("mov.b32 $0, $3; mov.b32 $1, $2;", "=f,=f,f,f", np.float32([1, 2, 3, 4]), pack=2) == [2, 1, 4, 3]


def test_only_ftz_flushes():
    x = np.float32([-130])
    assert result("ex2.approx.f32 $0, $1;", "=f,f", x) == [2.0**-130]
    assert result("ex2.approx.ftz.f32 $0, $1;", "=f,f", x) == [0]


def test_ftz_flushes_a_subnormal_source_too():
    x = np.float32([2.0**-130])
    assert result("mul.f32 $0, $1, 1024.0;", "=f,f", x) == [2.0**-120]
    assert result("mul.ftz.f32 $0, $1, 1024.0;", "=f,f", x) == [0]


@pytest.mark.parametrize(
    ("asm", "constraints", "words"),
    [
        ("neg.f32 $0, $1;", "=h,h", "do not fit"),
        ("neg.f32 $0, $1;", "f,f", "do not fit"),
        ("neg.f32 $0, $1", "=f,f", "semicolon"),
        ("neg.f16 $0, $1;", "=f,f", "works on 16 bits"),
        ("add.f32 $0, $1;", "=f,f", "takes a result and 2 more"),
        ("neg.f32 t, $1;", "=f,f", "t is neither"),
        ("neg.f32 $1, $0;", "=f,f", "read before"),
        ("mul.f16x2 $0, $1, 0.5;", "=r,r", "0.5 is not"),
        ("mov.b32 $0, {$1, $1};", "=f,f", "two registers of 16 bits"),
        ("add.sat.f32 $0, $1, $1;", "=f,f", "runs only"),
        ("ld.global.f32 $0, [$1];", "=f,f", "runs only"),
    ],
)
def test_what_it_cannot_run_is_refused(asm, constraints, words):
    with pytest.raises(ValueError, match=words):
        result(asm, constraints, np.float32([1, 2]))


@given(st.integers(-(2**31), 2**31 - 1), st.integers(1, 2**31 - 1))
def test_wide_and_high_products_and_division(a, b):
    class Memory:
        def store(self, threads, addresses, data):
            stored.append(int(data.view(np.int64 if data.size == 8 else np.int32)[0, 0]))

    stored = []
    operations = [("mul.wide.s32", 64), ("mul.hi.s32", 32), ("div.s32", 32), ("rem.s32", 32)]
    body = "".join(f"{name} %r1, {a}, {b};\nst.global.b{bits} [%rd1], %r1;\n" for name, bits in operations)
    kernel.run(f".entry k()\n{{\n{body}}}", (1, 1, 1), (1, 1, 1), [], Memory())
    quotient = abs(a) // b * (1 if a > 0 else -1)
    assert stored == [a * b, a * b >> 32, quotient, a - quotient * b]
