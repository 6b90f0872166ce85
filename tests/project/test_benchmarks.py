"""The benchmarks run, at sizes too small to time, and their contenders agree."""

import subprocess
import sys
from pathlib import Path

import pytest


def run(*arguments):
    command = [sys.executable, "-m", *arguments, "--tiny"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.programs
def test_the_gpu_harness():
    report = run("benchmarks.gpu")
    assert report.count("agree with torch's") == 2
    assert "reference, ADAM" in report


@pytest.mark.programs
def test_the_variable_batch_sends_under_a_fifth_of_the_bytes():
    (line,) = (line for line in run("benchmarks", "modes").splitlines() if "bytes against" in line)
    assert line.endswith("| yes |"), line
