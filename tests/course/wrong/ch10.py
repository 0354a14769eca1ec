from cells import Edit

TV = '"((16,4),(8,2)):((64,1),(8,4))"'
PAIRS = "h[None, (row, vector)].load().reshape((2, 4))"
ONE_BLOCK = Edit(
    *("@cute.kernel\ndef interleaved_kernel(h, y):", "@cute.jit\ndef tile(h, y, row, across):"),
    *("    row, across, _ = cute.arch.block_idx()\n", ""),
    *("grid=(tokens, cute.ceil_div(vectors, 128), 1)", "grid=(1, 1, 1)"),
    "@cute.jit\ndef interleaved(",
    """@cute.kernel
def interleaved_kernel(h, y):
    for row in range(y.shape[1][0]):
        for across in range(cute.ceil_div(y.shape[1][1], 128)):
            tile(h, y, row, across)


@cute.jit
def interleaved(""",
)

WRONG = [
    ("10.1", "a view keeps the memory", Edit('"(3,4):(2,6)"', '"(3,4):(4,1)"')),
    ("10.1", "modes of sizes (4, 3), and should have (3, 4)", Edit('"(3,4):(2,6)"', '"(4,3):(6,2)"')),
    ("10.1", "gives 5 at (1, 0), and should give 0", Edit("(0,1)", "(5,1)")),
    ("10.1", "the run of four comes first", Edit("(2,(4,3)):(24,(1,8))", "(2,(3,4)):(24,(8,1))")),
    ("10.1", "nested in the same way", Edit("(24,(1,8))", "(24,1,8)")),
    ("10.1", "as a string", Edit('"(3,5):(0,1)"', "((3, 5), (0, 1))")),
    ("10.1", "with the keys", "(3,4):(2,6)"),
    ("10.2", "fewer modes", Edit("(6,4):(4,1)", "(2,3,4):(4,8,1)")),
    ("10.2", "may not reorder", Edit("(6,4):(4,1)", "24:1")),
    ("10.2", "down A's columns", Edit("(12,2)", "(2,8)")),
    ("10.2", "where each copy starts", Edit("(2,3):(1,6)", "(3,2,3):(2,1,6)")),
    ("10.2", "odd places empty", Edit("(2,3):(1,6)", "3:6")),
    ("10.2", "in increasing order", Edit("(2,3):(1,6)", "(3,2):(6,1)")),
    ("10.2", "three whole rows on", Edit("(24,2))", "(3,2))")),
    ("10.2", "that is logical_divide", Edit("((8,1),(24,2))", "((8,24),(1,2))")),
    ("10.3", "only 50% of the sectors", Edit(TV, '"((8,8),16):((128,1),8)"')),
    ("10.3", "8 indices on", Edit(TV, '"(64,(8,2)):(8,(1,512))"')),
    ("10.3", "No thread holds row 5, column 0", Edit("(8,4))", "(8,1))")),
    ("10.3", "64 threads, then 16 values", Edit(TV, '"((8,2),(16,4)):((8,4),(64,1))"')),
    ("10.4", "1,536 of 2,048", Edit("across, down, _ = cute", "down, across, _ = cute")),
    ("10.4", "Is a predicate missing", Edit("where = [cute.composition(t, tv)", "_ = [cute.composition(t, tv)")),
    ("10.4", "no thread wrote", Edit("cute.ceil_div(y.shape, tile)", "y.shape[0] // 8, y.shape[1] // 64")),
    ("10.4", "It was written by thread 0 of block 0", Edit("gate.load(), up.load()", "up.load(), gate.load()")),
    ("10.4", "pieces of 16 bits", Edit("make_layout((1, 8))", "make_layout((1, 1))")),
    ("10.4", "more blocks than tiles", Edit("grid=(across, down, 1)", "grid=(across, down + 1, 1)")),
    ("10.4", "but launches 0", Edit("    mended_kernel(*tiles", "    # mended_kernel(*tiles")),
    ("10.5", "was about to load gate + 13", Edit("left >= 8", "left > 0")),
    ("10.5", "no thread wrote", Edit("i < left", "i < left - 1")),
    ("10.5", "Only the last, partial vector", Edit("left >= 8", "length % 8 == 0 and left >= 8")),
    ("10.5", "Early exit", Edit("    if left >= 8:", "    if left <= 0:\n        return\n    if left >= 8:")),
    ("10.6", "gates are at the even indices", Edit("pairs[0, None], pairs[1, None]", "pairs[1, None], pairs[0, None]")),
    (
        "10.6",
        "the first mode runs fastest",
        Edit("(2, 4)", "(4, 2)", "pairs[0, None], pairs[1, None]", "pairs[None, 0], pairs[None, 1]"),
    ),
    (
        "10.6",
        "of the sectors",
        Edit(  # one index for the tiles, which runs down the columns
            "    if vector < y.shape[1][1]:",
            "    index = (row * cute.arch.grid_dim()[1] + across) * 128 + cute.arch.thread_idx()[0]\n"
            "    if index < cute.size(y, mode=[1]):",
            "h[None, (row, vector)]",
            "h[None, index]",
            "y[None, (row, vector)]",
            "y[None, index]",
        ),
    ),
    ("10.6", "out of bounds", Edit("vector < y.shape[1][1]", "vector <= y.shape[1][1]")),
    (
        "10.6",
        "part them in registers",
        Edit(
            PAIRS,
            "cute.composition(h[None, (row, vector)], cute.make_layout((2, 4)))",
            "pairs[0, None], pairs[1, None]",
            "pairs[0, None].load(), pairs[1, None].load()",
        ),
    ),
    ("10.6", "it has 1 program.", ONE_BLOCK),
]
