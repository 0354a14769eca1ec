"""The ring of shared-memory stages between the producer and the consumers.

Steps along K are numbered through all of a block's tiles, and step s uses stage s mod stages. Each stage has two
mbarriers. `full` completes when the producer has arrived and the bytes that it said to expect have landed. `empty`
completes when every warp that reads the stage has arrived.

A barrier completes once a lap of the ring, and a wait names the lap by its parity alone. So no one may wait for a step
before the same stage's previous step has been loaded.
"""

from typing import Protocol

from cutlass import Constexpr, Int32, Uint32, cute, range_constexpr

from swiglu.kernels.cute.ptx import ptx


class Staged(Protocol):
    """A tile, or whatever else says how many stages a ring has."""

    @property
    def stages(self) -> int: ...


@cute.jit
def create(ring: cute.Pointer, stages: Constexpr, producers: Constexpr, consumers: Constexpr) -> None:
    """`ring` has room for the `full` barriers and the `empty` ones, each for so many arrivals. All threads call it."""
    if cute.arch.thread_idx()[0] == 0:
        for stage in range_constexpr(stages):
            cute.arch.mbarrier_init(ring + stage, producers)
            cute.arch.mbarrier_init(ring + stages + stage, consumers)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()


def wait_until_empty(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    # This waits for the lap before. A new barrier counts that as complete, so the first lap does not wait.
    cute.arch.mbarrier_wait(ring + tile.stages + step % tile.stages, (step // tile.stages + 1) % 2)


def full(ring: cute.Pointer, tile: Staged, step: Uint32) -> cute.Pointer:
    """The barrier that a step's loads must report to."""
    return ring + step % tile.stages


def expect_tx(ring: cute.Pointer, tile: Staged, step: Uint32, nbytes: int) -> None:
    """Arrive, and say how many bytes the stage expects from TMA."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full(ring, tile, step), nbytes)


def arrive_after_copies(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    """This thread will arrive once its `cp.async` copies have landed. It does not wait for them."""
    cute.arch.cp_async_mbarrier_arrive_noinc(full(ring, tile, step))


def await_copies(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    """The stage will also wait for this warp's `cp.async` copies. That is no arrival, and must come before its own."""
    ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", 0, Int32(full(ring, tile, step).toint()))
    cute.arch.sync_warp()


def arrive(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    """Tell the consumers that this warp has written its part of the stage."""
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(full(ring, tile, step))


def wait_until_full(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    cute.arch.mbarrier_wait(full(ring, tile, step), step // tile.stages % 2)


def release(ring: cute.Pointer, tile: Staged, step: Uint32) -> None:
    """Tell the producer that this warp has read the stage."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(ring + tile.stages + step % tile.stages)
