"""A loss of power discards unflushed writes. `fsync` loses nothing, and `log` is never silent."""

import collections
import functools
import random
import re

import pytest
import torch

import rowbank as rb
from tests.recovery.disk import Disk, use_boot_id
from tests.recovery.forked import ForkedServer
from tests.recovery.workload import assert_same, contents

SMALL = {"hot_memory": "4KiB", "log_size": "12KiB"}
WARNING = "may have rolled back"
# What a shard flushes, in the order in which a recovery point gets to it.
FLUSHES = {
    "a record": r"shard/log/\d+\.log",
    "a new segment": r"shard/log",
    "a draft's file": r"shard/points/draft/.+",
    "a draft": r"shard/points/draft",
    "a point's name": r"shard/points",
}


def nothing(path, page):
    return False


def only_the_log(path, page):
    return "points" not in path.parts


def at_random(seed):
    return lambda path, page: random.Random(f"{seed} {path} {page}").random() < 0.6


def the_start_of_each_file(pages):
    return lambda path, page: page is None or page < pages


class Machine:
    """A shard on a watched disk, and the shards that come up after losses of power."""

    def __init__(self, folder):
        self.disk, self._folder, self._images = Disk(folder / "disk"), folder, 0
        self.server = ForkedServer(self.disk.root / "shard", **SMALL)
        self.server.log_path = folder / "shard.log"
        self._servers, self._boot_id = [self.server], folder / "boot_id"
        self._boot_id.write_text("another\n")

    def start(self, **flags):
        return self.disk.start(self.server, **flags)

    def image(self, reached):
        self._images += 1
        return self.disk.image(self.server, self._folder / f"image{self._images}", reached)

    def reboot(self, image):
        """Launch a shard on an image, under another boot id."""
        server = ForkedServer(image, **self.server.flags)
        self._servers.append(server)
        server.launch(prepare=functools.partial(use_boot_id, self._boot_id))
        return server

    def close(self):
        for server in self._servers:
            server.kill()
        self.disk.close()


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path.resolve())
    yield machine
    machine.close()


def open_table(cluster):
    rb.Embedding(cluster, "t", 8, optimizer=rb.optim.Adam(lr=0.1), sharding=rb.sharding.RowWise())
    return cluster.table("t")


def take_step(table, step):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(400, (60,), generator=generator)
    table.apply_gradients(ids, torch.randn(60, 8, generator=generator))


def train_through_losses(machine, cluster, seed):
    """Returns the contents after each step, and each image with the steps acknowledged by then."""
    chance, seen, images = random.Random(seed), collections.Counter(), []
    table = open_table(cluster)
    table.write([0], torch.ones(1, 8))
    history = [contents(cluster)]
    kinds = list(FLUSHES)[machine.server.flags["durability"] == "log" :]
    moments = {(kind, n) for kind in kinds for n in (chance.randint(1, 2), chance.randint(3, 5))}

    def lose_power(reached):
        images.append((len(history) - 1, machine.image(reached)))

    def before_flush(path):
        for kind in (kind for kind in kinds if re.fullmatch(FLUSHES[kind], str(path))):
            seen[kind] += 1
            if (kind, seen[kind]) in moments:
                moments.remove((kind, seen[kind]))
                lose_power(nothing if len(images) % 2 else at_random(chance.random()))

    machine.disk.before_flush = before_flush
    while moments:
        assert len(history) < 500, f"these moments never came: {moments}"
        take_step(table, len(history))
        history.append(contents(cluster))
    for reached in (nothing, at_random(seed), the_start_of_each_file(7)):
        take_step(table, len(history))
        history.append(contents(cluster))
        lose_power(reached)
    assert cluster.stats()["shards"][0]["cold_rows"]
    machine.server.kill()
    return history, images


def test_fsync_loses_nothing_acknowledged(machine, connect):
    assert machine.start(durability="fsync"), machine.server.log
    history, images = train_through_losses(machine, connect(machine.server.address), seed=1)
    torn = 0
    for acknowledged, image in images:
        server = machine.reboot(image)
        assert server.came_up(), server.log
        with connect(server.address, read_only=True) as cluster:
            step = cluster.table("t").step
            assert step - acknowledged in (0, 1)
            assert_same(contents(cluster), history[step])
        assert "rolled back" not in server.log
        torn += "torn record or unused space" in server.log
        server.kill()
    assert torn


