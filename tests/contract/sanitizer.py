"""Runs one of the tests' modules as a program, under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = "memcheck", "racecheck"


def output_of(tool, module, *arguments, unwatched=None):
    """Fails if the tool finds anything, but in kernels whose names hold `unwatched`. With no tool, it only runs."""
    command = [sys.executable, "-m", module, *arguments]
    if tool:
        if not shutil.which("compute-sanitizer"):
            pytest.skip("needs compute-sanitizer")
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        options += ["--kernel-name-exclude", f"kns={unwatched}"] if unwatched else []
        command = ["compute-sanitizer", *options, *command]
    tests = Path(__file__).parents[1]
    path = os.pathsep.join([str(tests), str(tests.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    # Without the caching allocator, each tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-1000:]
    return result.stdout
