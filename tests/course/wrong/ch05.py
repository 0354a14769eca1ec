from cells import Edit

STORE = "tl.store(d_h_ptr + both, tl.interleave(d_gate, d_up), both < 2 * n)"
TWO_STORES = (
    "tl.store(d_h_ptr + 2 * offsets, d_gate, offsets < n); tl.store(d_h_ptr + 2 * offsets + 1, d_up, offsets < n)"
)
LOAD = "tl.split(tl.reshape(tl.load(h_ptr + both, both < 2 * n).to(tl.float32), (BLOCK, 2)))"
TWO_LOADS = ", ".join(f"tl.load(h_ptr + 2 * offsets + {i}, offsets < n).to(tl.float32)" for i in (0, 1))

WRONG = [
    ("05.1", "packed along its rows", {"gate_up": (14336, 28672), "up_gate": (0, 28672), "interleaved": (1, 28672)}),
    ("05.1", "counts elements", Edit("14336 * 4096", "14336", "(4096, 2", "(1, 2")),
    ("05.1", "a row has 4096", {"gate_up": (14336, 1), "up_gate": (0, 1), "interleaved": (1, 2)}),
    ("05.1", "interleaves whole rows", Edit("(4096, 2", "(1, 2")),
    ("05.1", "lies between", Edit("2 * 4096", "4096")),
    (
        "05.2",
        "are swapped",
        Edit(
            "gate = tl.load(h_ptr + gate_",
            "gate = tl.load(h_ptr + up_",
            "up = tl.load(h_ptr + up_",
            "up = tl.load(h_ptr + gate_",
        ),
    ),
    ("05.2", "groups of one", Edit("GROUP=group", "GROUP=1")),
    ("05.2", 'Case "tiny"', Edit("(2 * GROUP)", "GROUP")),
    ("05.2", "a multiple of GROUP plus", Edit("offsets // GROUP * (2 * GROUP) +", "2 * offsets -")),
    ("05.2", "could move 128", Edit("1024", "256")),
    ("05.3", "each other's places", Edit("interleave(d_gate, d_up)", "interleave(d_up, d_gate)")),
    ("05.3", "even indices", Edit("gate, up = tl.split", "up, gate = tl.split")),
    ("05.3", "no program wrote", Edit("d_up), both < 2 * n", "d_up), both < n")),
    ("05.3", "stores 16 bits", Edit(STORE, TWO_STORES)),
    ("05.3", "Load whole pairs", Edit(LOAD, TWO_LOADS)),
    ("05.4", "asks for bytes", Edit("itemsize * width)", "itemsize * width) // itemsize")),
    ("05.4", "first row must start", Edit("itemsize * offset, ", "")),
    ("05.4", "not only the first", Edit("itemsize * row_stride, ", "")),
    ("05.4", "past the end of a row", Edit(", itemsize * width", "")),
    ("05.4", "wider than 16", Edit("gcd(16, ", "gcd(")),
    ("05.4", "wider than 16", Edit("gcd(16, ", "gcd(8 * itemsize, ")),
    (
        "05.5",
        "overflowed 32 bits",
        Edit("(1).to(tl.int64)", "(1)", "row * row_stride", "(row * row_stride).to(tl.int64)"),
    ),
    ("05.5", "columns 2³⁰ apart", Edit("(0).to(tl.int64)", "(0)")),
]
