from cells import Edit

ONE_ACCUMULATOR = Edit(
    *("other=0.0), gate)", "other=0.0))"),
    *(
        "    up = tl.dot(x, tl.load(w_up_ptr + offsets, inside, other=0.0), up)",
        "    up += gate * tl.sigmoid(gate) * tl.dot(x, tl.load(w_up_ptr + offsets, inside, other=0.0))",
    ),
    *("cols, gate * tl.sigmoid(gate) * up,", "cols, up,"),
)
HALVES = "acc.reshape(64, 2, 64).permute(0, 2, 1)"


def row_from_index(index, rows, columns, group):
    band, number = divmod(index, group * columns)
    height = min(group, rows - band * group)
    return band * group + index % height, number // height


WRONG = [
    ("06.1", "read as [width, hidden]", Edit("k[:, None] * N + cols", "cols * K + k[:, None]")),
    ("06.1", "at every step", Edit("    gate +=", "        gate +=", "    up +=", "        up +=")),
    (
        "06.1",
        "after the activation",
        Edit("gate +=", "bias =", "gate * tl.sigmoid(gate)", "(gate * tl.sigmoid(gate) + bias)"),
    ),
    ("06.1", "mask missing", Edit("b_up_ptr + cols, cols < N", "b_up_ptr + cols")),
    ("06.2", "inside the K loop", ONE_ACCUMULATOR),
    ("06.2", "mask missing", Edit(" & (k[None, :] < K)", "", " & (k[:, None] < K)", "")),
    ("06.3", "bytes of shared memory", Edit("(128, 128, 32)", "(128, 128, 64)")),
    ("06.3", "times over", Edit("(128, 128, 32)", "(64, 64, 32)")),
    ("06.3", "spills", Edit("warps=8", "warps=4")),
    ("06.3", "nothing is pipelined", Edit("stages=4", "stages=1")),
    ("06.4", "columns alternate", Edit("acc.reshape(64, 64, 2)", HALVES)),
    ("06.4", "are swapped", Edit("gate, up =", "up, gate =")),
    ("06.4", "twice its first column", Edit("2 * col", "col")),
    ("06.5", "last group", Edit("min(group, tile_rows - band * group)", "group")),
    ("06.5", "counted from tile 0", row_from_index),
    ("06.5", "expected (1, 0)", lambda index, rows, columns, group: divmod(index, columns)),
    ("06.6", "rounded to bfloat16", Edit(".to(tl.float32)", "")),
    ("06.6", "76 programs", Edit("BN = 4", "BN = 64", "BK=1024", "BK=64")),
    ("06.6", "w_up is read by torch", Edit("(x, w_gate, w_up, y, N", "(x, w_gate, w_up.float(), y, N")),
    ("06.6", "bits at a time", Edit("BK=1024", "BK=32")),
    ("06.6", "are swapped", Edit("gate, up =", "up, gate =")),
    ("06.6", "other=", Edit(", other=0.0", "")),
]
