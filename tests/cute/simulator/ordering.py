"""Which accesses to shared memory are ordered, by vector clocks. It finds a race whichever warp happens to run first.

An *agent* is a warp, whose lanes are taken to run together, or an mbarrier, which stands for the TMA loads that report
to it. A warp's time advances whenever it arrives at a barrier, and an mbarrier's with each phase. A *clock* holds the
latest time of each of a cluster's agents that is known to be past. Memory is tracked in *grains* of 8 bytes.
"""

import numpy as np

MOST_BARRIERS, GRAIN = 16, 8


class Ordering:
    """Warps and blocks are numbered through the whole grid. `places` are a block and a grain for each warp given."""

    def __init__(self, blocks, warps, cluster, grains):
        self.warps, self.cluster = warps, cluster
        self.clocks = np.zeros((blocks * warps, cluster * (warps + MOST_BARRIERS)), np.int16)
        self._advance(np.arange(blocks * warps))
        self.read_at = np.zeros((blocks, grains, cluster * warps), np.int16)
        self.writer, self.written_at = np.zeros((2, blocks, grains), np.int16)
        self.needs_fence = np.zeros((blocks, grains), bool)  # A thread wrote it, so TMA and wgmma may not see that.
        self.barriers = {}

    def read(self, warps, places, is_async=False):
        self._check_written(warps, places, is_async)
        self.read_at[(*places, self._agent(warps))] = self._time(warps)

    def write(self, warps, places, barrier=None):
        """Given a barrier, the warps only start the TMA load that writes."""
        self._check_written(warps, places, barrier is not None)
        assert (self.read_at[places] <= self.clocks[warps, : self.cluster * self.warps]).all(), "a write races a read"
        agent, time = (barrier.agent, barrier.phase + 1) if barrier else (self._agent(warps), self._time(warps))
        self.writer[places], self.written_at[places], self.needs_fence[places] = agent, time, barrier is None
        assert (self.writer[places] == agent).all(), "two warps write at once"

    def fence(self, warps):
        for warp in warps:
            block = warp // self.warps
            self.needs_fence[block] &= self.writer[block] != self._agent(warp)

    def meet(self, warps, size):
        """Each run of so many of these warps passes a barrier together."""
        teams = self.clocks[warps].reshape(-1, size, self.clocks.shape[1])
        self.clocks[warps] = teams.max(1).repeat(size, 0)
        self._advance(warps)

    def create_barrier(self, warp, address, count):
        block, place = warp // self.warps, address // 8 % MOST_BARRIERS
        agent = self.cluster * self.warps + block % self.cluster * MOST_BARRIERS + place
        assert all(each.agent != agent for (theirs, _), each in self.barriers.items() if theirs == block)
        self.barriers[block, address] = Barrier(agent, count, self.clocks.shape[1], self._agent(warp), self._time(warp))

    def barrier(self, warp, address):
        barrier = self.barriers[warp // self.warps, address]
        assert self.clocks[warp, barrier.creator] >= barrier.created_at, "an mbarrier is used before it is initialised"
        return barrier

    def arrive(self, warp, address, expected_bytes):
        self.barrier(warp, address).arrive(self.clocks[warp], expected_bytes)
        self._advance(warp)

    def try_wait(self, warp, address, parity):
        barrier = self.barrier(warp, address)
        if has_passed := barrier.phase % 2 != parity:
            self.clocks[warp] = np.maximum(self.clocks[warp], barrier.completed)
        return has_passed

    def check_ends(self):
        for block, clocks in enumerate(self.clocks.reshape(len(self.writer), self.warps, -1).max(1)):
            last_reads = self.read_at[block].max(0, initial=0)
            assert (last_reads <= clocks[: len(last_reads)]).all(), "a block may end while another reads its memory"
            assert (self.written_at[block] <= clocks[self.writer[block]]).all(), (
                "a block may end while TMA writes to it"
            )

    def _check_written(self, warps, places, is_async):
        assert (self.written_at[places] <= self.clocks[warps, self.writer[places]]).all(), "an access races a write"
        assert not (is_async and self.needs_fence[places].any()), "a proxy fence is missing"

    def _agent(self, warps):
        return warps % (self.cluster * self.warps)

    def _time(self, warps):
        return self.clocks[warps, self._agent(warps)]

    def _advance(self, warps):
        self.clocks[warps, self._agent(warps)] += 1


class Barrier:
    """An mbarrier. `completed` is the clock that a wait acquires."""

    def __init__(self, agent, count, agents, creator, created_at):
        self.agent, self.count, self.creator, self.created_at = agent, count, creator, created_at
        self.phase, self.arrivals, self.bytes_due = 0, 0, 0
        self.arrived, self.completed = np.zeros((2, agents), np.int16)

    def arrive(self, clock, expected_bytes):
        assert self.arrivals < self.count, "an mbarrier has too many arrivals"
        self.arrived, self.arrivals = np.maximum(self.arrived, clock), self.arrivals + 1
        self.receive(-expected_bytes)

    def receive(self, size):
        self.bytes_due -= size
        if self.arrivals == self.count and self.bytes_due == 0:
            self.phase, self.arrivals = self.phase + 1, 0
            self.arrived[self.agent] = self.phase
            self.completed = self.arrived.copy()
