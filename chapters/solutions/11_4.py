def rotation(block, consumers, tiles, steps, stages):
    full = block.barriers("full", stages, arrivals=1)
    empty = block.barriers("empty", stages, arrivals=1)
    handed_over = block.barriers("handed_over", consumers, arrivals=1)  # a second ring, whose events are tiles

    def wait_for(barriers, n):
        block.wait(barriers[n % len(barriers)], n // len(barriers) % 2)

    with block.role("producer"):
        for step in range(tiles * steps):
            if step >= stages:
                wait_for(empty, step - stages)
            block.fetch(step, step % stages, full[step % stages])
    for consumer in range(consumers):
        with block.role(f"consumer {consumer}"):
            for tile in range(consumer, tiles, consumers):
                if tile > 0:
                    wait_for(handed_over, tile - 1)
                for step in range(tile * steps, (tile + 1) * steps):
                    wait_for(full, step)
                    block.multiply(step, step % stages)
                    block.wait_group(1)
                    if step > tile * steps:
                        block.arrive(empty[(step - 1) % stages])
                block.arrive(handed_over[consumer])
                block.wait_group(0)
                block.arrive(empty[step % stages])
                block.epilogue()
