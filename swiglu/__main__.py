"""`python -m swiglu doctor` and `python -m swiglu bench`."""

import argparse
import sys

# Do not import torch here: pickle would find it in this module first, which changes torch.compile's cache keys, and
# the benchmark would miss everything that its worker processes had compiled ahead.
from swiglu import doctor


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m swiglu")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what runs on this machine, and check that it gives right answers")
    bench = commands.add_parser("bench", help="check and time the kernels beside their peers")
    if (sys.argv[1:] if argv is None else argv)[:1] != ["bench"]:
        parser.parse_args(argv)
        return doctor.main()

    from swiglu.bench import cli  # Only this command loads the benchmark, so the doctor works whatever its state.

    cli.add_arguments(bench)
    return cli.main(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
