"""Resharding: what moves, who follows, and what a step in flight sees."""

import functools
import json
import signal
import time

import pytest
import torch

import rowbank as rb
from rowbank.sharding import ColumnWise, Grid, RowWise, TableColumnWise, TableRowWise, TableWise
from tests.checkpoints import support as saved
from tests.moving.support import assert_alike, die_at, listed, never_sweep, rows_by_shard, tensors
from tests.recovery.workload import assert_same, contents, train
from tests.servers import addresses, traffic
from tests.training.pushes import IDS, commit_on_first_shard_only, counter, push, value


@pytest.fixture
def shards(forked_shards):
    return forked_shards(4)


@pytest.fixture
def move(elsewhere, shards, monkeypatch):
    """Reshards from another connection, as an operator would."""
    monkeypatch.setattr("rowbank.moving.mover._NOTICE_SECONDS", 0)
    now = addresses(shards[:2])

    def move(*numbers):
        with elsewhere(now) as cluster:
            cluster.reshard([shards[number].address for number in numbers])
            now[:] = cluster.addresses

    return move


def test_every_row_arrives_and_training_goes_on(connect, elsewhere, shards, move):
    cluster, calm = connect(addresses(shards[:2])), elsewhere(addresses(shards[:2]))
    train(calm, range(24), gentle=True)
    expected, exact = tensors(calm), contents(calm)
    for turn, numbers in enumerate([(0, 1, 2), (3, 2), (1,), (0, 1, 2, 3)]):
        train(cluster, range(6 * turn, 6 * turn + 6), gentle=True)
        move(*numbers)
        assert_same(contents(calm), exact)
        assert calm.addresses == [shards[number].address for number in numbers]
        assert all(shard["cold_rows"] for shard in calm.stats()["shards"])
    assert_alike(tensors(cluster), expected)
    for shard in shards:
        shard.start()  # This kills it first, so the moves are replayed.
    assert_same(contents(calm), exact)
    for shard in shards:
        shard.stop()
        shard.start()
    assert_same(contents(connect(shards[2].address, namespace=calm.namespace)), exact)


def test_only_a_third_moves_and_the_command_says_so(connect, shards, command, tmp_path):
    def reshard(*arguments):
        (tmp_path / "log").write_text("")
        assert command("reshard", "--shards", listed(shards[:2]), *arguments).wait() == 0
        return (tmp_path / "log").read_text()

    cluster = connect(addresses(shards[:2]))
    rb.Embedding(cluster, "t", 4)
    cluster.table("t").write(torch.arange(9000), torch.randn(9000, 4))
    assert "nothing needs to move" in reshard("--to", listed(shards[:2]))
    text = reshard("--to", listed(shards[:3]), "--dry-run")
    assert f"t      {shards[2].address}  2,999" in text and sum(rows_by_shard(cluster)) == 9000
    assert cluster.addresses == addresses(shards[:2])
    started = time.monotonic()
    text = reshard("--to", listed(shards[:3]), "--rate", "60kB/s")
    assert (
        time.monotonic() - started > 1.5 and 110 < float(text.split("moved ")[1].split()[0]) < 125
    )
    assert len(cluster.table("t")) == sum(rows := rows_by_shard(cluster)) == 9000
    assert max(rows) - min(rows) < 200 and len(rows) == 3
    assert f"{shards[0].address} is retired and empty" in reshard("--to", listed(shards[1:3]))
    assert "can be stopped" in shards[0].log
    (tmp_path / "log").write_text("")
    assert command("status", "--json", "--shards", shards[0].address).wait() == 0
    found = json.loads((tmp_path / "log").read_text())["shards"]
    assert [(s["retired"], s["hot_rows"] + s["cold_rows"] > 0) for s in found] == [
        (1, 0),
        (0, 1),
        (0, 1),
    ]


