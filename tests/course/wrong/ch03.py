from cells import Edit

ROUNDED_SUM = "(up_ptr + offsets, mask)\n    up = (up + b_up).to(up.dtype)"

WRONG = [
    ("03.1", "still SiLU", Edit("relu * relu", "gate * tl.sigmoid(gate)")),
    ("03.1", "not squared", Edit("relu * relu", "relu")),
    ("03.1", "ReLU is missing", Edit("relu * relu", "gate * gate")),
    ("03.1", "no Triton kernel", lambda gate, up: gate.relu() ** 2 * up),
    ("03.1", "grid too small", Edit("triton.cdiv(y.numel(), 256)", "y.numel() // 256")),
    ("03.1", "nothing to do", Edit("triton.cdiv(y.numel(), 256)", "min(y.numel(), 64)")),
    ("03.1", "wrong bound", Edit("offsets < n", "offsets <= n")),
    ("03.1", "an offset missing", Edit("tl.program_id(0) * BLOCK", "tl.program_id(0)")),
    ("03.1", "reads gate twice", Edit("relu * relu", "relu * tl.load(gate_ptr + offsets, mask)")),
    ("03.2", "grid too small", Edit("triton.cdiv(width, 256)", "max(1, width // 256)")),
    ("03.2", "used for the wrong tensor", Edit("row * up_row", "row * gate_row")),
    (
        "03.2",
        'Case "transposed"',
        Edit("import triton\n", "import torch, triton\n", "gate.new_empty(tokens, width)", "torch.empty_like(gate)"),
    ),
    ("03.2", "shows as clone", Edit("    tokens, width =", "    up = up.contiguous()\n    tokens, width =")),
    ("03.3", "asks for bits", {"a": 8, "b": 16, "c": 2, "d": 16}),
    ("03.3", "Count the threads", {"a": 128, "b": 128, "c": 16, "d": 128}),
    ("03.3", "only multiples of 16", {"a": 64, "b": 128, "c": 128, "d": 128}),
    ("03.3", "counted in bytes", {"a": 64, "b": 128, "c": 16, "d": 16}),
    ("03.4", "no 128-bit load", Edit("offsets, None", "offsets, offsets < n")),
    ("03.4", "its own block is whole", Edit("start + BLOCK <= n", "n % BLOCK == 0")),
    ("03.4", "mask missing", Edit("start + BLOCK <= n", "start < n")),
    ("03.5", "reads b_gate", Edit("cdiv(tokens, 8)", "cdiv(tokens, 1)", "ROWS=8", "ROWS=1")),
    ("03.5", "reads b_gate", Edit("b_gate_ptr + columns, columns < width", "b_gate_ptr + columns + 0 * rows, mask")),
    ("03.5", "biases are left out", Edit(" + b_gate\n", "\n", " + b_up\n", "\n")),
    ("03.5", "rounded to 16 bits", Edit("(up_ptr + offsets, mask).to(tl.float32) + b_up", ROUNDED_SUM)),
    ("03.5", "mask missing", Edit("(rows < tokens) & (columns < width)", "columns < width")),
    ("03.5", "could move 128", Edit("256", "32")),
    ("03.1", "axis 1 is limited to 65,535", Edit("program_id(0)", "program_id(1)", "(programs,)", "(1, programs)")),
    ("03.1", "64 warps are 2,048 threads", Edit("BLOCK=256", "BLOCK=256, num_warps=64")),
    ("03.4", "exp(g) / (1 + exp(g)) does so", Edit("tl.sigmoid(gate)", "(tl.exp(gate) / (1 + tl.exp(gate)))")),
]
