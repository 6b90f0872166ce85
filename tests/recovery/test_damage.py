"""A torn last record is dropped. Any other damage is reported by file, and nothing is skipped."""

import json
import os
import re
import shutil

import numpy as np
import pytest

import rowbank as rb
from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_server.recovery.directory import DataDirectory
from rowbank_server.recovery.records import Kind, read_records, write_record
from rowbank_server.settings import Settings
from rowbank_server.shard.handlers import Shard
from rowbank_server.tiers.captures import Capture
from rowbank_server.tiers.entries import CELL, DIRTY, blank_entries
from rowbank_server.tiers.index import Filter, Index
from rowbank_server.tiers.memory import HOST, MemoryTier
from rowbank_server.tiers.pasts import Pasts
from rowbank_server.tiers.stripes import Stripes
from tests.recovery.workload import train
from tests.servers import Server

POINT = "points/0000000001"
POINT_FILES = [f"{POINT}/memory", f"{POINT}/0000000001.rows"]
LOG_FILE = "log/0000000001.log"


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A killed shard's directory, with cold rows, a point and a log after it."""
    server = Server(tmp_path_factory.mktemp("crashed") / "shard", hot_memory="8KiB")
    try:
        with rb.connect(server.start().address) as cluster:
            train(cluster, range(10))
            server.stop()
            server.start()
            train(cluster, range(10, 12))
    finally:
        server.kill()
    return server.data_dir


@pytest.fixture
def folder(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "shard")


def recover(folder):
    """As a starting server does. Returns how many changes the shard has made."""
    directory = DataDirectory(folder)
    try:
        journal = Shard(directory, Settings(folder, hot_bytes=8192), CpuKernels()).journal
        journal.close()
        return journal.state.sequence
    finally:
        directory.close()


def assert_refused(folder, path, problem):
    for _ in range(2):  # A failed start must not tidy the evidence away.
        with pytest.raises(rb.StorageError, match=f"{re.escape(str(path))}.* {problem}"):
            recover(folder)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def test_a_torn_last_record_is_dropped(folder, caplog):
    path = folder / LOG_FILE
    whole, (*_, previous, last) = path.read_bytes(), read_records(path)
    cuts = [previous.end + size for size in (1, 39, 40, 41)] + [last.end - 1]
    # A loss of power can also leave a file at its new length, without its new contents.
    holes = [whole[:cut].ljust(len(whole), b"\0") for cut in (previous.end, previous.end + 50)]
    for torn in [whole[:cut] for cut in cuts] + holes:
        caplog.clear()
        path.write_bytes(torn)
        assert recover(folder) == previous.sequence
        assert f"{len(torn) - previous.end} bytes from the end of {path}" in caplog.text
        assert [record.kind for record in read_records(path)][-2:] == [previous.kind, Kind.BOOT]
    path.write_bytes(whole + bytes(100))
    assert recover(folder) == last.sequence


def test_ids_that_spell_a_header_in_a_left_over_record(folder, tmp_path):
    *_, last = read_records(folder / LOG_FILE)
    with open(tmp_path / "ids", "wb") as file:
        write_record(file.fileno(), Kind.WRITE, last.sequence + 5)
    with open(folder / LOG_FILE, "ab", buffering=0) as file:
        file.write(b"the rest of a record")
        write_record(file.fileno(), Kind.STAGE, 1, (tmp_path / "ids").read_bytes())
    assert recover(folder) == last.sequence


@pytest.mark.parametrize("name", [LOG_FILE, *POINT_FILES])
def test_a_changed_bit_in_any_field_of_any_record(folder, name):
    path = folder / name
    starts = [0, *(record.end for record in read_records(path))][:-2]
    places = [start + 41 for start in starts[::3]] + [starts[:3][-1] + at for at in range(0, 40, 4)]
    for at in places:
        flip(path, at)
        assert_refused(folder, path, "is damaged")
        flip(path, at)
    assert recover(folder) > 0


def test_a_record_cut_out_of_the_log(folder):
    path = folder / LOG_FILE
    data, ends = path.read_bytes(), [record.end for record in read_records(path)]
    path.write_bytes(data[: ends[3]] + data[ends[4] :])
    assert_refused(folder, path, "changes are missing")


def test_a_torn_segment_that_is_not_the_last(folder):
    os.truncate(folder / LOG_FILE, (folder / LOG_FILE).stat().st_size - 1)
    (folder / "log/0000000002.log").touch()
    assert_refused(folder, folder / LOG_FILE, "cut short")


def test_a_record_of_an_unknown_kind(folder):
    *_, last = read_records(folder / LOG_FILE)
    with open(folder / LOG_FILE, "ab") as file:
        write_record(file.fileno(), 99, last.sequence + 1)
    assert_refused(folder, folder / LOG_FILE, "unknown kind 99")


