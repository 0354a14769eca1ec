from cells import Edit

ADAPTER = "    acc = add_steps(acc, d_u_ptr, a_ptr, rows, cols, M, K, R, 16)\n"
ONE_STEP_OF_RANKS = Edit("range(0, terms, STEP)", "range(0, 16 if STEP == 16 else terms, STEP)")
HALVES_SWAPPED = Edit("low_half(pairs), low_half(pairs >> 16)", "low_half(pairs >> 16), low_half(pairs)")
REBIAS = "tl.full((), 2.0**126, tl.bfloat16)"
READ_AGAIN = "tl.load(w_ptr + blocks * 32 + tl.arange(0, 32)[None, :], blocks < n, other=0.0).to(tl.float32)"

WRONG = [
    ("16.1", "has to be written", {"dense": 2950, "Qwen3-30B": 47200}),
    ("16.1", "only some of the tokens", {"dense": 5900, "Qwen3-30B": 5900}),
    ("16.1", "not to one", {"dense": 5900, "Qwen3-30B": 755200}),
    ("16.2", "never added", Edit(ADAPTER, "")),
    ("16.2", "only the first 16 ranks", ONE_STEP_OF_RANKS),
    ("16.2", "at every step of 32 terms", Edit(ADAPTER, "    for _ in range(0, N, 32):\n    " + ADAPTER)),
    ("16.3", "are swapped", Edit("even | odd << 4", "odd | even << 4")),
    ("16.3", "away from zero", Edit("size > ", "size >= ")),
    ("16.3", "towards zero", Edit("size >= ", "size > ")),
    ("16.3", "the standard's rule", Edit(" + 0x200000", "")),
    ("16.3", "reads w twice", Edit("tl.max(tl.abs(w)", f"tl.max(tl.abs({READ_AGAIN})")),
    ("16.4", "are swapped", HALVES_SWAPPED),
    ("16.4", "times the scale overflows", Edit(f"{REBIAS} * scales", f"({REBIAS} * scales)")),
    ("16.4", "it makes zero", Edit("(scales == 0) | ", "")),
    ("16.4", "it makes infinity", Edit(" | (scales == 255)", "")),
    ("16.5", "never added", Edit("16, 16), u.T)", "16, 16), u.T) * 0")),
    ("16.5", "gate and up are swapped", Edit("gate, up =", "up, gate =")),
    ("16.5", "codes of a byte are swapped", HALVES_SWAPPED),
    ("16.5", "never applied", Edit("scaled(by_bits(codes), scales)", "by_bits(codes)")),
    ("16.5", "the scales of the first", Edit("step, K // 32, 8", "0, K // 32, 8")),
    ("16.6", "takes 17", {"H200": 3.48, "B200": 2.34}),
    ("16.6", "serves 32 threads", {"H200": 0.1157, "B200": 0.0778}),
    ("16.6", "the ALU's budget", {"H200": 1.85, "B200": 1.245}),
]
