"""Mirrors, and reading from one while its source is down."""

import contextlib
import random
import signal
import threading
import time

import pytest
import torch

import rowbank as rb
from rowbank_proto.routing import BUCKETS, buckets_of
from tests.recovery.workload import IDS, assert_same, contents, train
from tests.servers import addresses, traffic

NAMES = ["adam", "fading", "sliced"]


def weights(cluster):
    tables, ids = map(cluster.table, NAMES), torch.arange(IDS)
    return [(table.read(ids), table.contains(ids), table.step) for table in tables]


def test_a_serving_mirror_follows_updates_deletions_and_expiry(connect, elsewhere, cramped):
    source, target = connect(cramped[:2]), elsewhere(cramped[1:])
    for rounds in (range(6), range(6, 7), range(7, 20), ()):
        train(source, rounds)
        source.mirror(target, dtype="fp16")
        for (ours, *rest), (theirs, *wanted) in zip(weights(target), weights(source)):
            torch.testing.assert_close(rest, wanted)
            assert torch.equal(ours, theirs.half().float()) or torch.equal(ours, theirs)
    config = target.table("adam").config
    assert (config.dtype, config.frozen) == (torch.float16, True)
    assert not [key for key in contents(target) if key[1].startswith(("exp_avg", "sum"))]
    assert source.stats()["tables"]["adam"]["cold_rows"] > 100
    source.drop_table("fading")
    rb.Embedding(source, "adam", 3, if_exists="reset")
    source.mirror(target)
    assert target.tables() == ["adam", "sliced"] and len(target.table("adam")) == 0


def test_after_the_first_round_only_changes_travel(connect, elsewhere, roomy):
    source, target = connect(roomy[:2]), elsewhere(roomy[2:3])
    rb.Embedding(source, "t", 16)
    source.table("t").write(torch.arange(60_000), torch.randn(60_000, 16))
    assert traffic(source, lambda: source.mirror(target)) > 5e6
    source.table("t").write([7], torch.ones(1, 16))
    assert traffic(source, lambda: source.mirror(target)) < 250_000  # Most of it lists namespaces.
    assert target.table("t").read([7]).eq(1).all()


def test_training_resumes_from_a_mirror_with_state(connect, elsewhere, cramped):
    source, target = connect(cramped[:2]), elsewhere(cramped[2:])
    for rounds in (range(5), range(5, 12)):
        train(source, rounds)
        source.mirror(target, with_state=True)
        assert_same(contents(target), contents(source))
    for cluster in (source, target):
        train(cluster, range(12, 20))
    assert_same(contents(target), contents(source))
    with pytest.raises(rb.InvalidInput, match="a mirror never overwrites"):
        source.mirror(target, with_state=True)
    train(target, [20])


def test_what_a_mirror_refuses(connect, elsewhere, roomy):
    source, other, target = connect(roomy[:2]), elsewhere(roomy[2:3]), elsewhere(roomy[3:])
    with pytest.raises(rb.InvalidInput, match="no tables to mirror"):
        source.mirror(target)
    for cluster in (source, other):
        rb.Embedding(cluster, "t", 2)
    source.mirror(target)
    for call, message in [
        (lambda: source.mirror(source), "onto its own shards"),
        (lambda: other.mirror(target), "mirrors another source"),
        (lambda: source.mirror(target, dtype="int8"), "dtype must be"),
        (lambda: source.mirror(roomy[0]), "expected a cluster"),
    ]:
        with pytest.raises(rb.InvalidInput, match=message):
            call()


def test_a_shard_of_the_target_switches_at_once(connect, elsewhere, roomy):
    source, target, ids = connect(roomy[:2]), elsewhere(roomy[2:3]), torch.arange(20_000)
    settings = {"init": rb.init.Constant(0), "sharding": rb.sharding.RowWise()}
    tables = [rb.Table(name, 4, **settings) for name in "ab"]
    bags = rb.EmbeddingBagCollection(source, tables, rb.optim.SGD(1.0))
    batch = rb.JaggedBatch(["a", "b"], ids.repeat(2), torch.ones(40_000, dtype=torch.int64))
    source.mirror(target)
    served, seen = rb.EmbeddingBagCollection.open(target, ["a", "b"]), []

    def work():
        for _ in range(8):
            bags(batch).values().sum().backward()
            source.mirror(target)

    (thread := threading.Thread(target=work)).start()
    while thread.is_alive():
        seen.append(served(batch).values().unique().tolist())
    assert {len(values) for values in seen} == {1} and len(set(map(tuple, seen))) > 4


@pytest.fixture
def forked(forked_shards, command):
    return forked_shards(4), command


