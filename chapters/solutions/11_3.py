def sharing(block, tiles, steps, stages):
    full = block.barriers("full", stages, arrivals=1)
    empty = block.barriers("empty", stages, arrivals=2)  # a stage is free when both have read it
    with block.role("producer"):
        for step in range(tiles * steps):
            if step >= stages:
                block.wait(empty[step % stages], (step // stages - 1) % 2)
            block.fetch(step, step % stages, full[step % stages])
    for name in ("upper half", "lower half"):
        with block.role(name):
            for tile in range(tiles):
                first = tile * steps  # the ring does not start again with each tile
                for step in range(first, first + steps):
                    block.wait(full[step % stages], step // stages % 2)
                    block.multiply(step, step % stages)
                    block.wait_group(1)
                    if step > first:
                        block.arrive(empty[(step - 1) % stages])
                block.wait_group(0)
                block.arrive(empty[(first + steps - 1) % stages])  # the last step's stage
                block.epilogue()
