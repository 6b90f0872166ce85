"""A job of two ranks in processes of their own, which a test can kill and start again."""

import time

from tests.recovery.forked import CONTEXT, Forked
from tests.recovery.workload import train_as_rank

PATIENCE = 200  # Seconds without a finished round, after which the job counts as hung.


class Job:
    """Two ranks. When one has died, both are started again, as torchrun does."""

    def __init__(self, folder, addresses, namespace, rounds=2**62, gentle=False):
        folder.mkdir()
        self._folder, self._where = folder, (addresses, namespace)
        self.progress, self.rounds = CONTEXT.RawValue("q", 0), CONTEXT.RawValue("q", rounds)
        self.cuts = CONTEXT.RawValue("q", 0)
        self.ranks, self._starts, self._gentle = [], 0, gentle

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def start(self):
        self.kill()
        self._starts += 1
        store = self._folder / f"store{self._starts}"
        shared = (store, *self._where, self.progress, self.rounds, self.cuts, self._gentle)
        self.ranks = [Forked(self._folder / "log", train_as_rank, r, *shared) for r in range(2)]

    def check(self):
        assert not any(rank.poll() for rank in self.ranks), self.log[-5000:]

    def advance(self):
        """Wait for one more round."""
        before, deadline = self.progress.value, time.monotonic() + PATIENCE
        while self.progress.value == before:
            self.check()
            assert time.monotonic() < deadline, f"the job hangs\n{self.log[-5000:]}"
            time.sleep(0.005)

    def finish(self):
        while self.progress.value < self.rounds.value:
            self.advance()
        assert [rank.wait(PATIENCE) for rank in self.ranks] == [0, 0], self.log[-5000:]

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.wait()
