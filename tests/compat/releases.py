"""The releases whose stored data and programs today's code must take, built from git history."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
WITNESS = Path(__file__).with_name("witness")
SOURCES = ("client", "gpu_kernels", "proto", "server")


@dataclass(frozen=True)
class Release:
    commit: str | None  # The working tree has none.
    export_types: tuple[str, ...] = ()  # Those in which it can export increments.

    def __str__(self):
        return self.commit[:7] if self.commit else "today"

    @property
    def root(self):
        """The path never changes, since Numba would compile everything again at a new one."""
        return ROOT / ".compat" / self.commit if self.commit else ROOT

    @property
    def environment(self):
        """The variables that make a Python process, and its children, run this release."""
        folders = [WITNESS, *(self.root / source for source in SOURCES)]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def build(self):
        if self.root.exists():
            return
        archive = subprocess.run(["git", "archive", self.commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"git cannot find the release at commit {self.commit} here"
                f" ({archive.stderr.decode().strip()}). In a shallow clone, run"
                " `git fetch --unshallow`. A copy without history cannot run these tests.",
                pytrace=False,
            )
        self.root.parent.mkdir(exist_ok=True)
        # It is renamed once it is whole, so that an interrupted build is never used.
        with tempfile.TemporaryDirectory(dir=self.root.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            subprocess.run(["tar", "-x", "-C", draft], input=archive.stdout, check=True)
            draft.rename(self.root)

    def assert_ran(self, stderr):
        """Check that the process which wrote `stderr` imported this release, and no other."""
        files = [Path(file).resolve() for file in re.findall(r"witness: imported (.*)", stderr)]
        assert files, f"the process imported nothing of rowbank:\n{stderr}"
        for file in files:
            is_old = file.is_relative_to(ROOT / ".compat")
            assert file.is_relative_to(self.root) and is_old == bool(self.commit), (
                f"a process that should run {self} imported {file}"
            )


TODAY = Release(None)

# Add each new release at the end. Stored data is tested for all, and the manual for the latest.
RELEASES = [
    Release("77614286dca17c3826df23d4377608a2c88faae8"),
    Release("fb26b35a93fbdced29db6592eb1bb796095fc113", ("fp32", "int8", "int4")),
]
LATEST = RELEASES[-1]
