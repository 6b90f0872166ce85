"""Local folders: their URLs, their locks and their free space."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import rowbank as rb
from rowbank.checkpoint.files import Draft
from tests.checkpoints.support import make_bags, train
from tests.operations.support import eventually


@pytest.fixture(autouse=True)
def trained(cluster):
    train(make_bags(cluster), range(3))


@pytest.mark.parametrize("start", ["file://", "file:", "file://localhost", "FILE://LocalHost"])
def test_a_file_url_names_its_folder(cluster, tmp_path, start):
    folder = tmp_path / "my run é 100%"
    cluster.save(folder.as_uri().replace("file://", start), extra=1)
    assert rb.read_extra(folder) == 1


@pytest.mark.parametrize("url", ["file://host/data", "file://data", "file://", "file:///a%00b"])
def test_a_file_url_that_names_no_local_folder_is_refused(cluster, url):
    with pytest.raises(rb.InvalidInput, match="another host; write file:///|must be the path"):
        cluster.save(url)


def test_a_save_says_that_it_waits_for_a_lock_and_gives_up(cluster, connect, tmp_path, caplog):
    holder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    with pytest.raises(rb.CheckpointError, match="another save has kept it locked for 2 s"):
        connect(cluster.addresses, read_only=True, timeout=2).save(tmp_path)
    assert f"waiting up to 2 s for another save in {tmp_path}" in caplog.text

    with pytest.MonkeyPatch.context() as patch:  # The lock is freed once the wait is logged.
        patch.setattr(caplog.handler, "filters", [lambda record: os.close(holder) or True])
        cluster.save(tmp_path, extra=1)
    assert "waiting up to 60 s" in caplog.text and rb.read_extra(tmp_path) == 1


FORKING = """
import os, signal, sys, time
import rowbank as rb
from rowbank.checkpoint.files import Draft

Draft.write = lambda *_: time.sleep(120)
cluster = rb.connect(sys.argv[1], sys.argv[2])
assert not cluster.save(sys.argv[3], wait=False).done()
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
print(os.getpid(), flush=True)
time.sleep(120)
"""


def test_a_child_of_a_killed_saver_holds_no_lock(cluster, tmp_path, caplog):
    arguments = [",".join(cluster.addresses), cluster.namespace, tmp_path]
    with subprocess.Popen(
        [sys.executable, "-c", FORKING, *arguments], stdout=subprocess.PIPE
    ) as saver:
        child = int(saver.stdout.readline())
        try:
            eventually(lambda: saver.poll() == -signal.SIGKILL)
            cluster.save(tmp_path, extra=1)
        finally:
            os.kill(child, signal.SIGKILL)
    assert "waiting" not in caplog.text and len(list(tmp_path.glob("data-*"))) == 1


def test_saves_may_overlap_on_a_disk_without_locks(cluster, connect, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    other, adopt = connect(cluster.addresses, read_only=True), Draft.adopt
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(Draft, "adopt", lambda *args: other.save(tmp_path) or adopt(*args))
    cluster.save(tmp_path, extra=1)
    assert cluster.load(tmp_path) == 1 and len(list(tmp_path.glob("data-*"))) == 1


def test_an_export_that_cannot_fit_writes_nothing(cluster, tmp_path, monkeypatch):
    cluster.export(tmp_path / "served")
    before, written = sorted(tmp_path.rglob("*")), []
    rb.Embedding(cluster, "huge", 4096, 10**10)(torch.tensor([1])).sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "write", lambda *args: written.append(args) or 1 / 0)
        with pytest.raises(rb.CheckpointError, match=r"needs 149\.\d TiB.*'huge'.*use save"):
            cluster.export(tmp_path / "served")
    assert not written and sorted(tmp_path.rglob("*")) == before
    cluster.export(tmp_path / "served", tables=["items"])
    cluster.save(tmp_path / "saved")


def test_a_save_is_refused_only_if_its_rows_cannot_fit(cluster, tmp_path, monkeypatch):
    def leave(free):
        usage = shutil.disk_usage(tmp_path)._replace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    cluster.save(tmp_path / "base")
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    leave(size)
    cluster.save(tmp_path / "again")
    leave(size // 2)
    with pytest.raises(rb.CheckpointError, match="saving needs .* free"):
        cluster.save(tmp_path / "more", wait=False)
    cluster.save(tmp_path / "more", base=tmp_path / "base")
