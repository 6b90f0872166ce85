"""A job that its launcher restarts ends just as one that was never disturbed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.models.test_programs import ROOT, TORCHRUN, run

# Everything in the namespace ends with its first process, so Ray can leave nothing behind.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ALONE += ["sh", "-ec", 'ip link set lo up; "$@"', "sh"]


@pytest.fixture
def folders(tmp_path, namespace):
    """For the undisturbed job, and for the one that is killed."""
    made = [tmp_path / f"{namespace}-{name}" for name in ("calm", "killed")]
    for folder in made:
        folder.mkdir()
    return made


def events_in(folder):
    return list(map(json.loads, (folder / "events").read_text().splitlines()))


def assert_restarts_left_no_trace(calm, killed):
    assert events_in(calm) == [{"tables": 0, "dense": 0}]
    assert events_in(killed) == [
        {"tables": 0, "dense": 0},
        {"killed": 1, "tables": 3},
        {"tables": 3, "dense": 0},  # There was no checkpoint yet.
        {"killed": 0, "tables": 7},
        {"tables": 7, "dense": 4},
    ]
    results = (torch.load(folder / "result.pt") for folder in (killed, calm))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.models
def test_torchrun(cramped, folders, monkeypatch):
    # Otherwise gloo finds the dead ranks' addresses in torchrun's store.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    for folder, kind in zip(folders, ("calm", "killed")):
        job = ("--max-restarts=2", "-m", "tests.public.restart_job", folder, kind)
        run(*TORCHRUN, *job, shards=cramped[:2])
    assert_restarts_left_no_trace(*folders)


@pytest.mark.ray
def test_ray_train(folders):
    if not all(map(shutil.which, ["unshare", "ip"])) or subprocess.call([*ALONE, "true"]):
        pytest.skip("this machine does not permit network namespaces")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then looks for no address but loopback.
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(ROOT),
    }
    command = [*ALONE, sys.executable, "-m", "tests.public.restart_ray_job", *folders]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert_restarts_left_no_trace(*folders)
