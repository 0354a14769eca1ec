# An index is row + 8 * column. Sixteen threads cover a row, 8 columns apart, and there are four such rows of threads.
# A thread's values are 8 neighbours in its row, and the same again four rows down.
two_vectors = "((16,4),(8,2)):((64,1),(8,4))"
