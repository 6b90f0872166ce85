"""A shard on a small file system of the test's own, which really fills up."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rowbank as rb
from tests.recovery.workload import assert_same, contents
from tests.servers import Server
from tests.tiers.test_limits_on_rows import eventually

ALONE = ["unshare", "--map-root-user", "--mount"]
SIZE = 96 << 20


def main(folder, filler):
    """Runs in a mount namespace. The disk is filled by the shard itself, or by another program."""
    disk = folder / "disk"
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "small", disk], check=True)
    server = Server(disk / "shard", hot_memory="1MiB", log_size="4MiB")
    server.log_path = folder / "shard.log"
    try:
        with rb.connect(server.start().address, timeout=60) as cluster:
            rb.Embedding(cluster, "big", 256), rb.Embedding(cluster, "kept", 4)
            cluster.table("kept").write(range(100), torch.randn(100, 4))
            big, batches = cluster.table("big"), torch.arange(200_000).split(500)
            for ids in batches[:40]:
                big.write(ids, torch.randn(500, 256))
            if filler == "another":
                eventually((server.data_dir / "ballast").exists)
                with open(disk / "filler", "wb", 0) as file, pytest.raises(OSError) as full:
                    while True:
                        file.write(bytes(4096))
                assert full.value.errno == errno.ENOSPC
            with pytest.raises(rb.StorageError, match="full|space"):
                for ids in batches[40:]:
                    big.write(ids, torch.randn(500, 256))
            expected = contents(cluster)
            cluster.save(folder / "elsewhere")
            cluster.drop_table("big")
            eventually(lambda: shutil.disk_usage(disk).free > 15 << 20)
            rb.Embedding(cluster, "new", 4)
            cluster.table("new").write([1], torch.ones(1, 4))
            server.start()
            assert len(cluster.table("new")) == 1
            kept = {key: value for key, value in expected.items() if key[0] == "kept"}
            assert_same(contents(cluster, ["kept"]), kept)
        with rb.local_cluster(1, device="cpu") as other:
            other.load(folder / "elsewhere")
            assert_same(contents(other), expected)
    finally:
        server.kill()


@pytest.mark.parametrize("filler", ["the shard", "another"])
def test_a_full_disk_allows_saving_elsewhere_and_a_drop_frees_room(tmp_path, filler):
    (tmp_path / "disk").mkdir()
    trial = [*ALONE, "mount", "-t", "tmpfs", "small", tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.call(trial):
        pytest.skip("this machine does not permit mount namespaces")
    command = [*ALONE, sys.executable, "-m", "tests.recovery.test_full_disk", tmp_path, filler]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + (tmp_path / "shard.log").read_text()[-3000:]


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
