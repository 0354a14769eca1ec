"""Run suites on the GPU, saving after every case."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch
from tqdm import tqdm

from swiglu.bench import peers, report
from swiglu.bench.envelope import Origin
from swiglu.bench.record import Case, Record
from swiglu.bench.suites import SUITES

Plan = Mapping[str, Sequence[Case]]


def run(plan: Plan, out: Path, skip: Collection[str] = (), device: str = "cuda") -> list[Record]:
    """Measure each suite's cases into `out/SUITE.json`. Until a suite ends, its file is `SUITE.partial.json`."""
    # Inductor would otherwise start a pool of compilers in every process, which take CPU time from the timed calls.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with _stopwatch("Compiling ahead"):
        compile_ahead(plan, skip, device)
    records = []
    for name, cases in plan.items():
        record = Record(name, Origin.here(SUITES[name].kernels.fingerprint()))
        partial = out / f"{name}.partial.json"
        with _stopwatch(name):
            for rows in tqdm(SUITES[name].measure(cases, skip, device), name, len(cases), leave=False, disable=None):
                record.rows += rows
                if record.rows:
                    record.save(partial)
            if not record.rows:
                print(f"{name} has no rows for these cases, so it has no record.")
                continue
            partial.replace(out / f"{name}.json")
            print(report.text(record))
        records.append(record)
    return records


def compile_ahead(plan: Plan, skip: Collection[str], device: str) -> None:
    """Fill the compilers' disk caches from many processes, as compiling takes far longer than timing.

    Nothing is measured here, and whatever fails is left to fail again in the real run, which reports it.
    """
    # `model` has two cases, each a series of compilations, so other processes would only do them twice.
    plan = {name: cases for name, cases in plan.items() if name not in ("first_call", "jax", "model")}
    # quack's kernels take longest and serve every shape, so they go first, and once.
    quack = [name for name in peers.installed(dict.fromkeys(("quack", "quack recompute"))) if name not in skip]
    jobs = [(suite, cases[0], [name], list(skip)) for suite, cases in plan.items() for name in quack]
    jobs += [(suite, case, [], [*skip, *quack]) for suite, cases in reversed(plan.items()) for case in cases]
    workers = min(len(os.sched_getaffinity(0)) - 1, torch.cuda.mem_get_info()[0] // (5 << 30), len(jobs) // 2)
    if workers < 2:
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_call_once, *job, device) for job in jobs]
        # Meanwhile this process loads the compilers and peers that it will need.
        for suite in plan:
            _call_once(suite, Case(128, 256 if plan[suite][0].hidden else 0, 256), [], skip, device)
        for _ in tqdm(as_completed(futures), "compiling", len(futures), leave=False, disable=None):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


def _call_once(suite: str, case: Case, only: Collection[str], skip: Collection[str], device: str) -> None:
    torch.cuda.empty_cache()
    torch.compiler.reset()
    with contextlib.suppress(Exception):
        for trial in SUITES[suite].trials(case, device):
            with trial.context():
                for name, call in trial.contenders.items():
                    if name not in skip and (name in only or not only):
                        with contextlib.suppress(Exception):
                            call()


@contextlib.contextmanager
def _stopwatch(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what} took {time.perf_counter() - start:.0f} s.\n", flush=True)
