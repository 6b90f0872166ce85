"""What goes into RocksDB's files, and reading them in order."""

import numpy as np
import pytest

from rowbank_server.tiers import change_lists
from rowbank_server.tiers.cold_pages import ColdPages
from rowbank_server.tiers.entries import LAST_ID
from tests.direct import Direct, finished


@pytest.fixture
def shard(tmp_path):
    """Its table has 3,000 rows, nearly all cold, which were written in the order of their ids."""
    shard = Direct(tmp_path, 8192, 0)
    shard.claim()
    shard.record = shard.table(1, rule="SGD")
    shard.create(shard.record)
    shard.cold = shard.journal.state.store.cold
    for number in range(3):
        write(shard, range(1000 * number, 1000 * number + 1000), number)
    yield shard
    shard.close()


def write(shard, ids, number):
    shard.call("Write", *shard.write(shard.record, ids, number, number=number))
    shard.cold.drain()


def kinds_of_files(shard):
    """For each file, whether its first key and its last are those of a change list."""
    files = shard.cold.rocks._db.live_files()
    return {(file["start_key"][0] > 127, file["end_key"][0] > 127) for file in files}


def test_rows_and_notes_never_share_a_new_file(shard):
    shard.cold.rocks.flush()
    assert kinds_of_files(shard) == {(False, False)}
    write(shard, range(3000, 4000), 3)
    shard.journal.take_point(wait=True)
    assert kinds_of_files(shard) == {(False, False), (True, True)}


@pytest.mark.parametrize("stored", ["never", "by a point", "when too many", "meanwhile"])
def test_changes_are_listed_wherever_their_notes_are(shard, monkeypatch, stored):
    since = shard.listing().position
    if stored == "when too many":
        monkeypatch.setattr(change_lists, "_MOST_RECENT", 0)
    write(shard, range(500, 600), 3)
    if stored == "by a point":
        shard.journal.take_point(wait=True)
    write(shard, range(2000, 2100), 4)
    notes = len(shard.cold.lists.recent())
    assert notes > 1 if stored in ("never", "meanwhile") else notes == 1
    shard.snapshot("s", shard.record, since)
    if stored == "meanwhile":
        shard.journal.take_point(wait=True)
    before = shard.cold.rocks.scanned
    assert list(finished(shard.scan("s", shard.record))) == [*range(500, 600), *range(2000, 2100)]
    assert 0 < shard.cold.rocks.scanned - before <= 200


def test_a_page_that_was_read_ahead_is_the_page_that_is_asked_for(shard):
    rocks, rng, first, served = shard.cold.rocks, np.random.default_rng(0), 0, 0
    pages, cell = ColdPages(rocks.cursor()), (shard.record.generation, 4)
    for _ in range(200):
        last = LAST_ID if rng.random() < 0.8 else first + int(rng.integers(40))
        limit, before = 30 if rng.random() < 0.9 else 7, rocks.scanned
        entries, records = pages.read(*cell, first, last, limit)
        served += len(entries) > 0 and rocks.scanned == before
        expected = rocks.cursor().page(*cell, first, last, limit)
        assert entries.tolist() == expected[0].tolist() and np.array_equal(records, expected[1])
        pages.read_ahead()
        goes_on = len(entries) and rng.random() < 0.9
        first = int(entries["id"][-1]) + 1 if goes_on else int(rng.integers(3000))
    assert served > 40


def test_a_shard_reads_ahead_for_a_steady_scan(shard):
    shard.snapshot("s", shard.record)
    scan, ahead = shard.scan("s", shard.record), 0
    try:
        while True:
            next(scan)
            before = shard.cold.rocks.scanned
            shard.shard.do_urgent()
            ahead += shard.cold.rocks.scanned - before
    except StopIteration as end:
        assert {row_id: row[0] for row_id, row in end.value.items()} == {
            row_id: row_id // 1000 for row_id in range(3000)
        }
    assert 2000 < ahead < 3000
