import torch
from cells import Edit

ONE_BUFFER = Edit("gate, up = x.new_empty(2,", "gate, up, y = x.new_empty(3,", "y = torch.empty_like(gate)", "pass")
SAVE_NOTHING = Edit(
    *("w_down, gate, up)", "w_down)"),
    *(", gate, up = ctx.saved_tensors", " = ctx.saved_tensors\n        gate, up = x @ w_gate.T, x @ w_up.T"),
)
GATE_TWICE = Edit("(gate < 0, 0.0, gate)", "(tl.load(gate_ptr + offsets, inside) < 0, 0.0, gate)")
ON_CTX = Edit(
    *("gate, up = x.new_empty(2,", "gate, up, y = x.new_empty(3,", "y = torch.empty_like(gate)", "ctx.h = gate, up"),
    *("w_down, gate, up)", "w_down)", "= ctx.saved_tensors", "= *ctx.saved_tensors, *ctx.h"),
)


def total_in_bfloat16(d_out, x, w_gate, w_up, w_down):
    dx = torch.zeros_like(x)
    for gates, ups, downs in zip(w_gate.split(1024), w_up.split(1024), w_down.split(1024, 1), strict=True):
        gate, dy = x @ gates.T, d_out @ downs
        dx.addmm_(torch.ops.aten.silu_backward(dy * (x @ ups.T), gate), gates)
        dx.addmm_(dy * torch.nn.functional.silu(gate), ups)
    return dx


WRONG = [
    ("07.1", "through up is missing", Edit(" + d_up @ w_up", "")),
    ("07.1", "d_up by w_gate", Edit("d_gate, d_up =", "d_up, d_gate =")),
    ("07.1", "does 4 GEMMs", Edit("dy * gate * s", "(d_out @ w_down) * gate * s")),
    ("07.2", "x is left out", Edit("narrow = 24", "narrow = 0")),
    ("07.2", "one layer", Edit("24 * ", "")),
    ("07.2", "two bytes", Edit(" * 2 /", " /")),
    ("07.2", "in MB", {"eager": 16005.5, "rebuild": 8355.1, "recompute": 704.6}),
    ("07.3", "attribute of ctx", ON_CTX),
    ("07.3", "saves 96 bytes", ONE_BUFFER),
    ("07.3", "11 GEMMs", SAVE_NOTHING),
    ("07.4", "the 2 is missing", Edit("up * 2 * positive", "up * positive")),
    ("07.4", "gate is negative", Edit("2 * positive", "2 * gate")),
    ("07.4", "reads gate 2 times", GATE_TWICE),
    ("07.5", "holds 672 MiB", Edit("chunk = 1024", "chunk = 8192")),
    ("07.5", "holds 168 MiB", Edit("del gate, up, dy", "pass")),
    ("07.5", "make the chunks larger", Edit("chunk = 1024", "chunk = 256")),
    ("07.5", "rounded after every chunk", total_in_bfloat16),
    ("07.5", "many tokens", Edit("range(0, len(x), chunk)", "range(0, max(1, len(x) - chunk + 1), chunk)")),
]
