"""`make chaos`: 100 kills at random times, some of them while a server is starting again."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.recovery.workload import assert_same, contents, train
from tests.servers import addresses

KILLS = 100


def kill_at_random(pair):
    """Returns how many of the kills were aimed at a server's start."""
    chance, kills, early, startup = random.Random(5), 0, 0, 0.0

    def restart(server):
        server.process.kill()
        assert server.process.wait() == -signal.SIGKILL, server.log
        server.launch()

    while kills < KILLS:
        time.sleep(chance.uniform(0, 0.8))
        victims = chance.sample(pair, min(chance.choice([1, 1, 1, 2]), KILLS - kills))
        for server in victims:
            restart(server)
        kills += len(victims)
        if startup and kills < KILLS and chance.random() < 0.25:
            time.sleep(chance.uniform(0.7, 1) * startup)  # Recovery is the last part of a start.
            restart(victims[0])
            kills, early = kills + 1, early + 1
        launched = time.monotonic()
        for server in victims:
            assert server.came_up(), server.log
        startup = time.monotonic() - launched
    return early


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_hundred_kills_change_nothing(servers, connect, namespace):
    pair, done = servers(2, hot_memory="8KiB", log_size="48KiB"), 0
    cluster = connect(addresses(pair), timeout=240)

    def rounds():
        nonlocal done
        while not killing.done():
            yield done
            done += 1

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_at_random, pair)
        train(cluster, rounds())
        early = killing.result()
    log = pair[0].log + pair[1].log
    calm = connect(addresses(pair), namespace=f"{namespace}-calm")
    train(calm, range(done))
    assert_same(contents(cluster), contents(calm))
    assert done > KILLS
    print(
        f"\n{KILLS} kills, {early} of them aimed at a restart, in {2 * done} steps:"
        f" {log.count('replayed')} replays, {log.count('paused for')} recovery points,"
        f" {log.count('torn record')} torn records. Rows and optimizer state are identical."
    )
