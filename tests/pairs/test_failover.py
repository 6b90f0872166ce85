"""A pair under each fault in turn, beside a lone shard that takes the same steps."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rowbank as rb
from rowbank.checkpoint.save import Saving
from rowbank.tables import pages
from tests.checkpoints.support import assert_same, contents, everything
from tests.pairs.support import destroy, is_healthy, until

pytestmark = pytest.mark.pairs


class Job:
    """Its gradients depend on the rows, so a stale lookup would show too."""

    def __init__(self, *clusters):
        self.clusters, self.step, self.models = clusters, 0, []
        for cluster in clusters:
            torch.manual_seed(0)
            model = rb.offload(torch.nn.Sequential(torch.nn.Embedding(2000, 8)), cluster)
            self.models.append((model, torch.optim.AdamW(model.parameters(), lr=0.05)))

    def train(self, steps=5):
        """Returns the longest step's seconds."""
        longest = 0
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            ids = torch.randint(2000, (200,), generator=torch.Generator().manual_seed(self.step))
            for model, optimizer in self.models:
                started = time.monotonic()
                model(ids).sin().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                longest = max(longest, time.monotonic() - started)
        return longest

    def during(self, action):
        """Train for as long as the action takes."""
        with ThreadPoolExecutor() as pool:
            acting = pool.submit(action)
            while not acting.done():
                self.train(1)
        self.train()
        return acting.result()

    def check(self, folder):
        assert_same(*(everything(cluster, folder / str(id(cluster))) for cluster in self.clusters))


@pytest.fixture
def job(connect, roomy):
    def job(pair, **options):
        (started := Job(connect(pair.address, **options), connect(roomy[:1]))).train()
        return started

    return job


def command(*arguments):
    line = [sys.executable, "-m", "rowbank", *arguments]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_each_host_is_lost_in_turn_and_replaced(pairs, job, tmp_path, transport):
    job = job(pair := pairs(log_size="256KiB").start(), transport=transport)
    job.clusters[0].save(tmp_path / "base")
    for _ in range(2):
        primary, standby = pair.roles()
        job.during(lambda: destroy(primary))  # noqa: B023
        assert pair.role(standby) == "primary"
        job.during(lambda: (primary.launch(), pair.synced()))  # noqa: B023
        assert "fetched" in primary.log
    job.check(tmp_path)
    job.clusters[0].save(tmp_path / "increment", base=tmp_path / "base")
    assert job.clusters[0].stats()["tables"]["0"]["cold_rows"] > 0


@pytest.mark.parametrize("point", ["after-log:41", "before-apply:21"])
def test_a_primary_that_dies_in_a_change_rejoins_with_its_disk(pairs, job, tmp_path, point):
    pair = pairs()
    first, second = pair.servers
    first.flags, flags = {"device": "cpu"}, first.flags
    first.start().stop()  # Having data makes it the first primary.
    first.flags = flags
    first.launch(point)
    second.launch()
    job = job(pair.synced())
    job.train(30)
    assert "fault fired" in first.log and pair.role(second) == "primary"
    job.during(lambda: (first.launch(), pair.synced()))
    job.during(lambda: destroy(second))
    job.check(tmp_path)


def test_a_frozen_primary_is_replaced_and_serves_nothing_old(pairs, job, connect, tmp_path):
    job = job(pair := pairs().start())
    primary, standby = pair.roles()
    direct = connect(primary.address, read_only=True, timeout=1).table("0")
    job.during(primary.freeze)
    assert pair.role(standby) == "primary"
    pair.etcd.kill()  # So it cannot learn from there that it was deposed.
    standby.freeze()
    primary.process.send_signal(signal.SIGCONT)
    with pytest.raises(rb.ShardUnavailable, match="cannot tell whether it still leads"):
        direct.read([1])
    standby.process.send_signal(signal.SIGCONT)
    pair.etcd.start()
    job.during(pair.synced)
    job.during(lambda: destroy(standby))
    job.check(tmp_path)


def test_nothing_is_acknowledged_alone_until_etcd_knows(pairs, job, connect, tmp_path):
    job = job(pair := pairs().start())
    primary, standby = pair.roles()
    reader = connect(pair.address, read_only=True).table("0")
    pair.etcd.kill()
    job.during(lambda: time.sleep(6))  # Longer than a lease.
    standby.freeze()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(job.train, 1)
        time.sleep(0.5)
        reader.read([1])
        time.sleep(8)
        assert not training.done()
        pair.etcd.start()
    assert training.result() > 8 and not pair.etcd.record(pair.name).standby
    # That standby is now out of date, and must wait for the primary however long it is away.
    primary.kill()
    standby.process.send_signal(signal.SIGCONT)
    with pytest.raises(rb.ShardUnavailable, match="not the primary"):
        connect(pair.address, timeout=10)
    job.during(lambda: (primary.launch(), pair.synced()))
    assert pair.role(primary) == "primary"
    job.check(tmp_path)


