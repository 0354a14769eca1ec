def my_share(block, consumer, blocks, tiles, steps, stages):
    start, end = block * tiles // blocks, (block + 1) * tiles // blocks  # one block ends where the next starts
    share = []
    for i in range(consumer, end - start, 2):
        step = i * steps  # the ring has carried the other consumer's tiles too
        share.append((start + i, step % stages, step // stages % 2))
    return share
