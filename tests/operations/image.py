"""What deploy/Dockerfile would build, as far as that can be had without a container engine."""

import json
import re
import shlex
import shutil
import site
import sys
from pathlib import Path

from tests.operations.support import ROOT, run

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
PACKAGES = ("rowbank", "rowbank_kernels", "rowbank_proto", "rowbank_server")


def final_stage():
    """The arguments of each instruction of the Dockerfile's last stage."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M)
    stage = re.split(r"^FROM .*\n", text, flags=re.M)[-1]
    return dict(line.split(None, 1) for line in stage.splitlines() if line)


def image_environment():
    return dict(word.split("=", 1) for word in shlex.split(final_stage()["ENV"]))


def image_health_check():
    return json.loads(final_stage()["HEALTHCHECK"].partition("CMD")[2])


def copy_build_context(target):
    """Only what .dockerignore lets through."""
    target.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, target)
    return target


def install(requirement, venv):
    """Into a new environment that borrows this one's dependencies. Returns its `bin`."""
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", python, "install", "--no-deps", requirement)
    (packages,) = venv.glob("lib/python*/site-packages")
    # Python does not read the .pth files of such a folder, so the checkout stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = f"import importlib.util as u\nfor p in {PACKAGES}: print(u.find_spec(p).origin)"
    origins = run(python, "-c", where, cwd=venv).stdout.splitlines()
    assert [Path(origin) for origin in origins] == [packages / p / "__init__.py" for p in PACKAGES]
    return venv / "bin"