@pytest.mark.parametrize("name", POINT_FILES)
def test_a_point_that_is_cut_short(folder, name):
    path = folder / name
    ends = [0, 10, *(record.end for record in read_records(path))]
    for end in reversed(ends[:-1]):
        os.truncate(path, end)
        assert_refused(folder, path, "cut short")


def test_any_file_of_a_point_missing_or_changed(folder):
    files = [path for path in (folder / POINT).rglob("*") if path.is_file()]
    assert {"memory", "CURRENT"} < {path.name for path in files}
    for path in files:
        data = path.read_bytes()
        path.unlink()
        assert_refused(folder, path, "is missing")
        path.write_bytes(data + b"x" if len(data) < 2 else data[:-1])
        assert_refused(folder, path, "is damaged")
        path.write_bytes(data)
        if data and path.suffix != ".sst":
            flip(path, -1)
            assert_refused(folder, path, "is damaged")
            flip(path, -1)
    assert recover(folder) > 0


@pytest.mark.parametrize(
    ("removed", "named", "problem"),
    [
        ([LOG_FILE], LOG_FILE, "is missing"),
        (["log"], LOG_FILE, "is missing"),
        ([POINT], "log/0000000000.log", "or else recovery point 1 is"),
        (["points", LOG_FILE], "log/0000000000.log", "is missing"),
        (["shard.json"], "shard.json", "is missing"),
    ],
)
def test_missing_parts(folder, removed, named, problem):
    for path in map(folder.joinpath, removed):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert_refused(folder, folder / named, problem)


def test_what_a_crash_leaves_behind_is_cleared_away(folder):
    *_, last = read_records(folder / LOG_FILE)
    litter = [folder / name for name in ("points/draft/x", "points/0000000000/x", "live/x.sst")]
    litter.append(folder / "log/0000000000.log")
    for path in litter:
        path.parent.mkdir(exist_ok=True)
        path.write_text("rubbish")
    assert recover(folder) == last.sequence
    assert not any(path.exists() for path in litter)


def test_a_crash_before_the_first_start_is_complete(tmp_path):
    DataDirectory(tmp_path).close()
    (tmp_path / "shard.json").rename(tmp_path / "shard.tmp")
    assert recover(tmp_path) == 0


@pytest.mark.parametrize(
    "text", ["", "{}", "[]", '{"format": "1"}', '{"format": 1, "identity": 2}']
)
def test_a_damaged_identity(folder, text):
    (folder / "shard.json").write_text(text)
    assert_refused(folder, folder / "shard.json", "is damaged")


def test_a_newer_format_is_refused_untouched(folder):
    (folder / "shard.json").write_text(json.dumps({"format": 99}))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert_refused(folder, folder, "format version 99.*upgrade")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_a_server_exits_with_the_name_of_the_damaged_file(folder):
    flip(folder / LOG_FILE, 200)
    server = Server(folder)
    try:
        server.launch()
        assert not server.came_up()
        assert server.process.wait(60) == 1
    finally:
        server.kill()
    assert f"{folder / LOG_FILE} is damaged" in server.log
    assert "Traceback" not in server.log


def test_a_damaged_block_of_cold_rows_is_reported_whenever_it_is_needed(folder):
    path, _notes = sorted((folder / POINT / "rocks").glob("*.sst"))  # The rows are flushed first.
    good = path.read_bytes()
    for at in range(100, len(good) // 2, 500):
        flip(path, at)
    with pytest.raises(rb.StorageError, match=path.name):  # The log's updates need those rows.
        recover(folder)

    os.truncate(folder / LOG_FILE, 0)
    server = Server(folder)
    try:
        with rb.connect(server.start().address, read_only=True) as cluster:
            for read in (lambda table: table.read(range(400)), lambda table: list(table.scan())):
                with pytest.raises(rb.StorageError, match=path.name):
                    for name in cluster.tables():
                        read(cluster.table(name))
    finally:
        server.kill()


def test_a_point_orders_its_rows_so_that_restoring_them_does_not_crowd_the_index():
    entries, cells = blank_entries(1, np.arange(200_000)), np.zeros(2, CELL)
    entries["flags"], cells["words"] = DIRTY, 4
    budget, restored = 16 << 20, Index()
    tier, stripes = MemoryTier(HOST, HOST.empty(budget // 4), budget, Pasts(cells)), Stripes(budget)
    tier.admit(entries, HOST.empty(4), 0)
    stripes.note(entries)
    capture = Capture([tier], stripes, Filter(np.full(2, -1), 0, DIRTY), None, copies=True)
    while not capture.is_walked:
        ((_, slots),) = capture.walk()
        restored.insert(tier.index.slots[slots])
        assert np.diff(np.flatnonzero(restored.slots["cell"] == 0)).max() < 1000
    assert restored.count == len(entries) and restored.find_entries(entries).min() >= 0