def test_every_layout_moves_and_whole_tables_even_out(connect, forked_shards):
    shards = [
        shard for host in "ab" * 2 for shard in forked_shards(1, host_label=host, hot_memory="1MiB")
    ]
    cluster = connect(addresses(shards[:2]))
    layouts = [
        TableWise(1),
        RowWise([1]),
        ColumnWise(3),
        TableRowWise("b"),
        TableColumnWise(2),
        Grid(),
    ]
    layouts += [None] * 8
    tables = [
        rb.Table(f"t{at}", 6, num_embeddings=50, sharding=own) for at, own in enumerate(layouts)
    ]
    bags = rb.EmbeddingBagCollection(cluster, tables, rb.optim.RowWiseAdagrad())
    batch = rb.JaggedBatch([t.name for t in tables], torch.randint(50, (14 * 30,)), [3] * 140)
    bags(batch).values().square().sum().backward()
    exact, out = contents(cluster), bags(batch).values()

    def holders(name):
        return {cell.shard for cell in bags.plan if cell.table == name}

    cluster.reshard(addresses(shards))
    assert (holders("t0"), holders("t1"), holders("t3")) == ({1}, {1}, {1, 3})
    assert {2, 3} <= set().union(*(holders(f"t{at}") for at in range(6, 14)))
    for numbers in ([0, 2], [3]):
        assert_same(contents(cluster), exact)
        torch.testing.assert_close(bags(batch).values(), out)
        cluster.reshard([shards[number].address for number in numbers])
    assert_same(contents(cluster), exact)


def test_steps_that_a_move_overtakes_are_applied_once(connect, shards, move):
    cluster, total = connect(addresses(shards[:2])), 0
    fused, stepped = counter(cluster), counter(cluster, fused=False)
    sparse = rb.optim.SparseOptimizer(stepped)
    out = fused(IDS)
    move(0, 1, 2)
    (-out).sum().backward()
    push(stepped)
    move(2, 3)
    push(stepped)
    sparse.step()
    assert value(cluster) == (total := 3)

    push(stepped, 4)  # Clipping stages it, and the move drops what is staged.
    rb.optim.clip_grad_norm_(stepped, 2 * len(IDS) ** 0.5)
    sparse.param_groups[0]["lr"] = 5
    move(0, 3)
    sparse.step()
    assert value(cluster) == pytest.approx(total := total + 10)
    sparse.param_groups[0]["lr"] = 1
    for step, ids in enumerate(rb.prefetch([IDS] * 5, fused)):
        out = fused(ids)
        assert out.unique().item() == pytest.approx(total + step)
        if step in (1, 3):
            move(step - 1, 1)
        (-out).sum().backward()
    assert cluster.table("counter").step == 8


def test_a_followed_table_and_an_asynchronous_trainer(connect, elsewhere, shards, move):
    rows = counter(unsynced := elsewhere(addresses(shards[:2]), mode="async"))
    plain, model, ids = torch.nn.Embedding(40, 3), torch.nn.Embedding(40, 3), torch.arange(40)
    model.load_state_dict(plain.state_dict())
    rb.offload(
        model, connect(addresses(shards[:2])), "follow", overrides={"*": {"sharding": RowWise()}}
    )
    optimizers = [torch.optim.Adagrad(own.parameters(), 0.1) for own in (plain, model)]
    for numbers in [(0, 1, 2), (3,)]:
        push(rows)
        for own in (plain, model):
            own.zero_grad()
            own(ids).square().sum().backward()
        move(*numbers)
        for optimizer in optimizers:
            optimizer.step()
    push(rows)
    assert value(unsynced) == 3
    torch.testing.assert_close(model(ids), plain(ids))


def test_a_half_committed_step_is_completed_and_fenced_jobs_stay_fenced(connect, shards, move):
    old = counter(connect(addresses(shards[:2])))
    push(old)
    cluster = connect(addresses(shards[:2]))
    commit_on_first_shard_only(cluster, counter(cluster))
    move(2, 3)
    assert value(connect(shards[0].address, read_only=True)) == 2
    with pytest.raises(rb.Fenced):
        push(old)


