"""The command `python -m swiglu bench`."""

import argparse
import dataclasses
import itertools
import os
import re
import time
from pathlib import Path

import torch

from swiglu.bench import report
from swiglu.bench.envelope import RecordError
from swiglu.bench.record import DTYPES, SHIPPED, Case
from swiglu.bench.suite import footprint
from swiglu.bench.suites import SUITES, load
from swiglu.layout import LAYOUTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    add(
        "--shape",
        type=_shape,
        action="append",
        help="TOKENSxWIDTH for the activation, or TOKENSxHIDDENxWIDTH for the GEMMs; may be repeated",
    )
    add("--dtype", choices=DTYPES, action="append", help="may be repeated")
    add("--layout", choices=("separate", *LAYOUTS), action="append", help="may be repeated")
    add("--skip", action="append", default=[], metavar="NAME", help="a contender to leave out; may be repeated")
    add("--out", type=Path, metavar="DIR", help="where to write SUITE.json (default: a new folder, bench-DATE-TIME)")
    add("--overwrite", action="store_true", help="replace records that are already in --out")
    add("--show", type=Path, nargs="?", const=SHIPPED, metavar="DIR", help="print earlier records; measure nothing")


def main(args: argparse.Namespace) -> int:
    """Returns 1 if this package gave a wrong result or raised. A missed target is reported, and is not an error."""
    if unknown := [name for name in args.suites if name not in SUITES]:
        raise SystemExit(f"There is no suite {unknown[0]!r}. The suites are {', '.join(SUITES)}.")
    if args.show:
        return _show(args.show, args.suites)
    plan = _plan(args)
    if not torch.cuda.is_available():
        if args.shape or args.dtype or args.layout or args.out:
            raise SystemExit("There is no CUDA GPU here to measure on. `--show` prints the recorded figures.")
        print("There is no CUDA GPU here, so nothing is measured. These figures were recorded earlier.\n")
        return _show(SHIPPED, args.suites)
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise SystemExit("TRITON_INTERPRET=1 is set, and the interpreter's time says nothing about speed. Unset it.")
    plan = _fitting(plan, refuse=bool(args.shape))
    out = _claim(args.out or Path(time.strftime("bench-%Y%m%d-%H%M%S")), list(plan), args.overwrite)
    print(f"Measuring on {torch.cuda.get_device_name()}. Results are saved in {out} as they come.", flush=True)

    from swiglu.bench.run import run

    records = run(plan, out, args.skip)
    if len(records) > 1:
        print(report.targets(records))
    failed = {name for record in records for row in record.rows for name in row.problems}
    return int(any(name == "all" or name.startswith("swiglu") for name in failed))


def _shape(text: str) -> Case:
    if not re.fullmatch(r"[1-9][0-9]{0,11}([xX×][1-9][0-9]{0,11}){1,2}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not TOKENSxWIDTH or TOKENSxHIDDENxWIDTH with positive sizes, such as 4096x14336"
        )
    tokens, *hidden, width = map(int, re.split("[xX×]", text))
    return Case(tokens, sum(hidden), width)


def _plan(args: argparse.Namespace) -> dict[str, list[Case]]:
    """The cases of each suite: the user's shapes or the suite's own, in the user's dtypes and layouts."""
    plan = {}
    for name in args.suites or (("elementwise", "gate_up", "mlp") if args.shape else SUITES):
        suite = SUITES[name]
        cases = [
            dataclasses.replace(case, dtype=dtype, layout=layout)
            for case in filter(suite.accepts, args.shape or suite.cases)
            for dtype, layout in itertools.product(args.dtype or [case.dtype], args.layout or [case.layout])
        ]
        if cases:
            plan[name] = list(dict.fromkeys(cases))
    unused = [case for case in args.shape or () if not any(SUITES[name].accepts(case) for name in plan)]
    if unused or not plan.keys() >= set(args.suites):
        raise SystemExit(
            "The shapes do not fit the suites: elementwise takes TOKENSxWIDTH, and gate_up and mlp take "
            "TOKENSxHIDDENxWIDTH."
        )
    return plan


def _fitting(plan: dict[str, list[Case]], refuse: bool) -> dict[str, list[Case]]:
    free = torch.cuda.mem_get_info()[0]
    for case in dict.fromkeys(case for cases in plan.values() for case in cases if footprint(case) > free):
        why = f"{case} needs about {footprint(case) / 2**30:.1f} GiB to compare, and {free / 2**30:.1f} GiB is free."
        if refuse:
            raise SystemExit(why)
        print(f"Left out: {why}")
    fitting = {name: [case for case in cases if footprint(case) <= free] for name, cases in plan.items()}
    return {name: cases for name, cases in fitting.items() if cases}


def _claim(out: Path, suites: list[str], overwrite: bool) -> Path:
    for path in (out / f"{name}{suffix}" for name in suites for suffix in (".json", ".partial.json")):
        if path.exists() and not overwrite:
            raise SystemExit(f"{path} exists. Choose another --out, or pass --overwrite to replace it.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot make the folder for the results: {error}") from error
    return out


def _show(folder: Path, suites: list[str]) -> int:
    paths = [path for name in suites or SUITES for path in sorted(folder.glob(f"{name}.*json"))]
    if not paths:
        raise SystemExit(f"There are no such records in {folder}.")
    try:
        records = [load(path) for path in paths]
    except RecordError as error:
        raise SystemExit(str(error)) from error
    for record in records:
        print(report.text(record), end="\n\n")
    return 0
