"""Damaged checkpoints are refused by name, and failed saves and loads lose nothing."""

import argparse
import errno
import os
import random
import re
import shutil
import threading

import pytest
import torch
import xxhash

import rowbank as rb
from rowbank.checkpoint import files, load
from tests.checkpoints.support import (
    assert_same,
    contents,
    everything,
    make_bags,
    manifest,
    reseal,
    train,
)

pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture
def bags(cluster):
    return make_bags(cluster)


@pytest.fixture
def saved(cluster, bags, tmp_path):
    """A checkpoint that the tables have since moved on from."""
    train(bags, range(8))
    cluster.save(tmp_path / "saved", extra={"step": 8})
    train(bags, [8])
    return tmp_path / "saved"


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_bad_file_is_named_and_neither_changes_nor_fences(
    cluster, bags, saved, connect, roomy, tmp_path
):
    before, loader, copy = everything(cluster, tmp_path), connect(roomy[:2]), tmp_path / "copy"
    body = manifest(saved)
    first, second = (copy / part["file"] for part in body["tables"][1]["parts"][:2])
    extra = copy / body["extra"]["file"]

    def exchange():
        first.rename(copy / "aside"), second.rename(first), (copy / "aside").rename(second)

    def reorder():
        edited = manifest(copy)
        parts = edited["tables"][1]["parts"]
        parts[:2] = parts[1::-1]
        reseal(copy, edited)

    for culprit, damage in [
        (second, second.unlink),
        (second, lambda: os.truncate(second, second.stat().st_size - 1)),
        (second, lambda: flip(second, -40)),
        (second, lambda: flip(second, 12)),
        (second, lambda: (second.unlink(), second.mkdir())),
        (first, exchange),
        (first, reorder),
        (extra, extra.unlink),
        (extra, lambda: flip(extra, 100)),
        (copy / "manifest.json", (copy / "manifest.json").unlink),
    ]:
        shutil.copytree(saved, copy)
        damage()
        with pytest.raises(rb.CheckpointError, match=re.escape(str(culprit))):
            loader.load(copy)
        shutil.rmtree(copy)
    assert_same(everything(cluster, tmp_path), before)
    train(bags, [9])


def test_the_first_of_two_bad_files_is_named_though_it_fails_last(cluster, saved, monkeypatch):
    names = [part["file"] for part in manifest(saved)["tables"][1]["parts"][:2]]
    read_part, failed, other_failed = load.read_part, [], threading.Event()

    def read_in_turn(folder, table, part):
        if part.file == names[0]:
            assert other_failed.wait(30)
        try:
            return read_part(folder, table, part)
        except rb.CheckpointError:
            failed.append(part.file)
            other_failed.set()
            raise

    for name in names:
        flip(saved / name, -40)
    monkeypatch.setattr(load, "read_part", read_in_turn)
    for _ in range(20):  # Which thread takes which file varies.
        failed.clear(), other_failed.clear()
        with pytest.raises(rb.CheckpointError, match=re.escape(str(saved / names[0]))):
            cluster.load(saved)
        assert failed == names[::-1]