def test_a_first_copy_that_is_killed_resumes(forked, connect, namespace, tmp_path):
    shards, run = forked
    source, target = connect(shards[0].address), connect(shards[1].address)
    rb.Embedding(source, "t", 4)
    source.table("t").write(torch.arange(40_000), torch.randn(40_000, 4))
    arguments = ["--shards", shards[0].address, "--to", shards[1].address, "--namespace", namespace]
    mirror = run("mirror", *arguments)
    while sum(state.rows for state in target._catalog.survey().listings[0].tables) < 25_000:
        time.sleep(0.005)
    mirror.kill()
    assert mirror.wait() == -signal.SIGKILL and target.tables() == []
    source.table("t").delete([5])
    assert run("mirror", *arguments).wait() == 0
    assert int((tmp_path / "log").read_text().split()[1].replace(",", "")) < 20_000
    torch.testing.assert_close(list(target.table("t").scan()), list(source.table("t").scan()))


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_fifty_kills(forked, connect, namespace, tmp_path):
    """After each kill, the target is as the source was at some moment between its changes."""
    (shards, run), chance = forked, random.Random(1)
    ours, theirs = addresses(shards[:2]), addresses(shards[2:])
    arguments = ["mirror", "--shards", ",".join(ours), "--to", ",".join(theirs), "--with-state"]
    arguments += ["--namespace", namespace]
    source, moments, behind = connect(ours), [], 0

    is_low = buckets_of(torch.arange(IDS).numpy()) < BUCKETS // 2
    halves = [own.nonzero()[0].tolist() for own in (is_low, ~is_low)]

    def note():
        moments.append(contents(source))

    def target_now():
        """Writing would end the mirror, so a switch that a kill has split is left to it."""
        with (
            contextlib.suppress(rb.Error),
            rb.connect(theirs, namespace, 0.3, read_only=True) as target,
        ):
            found = contents(target)
            while found != (found := contents(target)):  # The mirror's last call may be landing.
                pass
            return found

    train(source, range(3), writes=False)
    assert run(*arguments).wait() == 0
    note()
    mirror = run(*arguments, "--every", "10ms")
    for _ in range(50):
        for _ in range(2):
            ids = chance.sample(range(IDS), 30)
            for name in NAMES:
                table = source.table(name)
                table.apply_gradients(ids, torch.randn(30, table.config.embedding_dim))
                note()
            # Only a deletion within one shard is atomic, and so has no moments in between.
            source.table("adam").delete(chance.sample(chance.choice(halves), 9))
            note()
        time.sleep(chance.uniform(0, 0.05))
        assert mirror.poll() is None, (tmp_path / "log").read_text()
        if (victim := chance.choice([*shards, None, None])) is None:
            mirror.kill()
            mirror.wait()
            if found := target_now():
                differences = ([k for k in own if own[k] != found.get(k)] for own in moments)
                assert min(differences, key=len) == []
                behind += found != moments[-1]
            mirror = run(*arguments, "--every", "10ms")
        else:
            victim.start()
    mirror.kill()
    assert run(*arguments).wait() == 0 and behind > 0
    assert_same(target_now(), moments[-1])
    target = connect(theirs)
    for cluster in (source, target):
        train(cluster, range(5))
    assert_same(contents(target), contents(source))


def test_the_lag_is_shown(forked, connect, namespace, tmp_path):
    shards, run = forked
    source, target = connect(shards[0].address), connect(shards[1].address)
    module = rb.Embedding(source, "t", 2)
    where = ["--shards", shards[0].address, "--to", shards[1].address, "--namespace", namespace]
    run("mirror", *where, "--every", "1h")
    while not target.tables():
        time.sleep(0.02)
    for _ in range(3):
        module(torch.tensor([1])).sum().backward()
    while (lag := target.stats()["tables"]["t"])["lag_steps"] < 3:
        time.sleep(0.05)
    assert lag["lag_steps"] == 3 and 0 < lag["lag_seconds"] < 100
    assert run("status", "--shards", shards[1].address).wait() == 0
    assert "3 steps, " in (tmp_path / "log").read_text()
    assert run("mirror", *where, "--every", "soon").wait() == 1
    assert "--every must be a time" in (tmp_path / "log").read_text()


def test_a_reader_falls_back_and_returns(forked, connect, caplog):
    (first, *others), ids = forked[0], torch.arange(50)
    source, mirror = connect(first.address), connect(addresses(others))
    rb.Embedding(source, "t", 2)
    source.table("t").write(ids, torch.ones(50, 2))
    source.mirror(mirror, dtype="fp16")
    source.table("t").write(ids, torch.zeros(50, 2))
    options = {"read_only": True, "fallback": addresses(others)}
    reader = connect(first.address, **options)
    module, table = rb.Embedding(reader, "t", 2), reader.table("t")
    assert module(ids).eq(0).all()
    first.kill()
    assert module(ids).eq(1).all() and table.topk([1.0, 1.0], 1)[1] == 2
    assert "reading from the fallback" in caplog.text
    assert rb.Embedding(connect(first.address, **options), "t", 2)(ids).eq(1).all()
    first.start()
    while module(ids).eq(1).all():
        time.sleep(0.05)
    assert table.read(ids).eq(0).all() and "first cluster again" in caplog.text
    with pytest.raises(rb.InvalidInput, match="needs read_only=True"):
        connect(first.address, fallback=addresses(others))
