"""What runs on the pairs while they meet faults: two ranks, a reader and a mirror."""

import sys
import time

import torch

import rowbank as rb
from tests.pairs.support import until
from tests.recovery.forked import CONTEXT, Forked
from tests.recovery.job import PATIENCE, Job

TIMEOUT = 240
_IDS = torch.arange(2000)
_FIXED = torch.stack([_IDS, -_IDS], 1).float()


class _Pace:
    """A job's count of rounds, which the ranks read before each. They rest, unless a fault is due.

    That leaves the servers time to rejoin, and keeps the undisturbed run short.
    """

    def __init__(self):
        self.last, self.hurry_until = CONTEXT.RawValue("q", 2**62), CONTEXT.RawValue("d", 0)

    @property
    def value(self):
        if time.monotonic() > self.hurry_until.value:
            time.sleep(0.08)
        return self.last.value


class Work:
    def __init__(self, folder, addresses, namespace, is_gentle):
        self.namespace, self.mirrored, self.is_gentle = namespace, f"{namespace}-mirror", is_gentle
        self._addresses, self._folder, self._others = addresses, folder / namespace, {}
        self.job = Job(self._folder, addresses, namespace, gentle=is_gentle)
        self.job.rounds = self._pace = _Pace()
        self._reads = CONTEXT.RawValue("q", 0)

    def connect(self, namespace, read_only=True):
        return rb.connect(self._addresses, namespace, TIMEOUT, read_only=read_only)

    def start(self):
        self.job.start()
        with self.connect(f"{self.namespace}-fixed", read_only=False) as cluster:
            rb.Embedding(cluster, "fixed", 2, sharding=rb.sharding.RowWise())
            cluster.table("fixed").write(_IDS, _FIXED)
        until(lambda: self.check() or self.job.progress.value >= 10, PATIENCE)
        mirror = ["mirror", "--shards", ",".join(self._addresses), "--namespace", self.namespace]
        mirror += ["--to-namespace", self.mirrored, "--every", "2s", "--with-state"]
        self._fork("mirror", run_command, None, *mirror)
        until(lambda: self.check() or "mirrored" in self._log("mirror"), PATIENCE)
        names = self.namespace, self.mirrored, f"{self.namespace}-fixed"
        self._fork("reader", _read, self._addresses, names, self.job.progress, self._reads)
        self._wait_for_a_read()

    def hurry(self):
        self._pace.hurry_until.value = time.monotonic() + 0.4

    def check(self):
        self.job.check()
        for name, process in self._others.items():
            assert process.poll() is None, self._log(name)[-5000:]

    def finish(self):
        """End the job. The reader and the mirror go on."""
        self._pace.last.value = self.job.progress.value + 3
        assert [rank.wait(PATIENCE) for rank in self.job.ranks] == [0, 0], self.job.log[-5000:]
        self._wait_for_a_read()

    @property
    def figures(self):
        mirrored = self._log("mirror").count("mirrored")
        return {"rounds": self.job.progress.value, "reads": self._reads.value, "mirrored": mirrored}

    def close(self):
        self.job.kill()
        for process in self._others.values():
            process.kill()
            process.wait()

    def _wait_for_a_read(self):
        before = self._reads.value
        until(lambda: self.check() or self._reads.value > before, PATIENCE)

    def _fork(self, name, *call):
        (self._folder / name).touch()
        self._others[name] = Forked(self._folder / name, *call)

    def _log(self, name):
        return (self._folder / name).read_text()


def run_command(prepare, *arguments):
    from rowbank.cli import main

    if prepare:
        prepare()
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv[1:] = arguments
    main()


def _read(addresses, names, progress, reads):
    """It ends at the first error, wrong row or step that goes back."""
    trained, mirrored, fixed = (rb.connect(addresses, n, TIMEOUT, read_only=True) for n in names)
    tables = [trained.table("sliced"), trained.table("adam"), mirrored.table("sliced")]
    lookup, seen = rb.Embedding(fixed, "fixed", 2), [0] * len(tables)
    while True:
        acknowledged, steps = progress.value, [table.step for table in tables]
        assert min(steps[:2]) >= acknowledged, f"steps {steps}, after round {acknowledged}"
        assert all(new >= old for new, old in zip(steps, seen)), f"steps {steps}, after {seen}"
        assert tables[0].read(_IDS[:50]).isfinite().all()
        assert torch.equal(lookup(_IDS[::9]), _FIXED[::9])
        seen, reads.value = steps, reads.value + 1
        time.sleep(0.1)
