"""A two-rank job, a reader and a mirror on two pairs meet faults, and none changes what they see.

ROWBANK_CHAOS_FAULTS is how many `make chaos` makes, and ROWBANK_CHAOS_SEED chooses them.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pairs.faults import KINDS, PARTITIONS, RESHARD
from tests.pairs.hosts import ALONE, can_make_hosts

FAULTS = int(os.environ.get("ROWBANK_CHAOS_FAULTS", "300"))
SEED = int(os.environ.get("ROWBANK_CHAOS_SEED", "5"))
NO_HOSTS = "this machine does not permit network namespaces, so no partition can be made"


def run(folder, count, has_hosts):
    """The program checks the rows, the reader, the mirror and the checkpoints, as it goes."""
    command = [sys.executable, "-m", "tests.pairs.chaos", folder, str(count), str(SEED)]
    command = [*ALONE, *command, "hosts"] if has_hosts else [*command, "loopback"]
    with open(folder / "output", "w") as output:
        root = Path(__file__).parents[2]
        program = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stderr=output)
    with program.stdin:  # Closing it ends the program, and all that it has started.
        program.wait()
    logs = [path.read_text()[-8000:] for path in (*folder.glob("faults.log"), folder / "output")]
    assert program.returncode == 0, "\n".join(logs)
    return json.loads((folder / "report.json").read_text())


def check(report, count, kinds):
    counts, failovers = report["counts"], report["failovers"]
    assert sum(counts.values()) == count
    assert counts.keys() <= set(kinds) and len(counts) == min(count, len(kinds))
    deposing = {"primary lost", "primary frozen", "two-way partition", "fault in a save", RESHARD}
    assert all(failovers[kind] for kind in deposing & counts.keys()), failovers
    assert report["fetches"] >= counts.get("primary lost", 0) + counts.get("standby lost", 0)
    assert report["checkpoints"] == counts.get("fault in a save", 0)
    assert report["reshards"] == counts.get(RESHARD, 0)
    for phase in report["phases"].values():
        assert phase["reads"] > phase["faults"] and phase["mirrored"] > 1


@pytest.mark.pairs
@pytest.mark.timeout(600)
def test_each_kind_of_fault_once(tmp_path):
    if not can_make_hosts():
        pytest.skip(NO_HOSTS)
    check(run(tmp_path, len(KINDS), has_hosts=True), len(KINDS), KINDS)


@pytest.mark.pairs
@pytest.mark.timeout(600)
def test_each_kind_but_partitions_once(tmp_path):
    if can_make_hosts():
        pytest.skip("the test with partitions covers these")
    kinds = [kind for kind in KINDS if kind not in PARTITIONS]
    check(run(tmp_path, len(kinds), has_hosts=False), len(kinds), kinds)


@pytest.mark.long
@pytest.mark.timeout(600 + 20 * FAULTS)
def test_faults_change_nothing(tmp_path):
    if not can_make_hosts():
        pytest.skip(NO_HOSTS)
    check(report := run(tmp_path, FAULTS, has_hosts=True), FAULTS, KINDS)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(report["counts"].items()))
    print(f"\n{FAULTS} faults: {kinds}.")
    print(f"{sum(report['failovers'].values())} failovers, and {report['fetches']} points fetched.")
    likeness = {"exact": "identical to", "moved": "within 1e-5 of"}
    for name, phase in report["phases"].items():
        print(
            f"{phase['faults']} faults in {2 * phase['rounds']} steps, {phase['reads']} reads and"
            f" {phase['seconds']:.0f} s: the rows, the mirror's and the checkpoints' are"
            f" {likeness[name]} an undisturbed run's."
        )
