"""`make chaos`: a two-rank job on two shards meets faults at random, and none changes its result.

ROWBANK_CHAOS_FAULTS is how many, and ROWBANK_CHAOS_SEED chooses them. ROWBANK_TRANSPORT chooses
the transport.
"""

import collections
import contextlib
import os
import random
import signal
import time

import pytest

from tests.proxy import Proxy
from tests.recovery.forked import ForkedServer
from tests.recovery.job import Job
from tests.recovery.workload import assert_same, contents
from tests.servers import addresses, start_all

FAULTS = int(os.environ.get("ROWBANK_CHAOS_FAULTS", "100"))
SEED = int(os.environ.get("ROWBANK_CHAOS_SEED", "5"))


class Chaos:
    """Each fault's method returns whether it found something to hit."""

    def __init__(self, shards, proxies, job):
        self.counts, self.in_recovery = collections.Counter(), 0
        self._shards, self._proxies, self._job = shards, proxies, job
        self._chance = random.Random(SEED)
        self._stopped, self._rank_died = [], False

    def run(self):
        faults = {
            "shard kills": self._kill_shard,
            "rank kills": self._kill_rank,
            "connection cuts": self._cut,
            "shard stops": lambda: self._stop([shard.process for shard in self._shards]),
            "rank stops": lambda: self._stop(self._job.ranks),
        }
        chance, deck = self._chance, []
        self._job.advance()
        while (left := FAULTS - self.counts.total()) > 0:
            time.sleep(chance.uniform(0, 0.2))
            self._job.check()
            for _ in range(min(chance.choice([1, 1, 2, 3]), left)):  # These overlap.
                deck = deck or chance.sample([*faults, "shard kills"], len(faults) + 1)
                kind = deck.pop()
                self.counts[kind] += faults[kind]()
                time.sleep(chance.uniform(0, 0.15))
            self._heal()
            if chance.random() < 0.75:  # Otherwise the next fault meets the recovery from this one.
                self._job.advance()

    def _kill_shard(self):
        shard = self._chance.choice(self._shards)
        self.in_recovery += not shard.port
        # It takes a new port, since any socket could take the old one. The proxy's stays the same.
        shard.port = 0
        shard.process.kill()
        assert shard.process.wait() == -signal.SIGKILL, shard.log[-5000:]
        shard.launch()
        return True

    def _kill_rank(self):
        rank = self._chance.choice(self._job.ranks)
        if not self._rank_died:
            self._job.check()
        alive, self._rank_died = rank.poll() is None, True
        rank.kill()
        rank.wait()
        return alive

    def _cut(self):
        self._job.cuts.value += 1  # The fast path goes around the proxies, so the ranks cut that.
        return self._chance.choice(self._proxies).cut() > 0

    def _stop(self, processes):
        process = self._chance.choice(processes)
        if process in self._stopped or process.poll() is not None:
            return False
        process.send_signal(signal.SIGSTOP)
        self._stopped.append(process)
        time.sleep(self._chance.uniform(0, 0.3))
        return True

    def _heal(self):
        if self._rank_died:  # First, so that the new job may meet a shard that is not back yet.
            self._job.start()
            self._rank_died = False
        while self._stopped:
            self._stopped.pop().send_signal(signal.SIGCONT)
        for shard in self._shards:
            assert shard.port or shard.came_up(), shard.log[-5000:]


@pytest.mark.long
@pytest.mark.sample
@pytest.mark.timeout(600 + 10 * FAULTS)
def test_faults_change_nothing(tmp_path, connect):
    shards = [ForkedServer(tmp_path / str(i), hot_memory="8KiB", log_size="48KiB") for i in (0, 1)]
    with contextlib.ExitStack() as stack:
        for shard in shards:
            stack.callback(shard.kill)
        start_all(shards)
        proxies = [stack.enter_context(contextlib.closing(Proxy(shard))) for shard in shards]
        job = Job(tmp_path / "job", addresses(proxies), "chaos")
        stack.callback(job.kill)
        job.start()
        chaos, started = Chaos(shards, proxies, job), time.monotonic()
        chaos.run()
        job.advance()
        job.rounds.value = job.progress.value + 10
        job.finish()
        seconds, rounds = time.monotonic() - started, job.progress.value
        log = shards[0].log + shards[1].log

        calm = Job(tmp_path / "calm", addresses(shards), "calm", rounds)
        stack.callback(calm.kill)
        calm.start()
        calm.finish()
        found, expected = (
            contents(connect(addresses(shards), namespace=name, read_only=True))
            for name in ("chaos", "calm")
        )
    assert_same(found, expected)
    assert found["adam", "step"] == found["sliced", "step"] == rounds
    assert "rolled back" not in log
    assert "replayed" in log
    assert ("cut a stream" in job.log) == (os.environ.get("ROWBANK_TRANSPORT") != "grpc")
    assert job.log.count("resumed") > 1
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(chaos.counts.items()))
    print(
        f"\n{FAULTS} faults in {2 * rounds} steps and {seconds:.0f} s: {kinds}."
        f"\nShards: {chaos.in_recovery} kills during a restart, {log.count('replayed')} replays,"
        f" {log.count('paused for')} recovery points, {log.count('torn record')} torn records."
        f"\nThe job resumed {job.log.count('resumed') - 1} times,"
        f" {job.log.count('resumed within')} of them between the two steps of a round."
        "\nRows and optimizer state are identical to those of an undisturbed run."
    )
