"""Two ranks train, and a reader reads, while the cluster is resharded.

Under `make chaos` the command, the ranks and the shards are killed in every phase of it.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import rowbank as rb
from tests.moving.support import assert_alike, listed, stop_at, tensors
from tests.recovery.job import Job
from tests.servers import addresses

KILLS = int(os.environ.get("ROWBANK_CHAOS_FAULTS", "100"))
SEED = int(os.environ.get("ROWBANK_CHAOS_SEED", "5"))
MOMENTS = ["BEGIN", "Snapshot", "Write", "Alter", "FREEZE", "SEAL", "PREPARE", "SWITCH"]


@contextlib.contextmanager
def reading(cluster):
    """Checks a table that nobody trains, for as long as the block lasts."""
    ids, done, outcome = torch.arange(2000), threading.Event(), []
    rb.Embedding(cluster, "fixed", 2)
    cluster.table("fixed").write(ids, expected := torch.randn(2000, 2))

    def read(reader):
        try:
            bags = rb.Embedding(reader, "fixed", 2)
            while not done.wait(0.02):
                assert torch.equal(bags(ids[::9]), expected[::9])
                assert torch.equal(reader.table("fixed").read(ids[1::9]), expected[1::9])
            outcome.append(None)
        except BaseException as error:
            outcome.append(error)

    with rb.connect(cluster.addresses, cluster.namespace, 240, read_only=True) as reader:
        (thread := threading.Thread(target=read, args=[reader])).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
    assert outcome == [None]


@contextlib.contextmanager
def training(tmp_path, connect, shards):
    """Afterwards the rows must be those of a run that nothing has disturbed."""
    job = Job(tmp_path / "job", addresses(shards), "moved", gentle=True)
    with contextlib.ExitStack() as stack:
        stack.callback(job.kill)
        job.start()
        with reading(connect(addresses(shards))):
            job.advance()
            yield job
            job.advance()
            job.rounds.value = job.progress.value + 5
            job.finish()
        calm = Job(tmp_path / "calm", addresses(shards), "calm", job.progress.value, gentle=True)
        stack.callback(calm.kill)
        calm.start()
        calm.finish()
    found, expected = (connect(addresses(shards), namespace=n) for n in ("moved", "calm"))
    assert found.stats()["tables"]["adam"]["cold_rows"] > 100
    assert_alike(tensors(found), tensors(expected))


@pytest.mark.faults
def test_from_two_shards_to_three_to_one(tmp_path, connect, forked_shards):
    shards = forked_shards(3)
    with training(tmp_path, connect, shards[:2]) as job:
        for new in [shards, shards[2:], shards, shards[1:2]]:
            for _ in range(5):
                job.advance()
            connect(addresses(shards[:2])).reshard(addresses(new))
    assert job.log.count("resumed") == 1


@pytest.mark.long
@pytest.mark.timeout(600 + 20 * KILLS)
def test_kills_in_every_phase(tmp_path, connect, forked_shards, command):
    shards, chance = forked_shards(3, log_size="48KiB"), random.Random(SEED)
    targets = itertools.cycle([shards, shards[2:], shards[:2], shards, shards[:1], shards[1:]])
    kinds = list(itertools.product(MOMENTS, ["command", "rank", "shard"]))
    counts, deck, moves, target = collections.Counter(), [], 0, next(targets)
    with training(tmp_path, connect, shards[:2]) as job:
        while counts.total() < KILLS or target:
            deck = deck or chance.sample(kinds, len(kinds))
            moment, victim = deck[-1] if counts.total() < KILLS else (None, None)
            stopping = functools.partial(stop_at, moment, chance.randint(1, 3))
            arguments = ["reshard", "--shards", listed(shards[:2]), "--to", listed(target)]
            mover = command(*arguments, prepare=stopping)
            if _is_stopped(mover):
                counts[deck.pop()] += 1
                if victim == "command":
                    mover.kill()
                elif victim == "rank":
                    job.check()
                    chance.choice(job.ranks).kill()
                else:
                    (shard := chance.choice(shards)).kill()
                mover.send_signal(signal.SIGCONT)
                time.sleep(chance.uniform(0, 0.3))
                if victim != "command":
                    (job if victim == "rank" else shard).start()
            if mover.wait() != -signal.SIGKILL:
                assert mover.poll() == 0, (tmp_path / "log").read_text()[-3000:]
                moves, target = moves + 1, next(targets) if counts.total() < KILLS else None
            elif chance.random() < 0.25:
                assert command(*arguments[:3], "--abort").wait() == 0
            if chance.random() < 0.7:
                job.advance()
    assert len(kinds) > KILLS or len(counts) == len(kinds)
    print(f"\n{counts.total()} kills of {len(counts)} kinds, in {moves} moves and", end=" ")
    print(f"{job.progress.value} rounds. The rows are within 1e-5 of an undisturbed run's.")


def _is_stopped(process):
    """Wait until it has stopped itself, or has ended."""
    while process.poll() is None:
        with contextlib.suppress(OSError):
            if "\nState:\tT" in Path(f"/proc/{process.pid}/status").read_text():
                return True
        time.sleep(0.002)
    return False
