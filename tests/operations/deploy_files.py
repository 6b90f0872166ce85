"""Reading the files under deploy/."""

import json
import os
import re
import shlex

import yaml

from tests.operations.support import ROOT, run

COMPOSE = ("docker-compose", "--file", ROOT / "deploy/compose.yaml")
PROMETHEUS = ROOT / "deploy/monitoring/prometheus.yaml"


def compose(*options, **variables):
    """The project as Compose understands it."""
    environment = {"PATH": os.environ["PATH"], **variables}
    done = run(*COMPOSE, *options, "config", "--format=json", env=environment)
    assert not done.stderr
    return json.loads(done.stdout)


def stateful_set():
    return yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())


def final_stage():
    """The arguments of each instruction of the Dockerfile's last stage."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M)
    stage = re.split(r"^FROM .*\n", text, flags=re.M)[-1]
    return dict(line.split(None, 1) for line in stage.splitlines() if line)


def image_environment():
    return dict(word.split("=", 1) for word in shlex.split(final_stage()["ENV"]))