def test_clients_with_old_lists_find_the_cluster(connect, shards, move, caplog):
    cluster = connect(addresses(shards[:2]))
    push(rows := counter(cluster))
    scan = cluster.table("counter").scan(1)
    next(scan)
    move(1, 2)
    shards[0].kill()
    assert len(list(scan)) == len(IDS) - 1
    push(rows)
    late = connect([shards[0].address, shards[3].address, shards[1].address], timeout=5)
    assert late.addresses == addresses(shards[1:3]) and value(late) == 2
    assert "is not one of the cluster's shards" in caplog.text
    rb.Embedding(late, "new", 2)
    late.drop_table("counter")
    connect(shards[1].address, namespace="other").drop_namespace(late.namespace)
    assert late.namespaces() == []


def test_a_member_that_loses_its_disk_is_replaced_by_a_load(connect, shards, move, tmp_path):
    cluster = connect(addresses(shards[:2]))
    push(counter(cluster))
    move(0, 1, 2)
    cluster.save(tmp_path / "saved")
    shards[2].data_dir = tmp_path / "empty"
    shards[2].start()
    again = connect(addresses(shards[:2]))
    with pytest.raises(rb.DataLost):
        value(again)
    again.load(tmp_path / "saved")
    again.reshard(addresses(shards[2:]))
    assert value(again) == 1


def test_increments_and_mirrors_carry_on(connect, elsewhere, forked_shards, shards, move, tmp_path):
    cluster, (far, farther) = connect(addresses(shards[:2])), forked_shards(2)
    mirror, copy = connect(far.address), elsewhere(far.address)
    users = torch.arange(1000, 7000)
    bags = saved.make_bags(cluster, items={"sharding": ColumnWise(2)})
    cluster.table("users").write(users, torch.randn(6000, saved.DIM))
    cluster.save(tmp_path / "0")
    cluster.mirror(mirror, with_state=True)
    for turn, numbers in enumerate([(0, 1, 2), (0, 1, 2), (1, 3)], 1):
        saved.train(bags, [turn])
        cluster.table("users").delete(users[turn::100])  # Their marks must move with them.
        move(*numbers)
        saved.train(bags, [10 + turn])
        cluster.save(tmp_path / str(turn), base=tmp_path / str(turn - 1))
        copy.load(tmp_path / str(turn))
        sent = traffic(cluster, lambda: cluster.mirror(mirror, with_state=True))
        assert_same(contents(copy), contents(cluster))
        assert_same(contents(mirror), contents(cluster))
        rows = len(saved.contents(tmp_path / str(turn))["users"]["ids"])
        assert rows < (2300, 100, 4300)[turn - 1] and sent < 150 * rows + 30_000
        mirror.reshard([far.address, farther.address][: turn % 2 + 1])


@pytest.mark.parametrize(
    ("moment", "count"), [("Write", 3), ("SEAL", 3), ("PREPARE", 1), ("PREPARE", 3), ("SWITCH", 1)]
)
def test_a_killed_command(connect, shards, command, tmp_path, moment, count):
    cluster = connect(addresses(shards[:2]))
    push(rows := counter(cluster))
    cluster.table("counter").write(torch.arange(100, 3100), torch.ones(3000, 1))
    arguments = ["reshard", "--shards", listed(shards[:2]), "--to", listed(shards[1:3])]
    dying = functools.partial(die_at, moment, count)
    assert command(*arguments, prepare=dying).wait() == -signal.SIGKILL
    for shard in shards[:3] if count > 1 else ():
        shard.start()
    push(rows)  # Training does not need the command to be run again.
    if moment == "Write":
        assert command(*arguments[:-1], listed(shards[3:])).wait() == 1
        assert "is under way; run that again" in (tmp_path / "log").read_text()
    if count == 3:
        assert command(*arguments[:3], "--abort").wait() == 0
        assert rows_by_shard(connect(shards[2].address)) == [0]
        assert not any(shard["moving"] for shard in cluster.stats()["shards"])
        assert cluster.addresses == addresses(shards[:2])
        assert command(*arguments, prepare=dying).wait() == -signal.SIGKILL
    assert command(*arguments).wait() == 0
    push(rows)
    assert (value(cluster), len(cluster.table("counter"))) == (3, 3016)
    assert cluster.addresses == addresses(shards[1:3]) and "can be stopped" in shards[0].log


