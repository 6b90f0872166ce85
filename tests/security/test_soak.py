"""`make soak`: eight clients for five minutes, or for $ROWBANK_SOAK_SECONDS.

Three have namespaces of their own, four share one asynchronously, and one reads that. Two of them
are killed in the middle of a step, over and over, and started again.
"""

import itertools
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rowbank as rb
from rowbank.net.link import Link
from tests.recovery.workload import IDS, open_modules, train
from tests.servers import addresses

SECONDS = float(os.environ.get("ROWBANK_SOAK_SECONDS", "300"))
STEADY = [("a", "sync"), ("b", "sync"), *[("shared", "async")] * 3, ("shared", "read")]
DOOMED = [("c", "sync"), ("shared", "async")]


def die_at(method, count):
    """Die as that call is about to be sent, when other shards may or may not have had theirs."""
    outgoing, calls = Link._outgoing, itertools.count(1)

    def send_or_die(link, name, *arguments):
        if name == method and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return outgoing(link, name, *arguments)

    Link._outgoing = send_or_die


def client(shards, namespace, role, life):
    """Works until its standard input closes, and then prints how many rounds it made."""
    done = 0

    def rounds():
        nonlocal done
        print("started", flush=True)
        while not select.select([sys.stdin], [], [], 0)[0]:
            yield done
            done += 1

    if life:
        die_at(["Stage", "Finish"][life % 2], 40 + life)
    options = {"read_only": True} if role == "read" else {"mode": role}
    with rb.connect(shards, namespace, **options) as cluster:
        if role == "read":
            table = cluster.table("adam")
            for _ in rounds():
                assert table.read(range(IDS)).isfinite().all()
                assert all(rows.isfinite().all() for _, rows in table.scan())
        else:
            train(cluster, rounds(), rank=os.getpid())
    print(done)


def own_memory(server):
    """In MiB. Mapped files are left out, since they are the page cache's."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
def test_soak(servers, connect):
    # With `env` they are not forked, so their memory is all their own.
    pair = servers(2, env={}, hot_memory="64KiB", log_size="2MiB")
    open_modules(connect(addresses(pair), namespace="shared", mode="async"))
    started = []

    def start(namespace, role, life=0):
        arguments = json.dumps([addresses(pair), namespace, role, life])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "tests.security.test_soak", arguments]
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        return started[-1]

    kills, memory = 0, []
    try:
        steady = [start(*kind) for kind in STEADY]
        doomed = [start(*kind, life=1 + at) for at, kind in enumerate(DOOMED)]
        assert all(process.stdout.readline() == "started\n" for process in started)
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            time.sleep(0.25)
            memory.append(list(map(own_memory, pair)))
            assert [process.poll() for process in steady] == [None] * len(steady)
            for at, process in enumerate(doomed):
                if process.poll() is not None:
                    assert process.returncode == -signal.SIGKILL
                    kills += 1
                    doomed[at] = start(*DOOMED[at], life=2 + kills)
        rounds = [int(process.communicate(timeout=120)[0]) for process in steady]
        assert [process.returncode for process in steady] == [0] * len(steady)
    finally:
        for process in started:
            process.kill()
            process.communicate()

    quarter = len(memory) // 4
    early, late = (
        [statistics.median(own) for own in zip(*part)]
        for part in (memory[quarter : 2 * quarter], memory[-quarter:])
    )
    print(f"\n{SECONDS:.0f} s, {kills} clients killed; the others made {rounds} rounds, no errors")
    for before, after in zip(early, late):
        print(f"a shard's memory: {before:.1f} MiB in the second quarter, {after:.1f} in the last")
    assert kills >= len(DOOMED)
    assert min(rounds) > 0
    for namespace, done in zip("ab", rounds):
        assert connect(addresses(pair), namespace=namespace).table("adam").step == done
    assert all(after < 1.05 * before for before, after in zip(early, late))
    assert not any("ERROR" in server.log.upper() for server in pair)


if __name__ == "__main__":
    client(*json.loads(sys.argv[1]))
