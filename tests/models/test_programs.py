"""The examples as written, and offloading on two ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(*arguments, shards=None):
    environment = {k: v for k, v in os.environ.items() if k != "ROWBANK_SHARDS"}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    if shards:
        environment["ROWBANK_SHARDS"] = ",".join(shards)
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.programs
@pytest.mark.parametrize(
    ("example", "distributed", "target"),
    # Without learning anything in the tables, the losses stay above 0.6 and 4.8.
    [("dlrm", True, 0.45), ("sequence", False, 2.0)],
)
def test_an_example_learns(example, distributed, target, roomy):
    output = run(*TORCHRUN * distributed, f"examples/{example}.py", shards=roomy[:2] * distributed)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < target < losses[0], output


@pytest.mark.programs
def test_offloading_under_ddp(roomy):
    assert run(*TORCHRUN, "-m", "tests.models.ranks", shards=roomy[:2]).count("agrees") == 2
