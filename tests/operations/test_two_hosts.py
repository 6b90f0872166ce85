"""Training across two network namespaces, which the test makes itself and joins by a cable."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rowbank as rb
from tests.training.pushes import counter, push, value

ALONE = ["unshare", "--map-root-user", "--net"]
CABLE = "ip link add name near type veth peer name far"


def main(folder):
    """Runs in the trainer's namespace. The shard waits in its own until it has the cable's end."""
    far = "echo; read go; ip addr add 192.0.2.2/30 dev far; ip link set far up; exec $0 $@"
    flags = [f"--data-dir={folder}", "--listen=192.0.2.2:7400", "--token=hush", "--device=cpu"]
    command = ["unshare", "--net", "sh", "-c", far, sys.executable, "-m", "rowbank_server", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shard:
        try:
            shard.stdout.readline()
            near = "ip addr add 192.0.2.1/30 dev near; ip link set near up"
            subprocess.run(["sh", "-ec", f"{CABLE} netns {shard.pid}; {near}"], check=True)
            shard.stdin.close()
            with rb.connect("192.0.2.2:7400", token="hush", transport="auto") as cluster:
                push(counter(cluster), 3)
                print(cluster.stats()["shards"][0]["transport"], value(cluster))
            with pytest.raises(rb.Error, match="not on this host"):
                rb.connect("192.0.2.2:7400", token="hush", transport="shm")
        finally:
            shard.kill()


def test_a_shard_on_another_host_is_reached_by_tcp(tmp_path):
    if not all(map(shutil.which, ["unshare", "ip"])) or subprocess.call([*ALONE, *CABLE.split()]):
        pytest.skip("this machine does not permit network namespaces")
    command = [*ALONE, sys.executable, "-m", "tests.operations.test_two_hosts", tmp_path / "shard"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "tcp 3.0\n"), done.stderr


if __name__ == "__main__":
    main(sys.argv[1])
