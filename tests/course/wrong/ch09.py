from cells import Edit

FIRST, SECOND = "tl.debug_barrier()  # every store", "tl.debug_barrier()  # every load"

WRONG = [
    ("09.1", "Scale the exponent", Edit("gate * -1.4426950408889634", "-gate")),
    ("09.1", "sign is wrong", Edit("-1.44", "1.44")),
    ("09.1", "does not end with a semicolon", Edit('rcp.approx.ftz.f32 $0, $1;"', 'rcp.approx.ftz.f32 $0, $1"')),
    ("09.1", "no rcp.approx", Edit("gate * s", "gate / (1 + e)")),
    ("09.1", "even by a constant", Edit("* -1.4426950408889634", "/ -0.6931471805599453")),
    ("09.2", "do not fit", Edit('"=r,r"', '"=h,h"')),
    ("09.2", "not 0.5 in float16", Edit("0x38003800", "0x3f00")),
    ("09.2", "0.5 in bfloat16", Edit("0x38003800", "0x3f003f00")),
    ("09.2", "every second element", Edit("0x38003800", "0x3800")),
    ("09.3", "times are added", {"sigmoid's units": 56, "tanh's units": 28, "whole kernel": 258}),
    ("09.3", "stored too", {"sigmoid's units": 56, "tanh's units": 28, "whole kernel": 153}),
    ("09.4", "no abstract evaluation", Edit("@fast_divide_p.def_abstract_eval\n", "")),
    ("09.4", "accepts operands of different shapes", Edit(" or a.shape != b.shape", "")),
    ("09.4", "no lowering for XLA", Edit("mlir.register_lowering(", "(")),
    ("09.4", "no lowering for Mosaic GPU", Edit("@register_lowering_rule(", "(")),
    ("09.4", "operands are swapped", Edit("$1, $2", "$2, $1")),
    ("09.4", "In a GPU kernel, element 1 is", Edit("[], [i]", "[], [0]")),
    ("09.4", "do not fit", Edit("=f,f,f", "=f,f")),
    ("09.4", "hold your primitive", lambda a, b: a / b),
    ("09.5", "may load an element before", Edit(FIRST, "#")),
    ("09.5", "may overwrite an element before", Edit(SECOND, "#")),
    ("09.5", "number 1 prevents no race", Edit("    for step", "    tl.debug_barrier()\n    for step")),
]