def test_an_abort_that_missed_a_shard_and_an_idle_reader(connect, shards, command, tmp_path):
    cluster, old = connect(shards[0].address), ["reshard", "--shards", shards[0].address]
    push(counter(cluster))
    reader, dying = (
        connect(shards[0].address, read_only=True),
        functools.partial(die_at, "Write", 1),
    )
    assert command(*old, "--to", listed(shards[:2]), prepare=dying).wait() == -signal.SIGKILL
    shards[1].kill()
    assert command(*old, "--abort").wait() == 0
    assert f"{shards[1].address} is down" in (tmp_path / "log").read_text()
    shards[1].start()
    cluster.reshard(addresses(shards[1:3]))
    shards[0].kill()
    assert value(reader) == 1 and sum(rows_by_shard(reader)) == len(IDS)


def test_what_is_refused(connect, elsewhere, forked_shards, shards, monkeypatch):
    cluster, (small,) = connect(addresses(shards[:2])), forked_shards(1, hot_memory="1KiB")
    rb.Embedding(cluster, "t", 4, 40, resident=True)
    cluster.table("t").write(range(40), torch.ones(40, 4))
    counter(elsewhere(shards[3].address))
    for new, kind, message in [
        ([], rb.InvalidInput, "no shard addresses"),
        (addresses([shards[2]] * 2), rb.InvalidInput, "list each shard once"),
        (addresses(shards), rb.InvalidInput, "has tables"),
        (small.address, rb.InvalidInput, "resident tables would need"),
    ]:
        with pytest.raises(kind, match=message):
            cluster.reshard(new)
    with pytest.raises(rb.AccessDenied):
        connect(addresses(shards[:2]), read_only=True).reshard(shards[2].address)
    monkeypatch.setattr("rowbank.moving.mover._DISK_FACTOR", 2**50)
    with pytest.raises(rb.StorageError, match="of disk for the move"):
        cluster.reshard(shards[2].address)
    assert not any(shard["moving"] for shard in cluster.stats()["shards"])


def test_one_table_changes_its_layout(connect, elsewhere, shards):
    cluster, calm = connect(addresses(shards[:3])), elsewhere(addresses(shards[:3]))
    train(calm, range(20), gentle=True)
    layouts = [TableWise(2), ColumnWise(3), RowWise([0, 1]), None]
    for turn, layout in enumerate(layouts):
        train(cluster, range(5 * turn, 5 * turn + 5), gentle=True)
        for name in ("fading", "sliced"):
            connect(addresses(shards[:3])).table(name).move(layout)
        assert cluster.table("fading").config.sharding == layout
        plan = rb.EmbeddingBagCollection.open(cluster, ["fading"]).plan
        assert {cell.shard for cell in plan} == [{2}, {0, 1, 2}, {0, 1}, {0, 1, 2}][turn]
    assert_alike(tensors(cluster), tensors(calm))
    assert calm._connection.view.switches == 0
    for layout, message in [("rows", "one of rb.sharding"), (TableWise(3), "asks for shard 3")]:
        with pytest.raises(rb.InvalidInput, match=message):
            cluster.table("adam").move(layout)


def test_ranking_does_not_see_rows_that_await_their_sweep(connect, forked_shards):
    shards = forked_shards(3)
    for shard in shards:
        shard.launch(prepare=never_sweep)
        assert shard.came_up()
    cluster, ids = connect(addresses(shards[:2])), torch.arange(900)
    rb.Embedding(cluster, "t", 1)
    cluster.table("t").write(ids, ids[:, None].float())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rowbank.moving.mover._has_strays", lambda survey: False)
        cluster.reshard(addresses(shards))
    assert sum(rows_by_shard(cluster)) > 1100
    cluster.table("t").delete(ids[800:])
    assert torch.equal(cluster.table("t").topk([1.0], 800)[0], ids[:800].flip(0))
    assert torch.equal(next(cluster.table("t").scan())[0], ids[:800])
    assert len(cluster.table("t")) == 800 == sum(rows_by_shard(cluster))
