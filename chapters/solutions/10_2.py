results = {
    "coalesce": "(6,4):(4,1)",  # the mode of size 1 goes, and 3:8 carries on where 2:4 stops
    "composition": "(2,3):(12,2)",  # index 2 is two rows down in A, and index 8 is two columns across
    "complement": "(2,3):(1,6)",  # one copy fills the gaps of 0, 2, 4, and then the pair repeats every 6
    "zipped_divide": "((3,2),(2,4)):((8,1),(24,2))",  # the next tile is 3 rows down, or 2 columns across
}
