def swizzle_64(offset):
    # Two rows fill the 32 banks, so it is the number of the pair of rows (bits 7 and 8) that must move a vector
    # (bits 4 and 5). CuTe calls this S<2,4,3>.
    return offset ^ ((offset >> 7 & 0b11) << 4)
