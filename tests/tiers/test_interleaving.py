"""Work that runs in slices gives the state of its own moment, whatever happens between them.

The shard is in this process, so that a seed decides every interleaving. A dictionary is the oracle.
"""

import collections
import itertools
import shutil

import numpy as np
import pytest

from rowbank_proto.framing import unpack
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.calls import snapshots
from rowbank_server.recovery import drafts
from rowbank_server.shard import sweeps
from rowbank_server.tiers import captures, change_lists
from tests.direct import Direct, finished

IDS, PERIOD = 600, 12


class Run:
    """Changes a table and its oracle alike. The methods that yield are the work under test."""

    def __init__(self, folder, seed, expiring):
        self.random, self.folder = np.random.default_rng(seed), folder
        self.seen, self.numbers = collections.Counter(), itertools.count(1)
        self.wire, self.expiring = Direct(folder / "shard", 12 << 10, 12 << 10), expiring
        self.wire.claim()
        self.turn = 0
        self.replace()

    def replace(self):
        period = PERIOD * self.expiring
        spec = {"name": "t", "init": {}, "expire_after_steps": period}
        self.table = self.wire.table(next(self.numbers), rule="SGD", **spec)
        self.wire.create(self.table)
        self.rows, self.step, self.bases = {}, 0, []

    def ids(self):
        """Mostly from a range that drifts, so that some rows stay in memory unchanged."""
        start = self.random.integers(IDS) if self.random.random() < 0.2 else self.turn % IDS
        return np.unique(start + self.random.integers(120, size=self.random.integers(1, 60))) % IDS

    def alive(self, rows, step):
        return {k: row for k, row in rows.items() if not self.expiring or row[1] > step - PERIOD}

    def train(self):
        ids = self.ids()
        self.wire.call("Stage", *self.wire.stage(self.table, ids, self.turn))
        self.wire.call("Finish", self.wire.finish(self.turn))
        self.turn, self.step = self.turn + 1, self.step + 1
        for row_id in ids.tolist():
            value = self.rows.get(row_id, [np.float32(0)])[0] - np.float32(0.1)
            self.rows[row_id] = (value, self.step)
        self.rows = self.alive(self.rows, self.step)

    def write(self):
        ids, number = self.ids(), next(self.numbers)
        self.wire.call("Write", *self.wire.write(self.table, ids, number, number=number))
        self.rows |= dict.fromkeys(ids.tolist(), (np.float32(number), self.step))

    def delete(self):
        ids = self.ids()
        request, _ = self.wire.write(self.table, ids, 0, number=next(self.numbers))
        request.delete = True
        self.wire.call("Write", request, [ids])
        self.rows = {k: row for k, row in self.rows.items() if k not in ids}

    def sweep(self):
        self.wire.journal.settle()
        self.wire.shard.upkeep.sweeper.work()

    def look_up(self):
        ids, table = self.ids(), self.table
        request, arrays = self.wire.lookup(table, ids)
        request.training = self.random.random() < 0.5
        try:
            reply = yield from self.wire.begin("Lookup", request, arrays)
        except Exception as error:
            assert table is not self.table and "replaced" in str(error)
            return
        values = unpack(*reply, np.float32, np.int32, np.uint8)[0][::4]
        assert values.tolist() == [self.rows.get(k, [0])[0] for k in ids.tolist()]

    def count(self):
        expected, table = len(self.rows), self.table
        request = pb.StatsRequest(header=self.wire.header, sweep=[table.generation])
        try:
            (found,) = (yield from self.wire.begin("Stats", request))[0].tables
        except Exception as error:
            assert table is not self.table and "replaced" in str(error)
            return
        assert found.hot_rows + found.warm_rows + found.cold_rows == expected
        self.seen["counts that met changes"] += expected != len(self.rows)

    def save(self):
        name, table, rows, step = str(next(self.numbers)), self.table, dict(self.rows), self.step
        since, base = None, {}
        if self.bases and self.random.random() < 0.7:
            since, base = self.bases[-min(self.random.geometric(0.12), len(self.bases))]
        listing = self.wire.snapshot(name, table, since)
        self.bases.append((listing.position, rows))
        found = yield from self.wire.scan(name, table)
        snapshot = self.wire.shard.readers.find("default", name)
        self.seen["saves that kept old rows"] += snapshot._kept.count > 0
        if listing.incomplete:
            self.seen["incomplete increments"] += 1
        else:
            assert self.alive({k: row for k, row in (base | found).items() if row}, step) == rows
            scans = snapshot._cells[table.generation].scans
            self.seen[f"increments by {'scan' if scans else 'list'}"] += since is not None
        self.wire.call("Release", pb.SnapshotRequest(header=self.wire.header, name=name))

    def point(self):
        """Starts from the point alone, with other budgets, and then from it and the log."""
        journal, then, turn = self.wire.journal, (self.table, dict(self.rows)), self.turn
        journal.take_point()
        while journal.advance_point():
            yield
            journal.settle()
        journal.has_changes()  # This waits for the point.
        self.seen["points that met changes"] += turn != self.turn
        self.seen["points in layers"] += len(journal._layers) > 2
        for (table, rows), logged in ((then, False), ((self.table, self.rows), True)):
            copy = self.folder / "copy"
            shutil.copytree(self.folder / "shard", copy, ignore=shutil.ignore_patterns("live"))
            for path in () if logged else (copy / "log").iterdir():
                path.write_bytes(b"")
            wire = Direct(copy, *self.random.choice([0, 4 << 10, 64 << 10], 2).tolist())
            wire.snapshot("s", table)
            assert finished(wire.scan("s", table)) == rows
            (found,) = wire.call(
                "Stats", pb.StatsRequest(header=wire.header, sweep=[table.generation])
            ).tables
            assert found.hot_rows + found.warm_rows + found.cold_rows == len(rows)
            wire.close()
            shutil.rmtree(copy)


@pytest.mark.parametrize("expiring", [False, True])
def test_slices_of_every_kind_between_changes_of_every_kind(tmp_path, monkeypatch, expiring):
    for module, settings in {
        captures: {"_MOST_STRIPES": 2},
        drafts: {"_SLICE_SECONDS": -1, "_QUEUED": 10**6, "_SLACK": 4},
        snapshots: {"_WALKS": 2},
        sweeps: {"_SLOTS": 256, "_PAGE": 64, "_LEAST_MARKS": 200, "_REST": 0},
        change_lists: {"_LEAST": 150, "_MOST_RECENT": 1000},
    }.items():
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)
    run, running = Run(tmp_path, int(expiring), expiring), {}
    for turn in range(1, 1000):
        changes = [run.train, run.write, run.delete, run.sweep]
        run.random.choice(changes, p=[0.4, 0.15, 0.1, 0.35])()
        if turn % 400 == 0:
            run.replace()
        for slot, work in enumerate(
            [run.look_up, run.look_up, run.count, run.save, run.save, run.point]
        ):
            if slot not in running and run.random.random() < (0.1 if work == run.point else 0.5):
                running[slot] = work()
            for _ in range(run.random.integers(4)):
                run.wire.journal.settle()
                if slot in running and next(running[slot], "done") == "done":
                    del running[slot]
    run.wire.close()
    wanted = {"saves that kept old rows", "increments by list", "increments by scan"}
    wanted |= {"points that met changes", "points in layers"}
    wanted |= {"counts that met changes" if expiring else "incomplete increments"}
    assert wanted <= set(+run.seen), run.seen