def test_log_comes_back_earlier_and_says_so_or_names_the_damage(machine, connect):
    assert machine.start(durability="log"), machine.server.log
    history, images = train_through_losses(machine, connect(machine.server.address), seed=2)
    earlier = 0
    for acknowledged, image in images:
        server = machine.reboot(image)
        if not server.came_up():
            assert server.process.wait(60) == 1
            assert re.search(rf"{re.escape(str(image))}/log/\d+\.log is damaged", server.log)
            continue
        assert WARNING in server.log
        with connect(server.address) as cluster:
            step = open_table(cluster).step
            with pytest.raises(rb.DataLost, match="accept-loss"):
                take_step(cluster.table("t"), step)
            assert step <= acknowledged + 1
            if len(cluster.table("t")):
                assert_same(contents(cluster), history[step])
            else:  # Even the first write was lost.
                assert step == 0
        earlier += step < acknowledged
        server.kill()
    assert earlier


def test_a_new_job_cannot_train_on_a_shard_that_lost_steps(machine, connect, servers):
    """The trainer died too, so no connection remembers what the shard had acknowledged."""
    (other,) = servers()
    assert machine.start(durability="log", log_size="1GiB"), machine.server.log
    with connect([machine.server.address, other.address]) as cluster:
        table = open_table(cluster)
        for step in range(3):
            take_step(table, step)
    image = machine.image(nothing)
    for _ in range(2):  # The tables stay marked after a later crash, which gives no new warning.
        server = machine.reboot(image)
        assert server.came_up(), server.log
        table = open_table(connect([server.address, other.address]))
        with pytest.raises(rb.DataLost, match=r"lost an update.*checkpoint"):
            take_step(table, 3)
        server.kill()
        assert server.log.count(WARNING) == 1


@pytest.mark.parametrize("ending", ["a clean stop", "a crash, and a start under fsync"])
def test_a_flushed_log_gives_no_false_alarm(machine, connect, ending):
    assert machine.start(durability="log", log_size="1GiB"), machine.server.log
    with connect(machine.server.address) as cluster:
        take_step(open_table(cluster), 1)
        expected = contents(cluster)
    assert machine.start(), machine.server.log  # A crash of the process alone loses nothing.
    if ending == "a clean stop":
        machine.server.stop()
    else:
        assert machine.start(durability="fsync"), machine.server.log
    server = machine.reboot(machine.image(nothing))
    assert server.came_up(), server.log
    assert_same(contents(connect(server.address)), expected)
    assert WARNING not in machine.server.log + server.log


@pytest.mark.parametrize(
    ("durability", "flush", "reached"),
    [("fsync", "a point's name", only_the_log), ("log", "a draft", nothing)],
)
def test_a_start_flushes_what_a_crash_left_unflushed(machine, connect, durability, flush, reached):
    """The restarted shard finds a point, or an older segment, that only the page cache has."""
    assert machine.start(durability=durability), machine.server.log
    cluster = connect(machine.server.address)
    table = open_table(cluster)
    machine.disk.before_flush = lambda path: bool(re.fullmatch(FLUSHES[flush], str(path)))
    # One write is more than --log-size, so a point follows it.
    table.write(range(400), torch.ones(400, 8))
    assert machine.server.process.wait(60)
    machine.disk.before_flush = lambda path: False
    assert machine.start(durability="fsync", log_size="1GiB"), machine.server.log
    take_step(table, 1)
    server = machine.reboot(machine.image(reached))
    assert server.came_up(), server.log
    assert_same(contents(connect(server.address)), contents(cluster))


def test_a_loss_of_power_during_the_first_start(machine):
    images = []
    machine.disk.before_flush = lambda path: images.append(machine.image(at_random(len(images))))
    assert machine.start(durability="log"), machine.server.log
    assert len(images) > 5
    for image in images:
        server = machine.reboot(image)
        assert server.came_up(), server.log
        server.kill()
