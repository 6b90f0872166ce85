"""What a new user gets from pip, outside the checkout and with no pins (`make test-install`)."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.operations.support import ROOT, run
from tests.project.test_docs import code_of

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
# Variables that would lead back to the checkout, to its pins, or to the tests' own settings.
HIDDEN = ("PYTHON", "PIP_CONSTRAINT", "ROWBANK_", "NUMBA_", "TRITON_", "PYTEST_")


class Installation:
    """A virtual environment, beside a git repository with the checkout's files."""

    def __init__(self, folder):
        self.folder, self.source, self._bin = folder, folder / "source", folder / "venv/bin"
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith(HIDDEN)}
        self._environment |= {"XDG_CACHE_HOME": str(folder / "cache"), "PIP_NO_CACHE_DIR": "1"}
        listing = run(
            "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
        )
        for name in listing.stdout.split("\0"):
            if (ROOT / name).is_file():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.source / name)
        git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        for command in ("init", "add .", "commit --no-gpg-sign --message=Test"):
            run(*git, *command.split(), cwd=self.source)
        run(sys.executable, "-m", "venv", folder / "venv")

    def run(self, program, *arguments):
        """In an empty folder. Returns its output."""
        done = subprocess.run(
            [self._bin / program, *arguments],
            env=self._environment,
            cwd=tempfile.mkdtemp(dir=self.folder),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, origin):
        """Dependencies stay from one installation to the next, since they take several GB."""
        requirement = f"git+{self.source.as_uri()}"
        if origin == "wheel":
            self.run("pip", "wheel", "--no-deps", "--wheel-dir", self.folder, self.source)
            (requirement,) = self.folder.glob("rowbank-*.whl")
        self.run("pip", "uninstall", "--yes", "rowbank")
        self.run("pip", "install", "--no-compile", requirement)


@pytest.fixture(scope="module")
def installation():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep a folder of its own.
        yield Installation(Path(folder))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, installation):
    installation.install(request.param)
    return installation


def test_it_has_the_newest_torch_that_is_admitted_and_nothing_from_the_checkout(installed):
    code = "import rowbank, torch; print(torch.__version__, rowbank.__file__)"
    version, path = installed.run("python", "-c", code).split()
    major, minor = re.search(
        r'"torch>=.*,<(\d+)\.(\d+)"', (ROOT / "pyproject.toml").read_text()
    ).groups()
    assert version.startswith(f"{major}.{int(minor) - 1}.")
    assert Path(path).is_relative_to(installed.folder / "venv")
    assert "--data-dir" in installed.run("rowbank-server", "--help")


def test_the_example_of_the_readme_runs(installed):
    check = "import os; print(*os.listdir('checkpoint'))"
    assert "manifest.json" in installed.run(
        "python", "-c", f"{code_of(ROOT / 'README.md')}\n{check}"
    )


def test_the_demo_learns(installed):
    output = installed.run("rowbank", "demo", "--epochs=1")
    assert float(re.search(r"held-out AUC (\d\.\d+)", output)[1]) > 0.75


def test_the_private_names_of_that_torch_mean_what_they_did(installation):
    installation.install("wheel")
    installation.run("pip", "install", "pytest", "pytest-timeout")
    tests = installation.source / "tests/training/test_torch_private.py"
    assert " passed" in installation.run("pytest", "-q", tests)
