"""Runs one of the tests' modules as a program, under compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = "memcheck", "racecheck"


def output_of(tool, module, *arguments, excused=None):
    """Fails if the tool finds anything but races in kernels whose names hold `excused`. With no tool, it only runs.

    Those kernels are watched all the same: with a filter on kernels, racecheck can end in an internal error.
    """
    command = [sys.executable, "-m", module, *arguments]
    if tool:
        if not shutil.which("compute-sanitizer"):
            pytest.skip("needs compute-sanitizer")
        options = ["--tool", tool, "--report-api-errors", "no"]
        options += ["--print-limit", "0"] if excused else ["--error-exitcode", "1"]
        command = ["compute-sanitizer", *options, *command]
    tests = Path(__file__).parents[1]
    path = os.pathsep.join([str(tests), str(tests.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    # Without the caching allocator, each tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-1000:]
    assert not excused or has_only_races_in(excused, result.stdout), result.stdout[:3000]
    return result.stdout


def has_only_races_in(kernel, report):
    """Whether races in this kernel account for every hazard that racecheck's summary counts."""
    summary = re.search(r"RACECHECK SUMMARY: \d+ hazards? displayed \((\d+) errors?, (\d+) warnings?\)", report)
    races = [line for line in report.splitlines() if "Race reported between" in line and kernel in line]
    return summary is not None and sum(map(int, summary.groups())) == len(races)
