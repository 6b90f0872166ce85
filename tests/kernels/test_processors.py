"""The Numba kernels on processors other than the one that runs the tests."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from rowbank_kernels.cpu import fp16, jit, wire
from rowbank_kernels.layout import RowType

CONVERT = """
import numpy as np
from rowbank_kernels.cpu import fp16, wire
assert not fp16.has_instructions()
halves, floats = np.load("halves.npy"), np.load("floats.npy")
widened, narrowed = np.empty(len(halves), np.float32), np.empty(len(floats), np.uint16)
wire.widen(halves, 1, widened)
wire.narrow(floats, 1, narrowed)
np.savez("converted", widened=widened, narrowed=narrowed)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an extension of x86")
def test_a_processor_without_f16c_converts_to_the_same_bits(tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16)
    # Every FP32 value that is exact in FP16 or halfway between two, and the neighbours of each.
    # The count is no multiple of 16, so the last vector is masked.
    edges = np.arange(1 << 20, dtype=np.uint32) << 12
    floats = np.concatenate([edges, edges + 1, edges[3:] - 1]).view(np.float32)
    np.save(tmp_path / "halves", halves)
    np.save(tmp_path / "floats", floats)
    old = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run(
        [sys.executable, "-c", CONVERT], cwd=tmp_path, env=os.environ | old, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    theirs = np.load(tmp_path / "converted.npz")

    widened, narrowed = np.empty(len(halves), np.float32), np.empty(len(floats), np.uint16)
    wire.widen(halves, RowType.FP16, widened)
    wire.narrow(floats, RowType.FP16, narrowed)
    assert np.array_equal(theirs["widened"].view(np.uint32), widened.view(np.uint32))
    assert np.array_equal(theirs["narrowed"], narrowed)
    # NumPy is a second opinion, except on the bits of a NaN.
    assert np.array_equal(widened, halves.view(np.float16).astype(np.float32), equal_nan=True)
    with np.errstate(all="ignore"):
        assert np.array_equal(narrowed.view(np.float16), floats.astype(np.float16), equal_nan=True)


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "+avx,-avx512f,+f16c", True),
        ("x86_64-unknown-linux-gnu", "+avx,-f16c", False),
        ("x86_64-unknown-linux-gnu", "+f16c,-avx", False),
        ("aarch64-unknown-linux-gnu", "", True),
    ],
)
def test_the_instructions_are_used_where_they_exist(monkeypatch, triple, features, expected):
    monkeypatch.setattr(fp16, "target", lambda: (triple, "generic", features))
    assert fp16.has_instructions() == expected


def test_each_processor_has_a_cache_directory_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    directories = set()
    for name, features in [("one", "+f16c"), ("one", "-f16c"), ("other", "+f16c")]:
        monkeypatch.setattr(jit, "target", lambda found=("x86_64", name, features): found)
        directories.add(jit._cache_directory.__wrapped__(tmp_path, tmp_path))
    assert len(directories - {None}) == 3


def test_a_cached_kernel_follows_a_helper_in_another_folder(tmp_path):
    for folder in ("own", "own/calls", "own/tiers"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / "own/calls/answer.py").write_text(
        "from rowbank_kernels.cpu.jit import kernel\n"
        "from ..tiers.helper import value\n"
        "@kernel\n"
        "def answer(given: int) -> int: return value(given)\n"
    )
    program = "from own.calls.answer import answer as f; print(f(1), len(f.stats.cache_hits))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    found = []
    for factor in (2, 2, 30):
        (tmp_path / "own/tiers/helper.py").write_text(
            "from rowbank_kernels.cpu.jit import inline\n"
            "@inline\n"
            f"def value(given): return given * {factor}\n"
        )
        command = [sys.executable, "-c", program]
        found.append(subprocess.check_output(command, cwd=tmp_path, env=environment).split())
    assert found == [[b"2", b"0"], [b"2", b"1"], [b"30", b"0"]]  # Only the second was cached.
