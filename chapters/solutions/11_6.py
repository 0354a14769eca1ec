def budget(BM, BN, itemsize, sharing):
    registers = BM * BN // (128 * sharing)  # sums are float32, whatever the inputs are
    stage = (BM + BN) * 128
    stages = 227 * 1024 // stage
    clocks = 2 * BM * BN * (128 // itemsize) / (8192 // itemsize)  # itemsize cancels: FP8 needs the same feed
    return registers, stages, stage / clocks