def test_any_damage_to_a_manifest_is_named(cluster, saved):
    path, rng = saved / "manifest.json", random.Random(1)
    good = path.read_bytes()
    places = [at for at in range(len(good)) if not good[at : at + 1].isspace()]
    damaged = [b"", b"[]", b"null", b"{}", b"\xff\xfe\x00", b"[" * 100_000, good[:-20]]
    for at in rng.sample(places, 150):
        damaged.append(good[:at] + bytes([good[at] ^ 1 << rng.randrange(5)]) + good[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(rb.CheckpointError, match=re.escape(str(path))):
            cluster.load(saved)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda m, t: m.update(version=3), "version 3.*upgrade rowbank"),
        (lambda m, t: m.update(hash_version=2), "hash_version 2.*upgrade rowbank"),
        (lambda m, t: m.update(tables=None), "manifest.json is damaged"),
        (lambda m, t: m.update(id="../other"), "not the id of a save"),
        (lambda m, t: t.update(step=-1), "manifest.json is damaged"),
        (lambda m, t: t.update(slices=[[0, 7]]), "manifest.json is damaged"),
        (lambda m, t: t.update(slices=[]), "manifest.json is damaged"),
        (lambda m, t: t.update(incremental=True), "manifest.json is damaged"),
        (lambda m, t: t["spec"].update(sharding="{}"), "manifest.json is damaged"),
        (lambda m, t: t["parts"][0].update(file="../other"), "not the name of a checkpoint's"),
        (lambda m, t: t["parts"][0].update(rows=1), "part00000.safetensors does not hold 1 rows"),
        (lambda m, t: t.update(step=0), "part00000.safetensors has rows that"),
    ],
)
def test_an_edited_manifest_is_checked(cluster, saved, edit, message):
    body = manifest(saved)
    edit(body, body["tables"][0])
    reseal(saved, body)
    with pytest.raises(rb.CheckpointError, match=message):
        cluster.load(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b'"ids"', b'"idz"'),
        lambda data: data.replace(b'"I32"', b'"F32"'),
        lambda data: data.replace(b'"I32"', b'"X32"'),
    ],
)
def test_a_malformed_part_is_named_despite_its_checksum(cluster, saved, change):
    body = manifest(saved)
    part = body["tables"][0]["parts"][0]
    (saved / part["file"]).write_bytes(data := change((saved / part["file"]).read_bytes()))
    part.update(bytes=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
    reseal(saved, body)
    with pytest.raises(rb.CheckpointError, match=f"{part['file']} does not hold"):
        cluster.load(saved)


def test_a_load_that_fails_half_way_changes_no_table(cluster, bags, saved, tmp_path):
    """A job that has its claim checks each part only as it sends it."""
    before = everything(cluster, tmp_path)
    flip(last := saved / manifest(saved)["tables"][-1]["parts"][-1]["file"], -1)
    with pytest.raises(rb.CheckpointError, match=last.name):
        cluster.load(saved)
    assert_same(everything(cluster, tmp_path), before)
    assert len(cluster._catalog.survey().states) == 2  # No hidden table is left.
    train(bags, [9])


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_save_that_fails_at_any_file_leaves_the_previous(cluster, saved, monkeypatch, failure):
    before, sync = listing(saved), files.sync
    for name in ("extra.pt", "table0000-part00001", "table0001-part00000", "manifest.tmp"):

        def failing(path, name=name):
            if path.name.startswith(name):
                raise failure
            return sync(path)

        monkeypatch.setattr(files, "sync", failing)
        expected = rb.CheckpointError if isinstance(failure, OSError) else KeyboardInterrupt
        with pytest.raises(expected):
            cluster.save(saved, extra={"step": 9})
        assert listing(saved) == before
    assert cluster.load(saved) == {"step": 8}


def test_saving_over_a_checkpoint_removes_only_its_own_files(cluster, saved):
    (old,) = saved.glob("data-*")
    abandoned = shutil.copytree(old, saved / f"data-{'0' * 32}")
    theirs = [saved / "notes.txt", old / "notes.txt", saved / "data-mine" / "extra.pt"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    cluster.save(str(saved))
    assert all(path.read_text() == "mine" for path in theirs)
    assert not abandoned.exists() and list(old.iterdir()) == [old / "notes.txt"]
    assert cluster.load(saved) is None and cluster.table("items").step == 9


def test_places_that_cannot_be_saved_in(cluster, saved, elsewhere, roomy, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "site"}')
    before = listing(tmp_path)
    for path in (tmp_path / "file", tmp_path / "file" / "below", tmp_path / "site"):
        with pytest.raises(rb.CheckpointError, match=re.escape(str(path))):
            cluster.save(path)
        with pytest.raises(rb.CheckpointError, match=re.escape(str(path))):
            cluster.load(path)
    for path in ("", None, 3):
        with pytest.raises(rb.InvalidInput, match="path must be"):
            cluster.save(path)
    with pytest.raises(rb.TableNotFound, match="no tables to save"):
        elsewhere(roomy[:2]).save(saved)
    assert listing(tmp_path) == before


def test_bases_are_protected_and_checked(cluster, bags, saved, tmp_path):
    following, last = tmp_path / "next", tmp_path / "last"
    cluster.save(following, base=saved)
    (tmp_path / "link").symlink_to(saved)
    for path, base in [(saved, saved), (saved, following), (tmp_path / "link", following)]:
        with pytest.raises(rb.CheckpointError, match="own base"):
            cluster.save(path, base=base)
    with pytest.raises(rb.CheckpointError, match="no checkpoint at"):
        cluster.save(last, base=tmp_path / "nowhere")
    cluster.load(following)
    (saved / manifest(saved)["tables"][0]["parts"][0]["file"]).unlink()
    with pytest.raises(rb.CheckpointError, match=r"part00000\.safetensors is missing"):
        cluster.save(last, base=following)
    shutil.rmtree(saved)
    cluster.save(saved)
    with pytest.raises(rb.CheckpointError, match="saved over"):
        cluster.load(following)
    shutil.rmtree(saved)
    with pytest.raises(rb.CheckpointError, match=r"needs its base.*saved/manifest\.json"):
        cluster.load(following)


class Marker:
    """Leaves a folder behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_extra_never_runs_code(cluster, saved, tmp_path):
    before = contents(saved)
    for extra in (argparse.Namespace(lr=1), lambda: 0, Marker(tmp_path / "ran")):
        with pytest.raises(rb.CheckpointError, match="extra could not be read back"):
            cluster.save(saved, extra={"config": extra})
    assert_same(contents(saved), before)

    body = manifest(saved)
    path = saved / body["extra"]["file"]
    torch.save(Marker(tmp_path / "ran"), path)
    data = path.read_bytes()
    body["extra"].update(bytes=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
    reseal(saved, body)
    with pytest.raises(rb.CheckpointError, match=r"extra\.pt cannot be loaded safely"):
        cluster.load(saved)
    assert not (tmp_path / "ran").exists()


def test_a_fenced_job_does_not_save_and_a_reader_does_not_load(cluster, saved, connect, roomy):
    with pytest.raises(rb.AccessDenied, match="read-only"):
        connect(roomy[:2], read_only=True).load(saved)
    train(make_bags(connect(roomy[:2])), [9])
    with pytest.raises(rb.Fenced):
        cluster.save(saved, extra={"step": 9})
    assert manifest(saved)["tables"][0]["step"] == 8


def test_a_load_waits_once_for_a_dead_shard_and_not_once_a_table(
    cluster, servers, connect, tmp_path, monkeypatch
):
    for name in "abc":
        rb.Embedding(cluster, name, 8)
        cluster.table(name).write(range(100), torch.ones(100, 8))
    cluster.save(tmp_path / "saved")
    (server,) = servers(env={})  # A process of its own, which reads ROWBANK_FAULT.
    server.start(fault="before-log:3")  # The claim, the new tables, and then the first rows.
    target = connect(server.address, timeout=3)
    (link,), methods = target._connection.links, []
    call = link.call
    monkeypatch.setattr(link, "call", lambda *args: methods.append(args[0]) or call(*args))
    with pytest.raises(rb.ShardUnavailable, match=server.address):
        target.load(tmp_path / "saved")
    assert "fault fired" in server.log
    assert methods.count("Write") == 1
