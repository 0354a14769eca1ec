import itertools
import multiprocessing
import os
import time

import pytest

from swiglu.course.profiles import turns

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def notebook(folder, dies):
    def work(kind):
        start = time.monotonic()
        time.sleep(0.02)
        with open(folder / "log", "a") as log:
            print(kind, start, time.monotonic(), file=log)

    turns._finish_gpu_work = lambda: None  # a forked process cannot use its parent's GPU
    turns.join(folder)
    for _ in range(3):
        work("compile")
        with turns.alone():
            work("measure")
            if dies:
                os._exit(1)


def test_a_measurement_overlaps_nothing_and_a_death_blocks_nobody(tmp_path):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=notebook, args=(tmp_path, index == 0), daemon=True) for index in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [1, 0, 0, 0]
    spans = [(kind, float(a), float(b)) for kind, a, b in map(str.split, (tmp_path / "log").read_text().splitlines())]
    assert len(spans) == 20
    overlaps = {(x[0], y[0]) for x, y in itertools.combinations(spans, 2) if x[1] < y[2] and y[1] < x[2]}
    assert overlaps <= {("compile", "compile")}