def test_an_empty_disk_under_the_old_name_never_leads(pairs, job, connect, tmp_path):
    job = job(pair := pairs().start())
    primary, standby = pair.roles()
    standby.kill()
    destroy(primary)
    primary.launch()
    with pytest.raises(rb.ShardUnavailable, match="not the primary"):
        connect(pair.address, timeout=12)
    job.during(lambda: (standby.launch(), pair.synced()))
    job.check(tmp_path)


def lose_power(server, tail):
    """Its log loses that many bytes, and its machine has restarted."""
    server.kill()
    log = max((server.data_dir / "log").iterdir())
    log.write_bytes(log.read_bytes()[: -tail or None])
    (server.data_dir / "UNFLUSHED").write_text("an earlier boot")


def test_a_primary_that_lost_power_yields_to_the_fuller_copy(pairs, job, tmp_path):
    job = job(pair := pairs().start())
    primary, standby = pair.roles()
    standby.kill()
    lose_power(primary, 20_000)
    primary.launch()
    time.sleep(15)  # Longer than a sound primary would wait for its standby.
    assert not is_healthy(primary)
    job.during(lambda: (standby.launch(), pair.synced()))
    assert pair.role(standby) == "primary"
    job.check(tmp_path)


def test_if_both_lost_power_the_fuller_leads_and_says_so(pairs, job, connect):
    job = job(pair := pairs().start())
    primary, standby = pair.roles()
    primary.freeze()
    lose_power(standby, 0)
    lose_power(primary, 20_000)
    assert pair.start().role(standby) == "primary"
    destroy(standby)
    cluster = connect(pair.address)
    assert cluster.table("0").step == 5
    with pytest.raises(rb.DataLost, match="accept-loss"):
        cluster.table("0").apply_gradients([1], torch.ones(1, 8))


def test_a_switch_and_a_stop_hand_over_with_no_copying(pairs, job, tmp_path):
    job = job(pair := pairs().start())
    first, second = pair.roles()
    fetches = pair.log.count("fetched")
    run = job.during(lambda: command("switch", pair.name, "--shards", pair.address))
    assert f"{second.address} is now the primary" in run.stdout, run.stderr
    assert pair.roles() == [second, first]
    status = command("status", "--shards", pair.address).stdout
    assert [pair.name, second.address, "in", "sync", "up"] in map(str.split, status.splitlines())
    job.during(second.stop)
    assert pair.role(first) == "primary" and pair.etcd.record(pair.name).generation == 5
    assert "no standby in sync" in command("switch", pair.name, "--shards", pair.address).stderr
    job.during(lambda: (second.launch(), pair.synced()))
    assert pair.log.count("fetched") == fetches
    job.during(lambda: destroy(first))
    job.check(tmp_path)


def test_a_lone_shard_gains_a_standby_and_a_foreign_one_is_kept(pairs, job, servers, tmp_path):
    lone, foreign = servers(2, hot_memory="32KiB")
    for server in (lone, foreign):
        server.stop()
    job = job(lone.start())
    lone.kill()
    pair = pairs(first=lone).start()
    job.train()
    standby = pair.servers[1]
    standby.kill()
    before = sorted(foreign.data_dir.glob("points/*"))
    standby.data_dir = foreign.data_dir
    standby.launch()
    assert standby.process.wait(60) == 1 and "give this server an empty one" in standby.log
    assert sorted(foreign.data_dir.glob("points/*")) == before
    job.check(tmp_path)


def test_an_etcd_that_was_restored_or_emptied_is_put_right(pairs, job, tmp_path):
    job = job(pair := pairs().start())
    etcd, (first, second) = pair.etcd, pair.roles()
    etcd.kill()
    shutil.copytree(etcd.folder, tmp_path / "backup")
    etcd.start()
    job.during(first.kill)
    for backup in (tmp_path / "backup", None):
        latest = etcd.record(pair.name)
        etcd.kill()
        shutil.rmtree(etcd.folder)
        if backup:
            shutil.copytree(backup, etcd.folder)
        etcd.start()
        job.during(lambda: until(lambda: etcd.record(pair.name) == latest))  # noqa: B023
        job.during(lambda: (first.launch(), pair.synced()))
    assert pair.role(second) == "primary"
    job.check(tmp_path)


def test_a_scan_and_a_background_save_go_on_at_their_step(pairs, job, tmp_path, monkeypatch):
    job = job(pair := pairs().start())
    cluster, (primary, _), failed = job.clusters[0], pair.roles(), threading.Event()
    wanted, write = everything(cluster, tmp_path), Saving._write
    rows = cluster.table("0").read(range(2000))
    monkeypatch.setattr(pages, "_PAGE_BYTES", 5000)
    monkeypatch.setattr(Saving, "_write", lambda *own: failed.wait(60) and write(*own))
    scan = cluster.table("0").scan(100)
    first, saving = next(scan), cluster.save(tmp_path / "background", wait=False)
    job.train()
    job.during(lambda: destroy(primary))
    failed.set()
    saving.wait()
    assert_same(contents(tmp_path / "background"), wanted)
    assert_same(torch.cat([own for _, own in (first, *scan)]), rows)
