"""A rank that fails, hangs or dies costs one test, and never stalls the suite."""

import os

import torch.distributed as dist

from .ranks import Ranks, on_ranks


@on_ranks
def fail():
    assert dist.get_rank() != 0, "planted"
    dist.barrier()


@on_ranks
def succeed():
    pass


@on_ranks
def die():
    os._exit(1)


def test_each_kind_of_failure_is_reported():
    ranks = Ranks()
    try:
        assert "AssertionError: planted" in ranks.run(fail, {})
        assert "did not answer" in ranks.run(succeed, {}, patience=0.5)  # the others are still at the barrier
        assert ranks.run(die, {}) == "a rank died"
    finally:
        ranks.stop()
    assert not any(process.is_alive() for process in ranks.processes)
