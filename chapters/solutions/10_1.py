layouts = {
    "a": "(3,4):(2,6)",  # the slice is (4,3):(6,2), and a transpose swaps the modes
    "b": "(3,5):(0,1)",  # a step down moves nowhere
    "c": "(2,(4,3)):(24,(1,8))",  # a column is (place in a run of four, which run)
    "d": "((2,2),(3,3)):((3,18),(1,6))",  # each mode is (place in a tile, which tile)
}
