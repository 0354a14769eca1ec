from cutlass import cute
from cutlass.cute.nvgpu import warpgroup


@cute.jit
def one_step(k, full, copy, products):
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, (64 + 128) * 64 * 2)  # bytes, not elements
        copy(k, full)
    cute.arch.mbarrier_wait(full, k % 2)  # step k ends phase k
    warpgroup.fence()
    products()
    warpgroup.commit_group()  # without this there is no group to wait for
    warpgroup.wait_group(0)
    cute.arch.sync_threads()  # all four warps are done before warp 0 refills the stage
