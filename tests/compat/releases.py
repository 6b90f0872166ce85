"""The releases that today's code must work with, built from git history."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
WITNESS = Path(__file__).with_name("witness")


@dataclass(frozen=True)
class Release:
    name: str
    commit: str | None  # The working tree has none.
    # The folders that hold its packages. Today's are found through the virtual environment.
    sources: tuple[str, ...] = ()

    def __str__(self):
        return self.name

    @property
    def root(self):
        """The path never changes, since Numba would compile everything again at a new one."""
        return ROOT / ".compat" / self.commit if self.commit else ROOT

    @property
    def environment(self):
        """The variables that make a Python process, and its children, run this release."""
        folders = [WITNESS, *(self.root / source for source in self.sources)]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def build(self):
        if self.root.exists():
            return
        archive = subprocess.run(["git", "archive", self.commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"{self.name} is built from commit {self.commit}, which git cannot find here"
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
                f"a process that should run {self.name} imported {file}"
            )


TODAY = Release("today", None)

# Every test in this folder runs once for each entry. Add one for each new release.
RELEASES = [
    Release(
        "release-1",
        "77614286dca17c3826df23d4377608a2c88faae8",
        ("client", "gpu_kernels", "proto", "server"),
    ),
]
