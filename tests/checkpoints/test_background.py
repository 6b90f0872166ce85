"""`save(wait=False)`, and reading a snapshot in spans."""

import sys
import threading

import pytest
import torch

import rowbank as rb
from rowbank.checkpoint.files import Draft
from rowbank.tables.snapshot import Snapshot
from tests.checkpoints.support import assert_same, contents, everything, make_bags, train
from tests.operations.support import run


@pytest.fixture
def held(monkeypatch):
    """No file is written until this event is set."""
    event, write = threading.Event(), Draft.write
    monkeypatch.setattr(Draft, "write", lambda *args: event.wait(60) and write(*args))
    event.set()
    yield event
    event.set()


def test_it_saves_the_step_at_which_it_was_called(connect, cramped, tmp_path, small_parts, held):
    cluster, dense = connect(cramped[:2]), torch.zeros(2)
    train(bags := make_bags(cluster), range(5))
    expected = everything(cluster, tmp_path)
    held.clear()
    pending = cluster.save(tmp_path / "first", extra={"dense": dense}, wait=False)
    train(bags, range(5, 9))
    dense += 1
    assert not pending.done() and not (tmp_path / "first/manifest.json").exists()
    held.set()
    cluster.save(tmp_path / "second", base=tmp_path / "first", wait=False)
    expected_later = everything(cluster, tmp_path)
    pending.wait()
    assert_same(contents(tmp_path / "first"), expected)
    assert rb.read_extra(tmp_path / "first")["dense"].sum() == 0
    cluster.save(tmp_path / "third", wait=False)
    cluster.close()
    assert_same(contents(tmp_path / "third"), expected_later)


def test_a_failure_is_never_silent(connect, forked_shards, tmp_path, small_parts, held, caplog):
    (shard,) = forked_shards(1)
    cluster = connect(shard.address)
    with pytest.raises(rb.TableNotFound, match="no tables"):
        cluster.save(tmp_path / "saved", wait=False)
    train(make_bags(cluster), range(20))
    for notice in (lambda pending: pending.wait(), lambda pending: cluster.close()):
        held.clear()
        pending = cluster.save(tmp_path / "saved", wait=False)
        shard.start()
        held.set()
        with pytest.raises(rb.CheckpointError, match="snapshot is gone"):
            notice(pending)
    assert caplog.text.count("in the background has failed") == 2


@pytest.mark.parametrize("hashed", [False, True])
def test_spans_divide_the_rows_about_evenly(cluster, hashed):
    ids = torch.randint(-(2**63), 2**63 - 1, (40_000,)) if hashed else torch.arange(-1, 39_999)
    rb.Embedding(cluster, "t", 1)
    cluster.table("t").write(ids, torch.ones(40_000, 1))
    with Snapshot(cluster._catalog, ["t"]) as snapshot:
        spans = snapshot.spans("t", 8)
        sizes = [sum(len(own.ids) for own in snapshot.blocks("t", span=span)) for span in spans]
    assert sum(sizes) == 40_000 and max(sizes) < 6500 and len(sizes) <= 10


LEAVING = """
import _thread, sys, threading
import rowbank as rb
from rowbank.checkpoint.files import Draft


def refuse(*_):
    raise RuntimeError("can't create new thread at interpreter shutdown")


def end_as_early_python_3_12_does():
    if sys.argv[4] == "False":
        _thread.start_new_thread = threading.Thread.start = refuse
    ending.set()


adopt, ending = Draft.adopt, threading.Event()
Draft.adopt = lambda *args: ending.wait() and adopt(*args)
cluster = rb.connect(sys.argv[1], sys.argv[2])
cluster.save(f"local://{sys.argv[3]}", extra={"step": 3}, wait=False)
threading._register_atexit(end_as_early_python_3_12_does)
"""


@pytest.mark.parametrize("threads_start", [True, False])
def test_a_program_that_ends_finishes_its_save(cluster, tmp_path, threads_start):
    """Python 3.12.0 to 3.12.2 start no thread once the program has ended."""
    train(make_bags(cluster), range(3))
    run(
        sys.executable,
        "-c",
        LEAVING,
        ",".join(cluster.addresses),
        cluster.namespace,
        tmp_path / "a@2",
        str(threads_start),
    )
    assert rb.read_extra(tmp_path / "a@2") == {"step": 3}
