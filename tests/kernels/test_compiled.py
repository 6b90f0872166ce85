"""Reads the code that Triton generates for A100 and H100 GPUs. No GPU is needed."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from rowbank_kernels.layout import Rule


@pytest.fixture(scope="module")
def report(pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_report"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def count(kernel, *prefixes):
    return sum(instruction.startswith(prefixes) for instruction in kernel["instructions"])


@pytest.mark.parametrize("arch", [80, 90])
def test_every_kernel_and_rule_compiles(report, arch):
    names = Counter(kernel["name"] for kernel in report["kernels"] if kernel["arch"] == arch)
    expected = {"copy_kernel": 1, "gather_kernel": 9, "pool_kernel": 9, "update_kernel": len(Rule)}
    assert names == expected | {"catch_up_kernel": 2 * len(Rule)}


def test_rows_move_16_bytes_at_a_time(report):
    for kernel in report["kernels"]:
        # A thread holds 8 values of a tile: two loads of FP32, or one of a 16-bit type.
        fp32 = kernel["kind"][1] == 0
        assert count(kernel, "ld.global.v4.b32") >= kernel["tile_loads"] * (1 + fp32) > 0, kernel
        assert count(kernel, "ld.global.b16", "ld.global.v2") == 0, kernel
        # The one narrow store is a rule's scalar.
        assert count(kernel, "st.global.v4.b32") >= max(1, count(kernel, "st.") - 1), kernel


def test_no_registers_spill(report):
    assert [kernel for kernel in report["kernels"] if kernel["spilled_bytes"]] == []


def test_there_are_no_atomics(report):
    assert [kernel for kernel in report["kernels"] if count(kernel, "atom.", "red.")] == []


def test_division_and_square_roots_are_correctly_rounded(report):
    used = {name for kernel in report["kernels"] for name in kernel["instructions"]}
    assert {name for name in used if name.endswith(".f32")} == {"div.rn.f32", "sqrt.rn.f32"}


def test_prepare_compiles_exactly_what_calls_use(report):
    """The copy; three kernels in both alignments; chunks; two to catch up; and three to score."""
    assert len(report["prepared"]) == 13
    assert set(report["used"]) == set(report["prepared"])
