"""A shard that has gone back must not train on, or replace the copies that are ahead of it."""

import shutil

import pytest
import torch

import rowbank as rb
from tests.recovery.workload import assert_same, contents
from tests.servers import addresses
from tests.training.pushes import IDS, counter, push, value, values

WAY_OUT = "Load a checkpoint or.*rowbank accept-loss --namespace"


def pushed(cluster, times, ids=IDS):
    rows = counter(cluster)
    for _ in range(times):
        (-rows(ids)).sum().backward()
    return cluster


def lose_power(server):
    """As far as the shard can tell. It has in fact lost nothing."""
    server.kill()
    (server.data_dir / "UNFLUSHED").write_text("another boot of the machine")
    server.start()


class Setback:
    """A shard at step 2 whose checkpoint, export and mirror are at step 5."""

    def __init__(self, how, server, target, connect, folder):
        self.connect, self.server, self.target, self.folder = connect, server, target, folder
        pushed(connect(server.address), 2).save(folder / "early")
        server.stop()
        copy = shutil.copytree(server.data_dir, folder / "copy")
        server.start(durability="snapshot" if how == "crash" else "log")
        cluster = pushed(connect(server.address), 3)
        cluster.save(folder / "latest")
        cluster.export(folder / "export")
        cluster.mirror(target, with_state=True)
        server.data_dir = copy if how == "restored" else server.data_dir
        server.start()
        self.cluster = connect(server.address)
        assert value(self.cluster) == 2

    def copying(self):
        cluster, folder = self.cluster, self.folder
        yield lambda: cluster.save(folder / "latest")
        yield lambda: cluster.export(folder / "export")
        yield lambda: cluster.mirror(self.target, with_state=True)

    def copies(self):
        found, reader = [], self.connect(self.target.addresses, namespace=self.folder.name)
        for name in ("latest", "export"):
            reader.load(self.folder / name)
            found.append(value(reader))
        return [*found, value(self.target)]


@pytest.fixture(params=["crash", "restored"])
def setback(request, servers, connect, elsewhere, roomy, tmp_path):
    return Setback(request.param, servers()[0], elsewhere(roomy[:1]), connect, tmp_path)


@pytest.mark.parametrize("way_out", ["load", "reset", "accept", "command"])
def test_newer_copies_stay_until_the_user_decides(setback, command, way_out):
    cluster = setback.cluster
    rb.Embedding(cluster, "new", 1)  # That decides nothing.
    for copy in setback.copying():
        with pytest.raises(rb.DataLost, match=f"'counter' cannot be .*{WAY_OUT}"):
            copy()
    assert setback.copies() == [5, 5, 5]

    if way_out == "load":
        cluster.load(setback.folder / "early")
    elif way_out == "reset":
        counter(cluster, if_exists="reset")
    elif way_out == "accept":
        cluster.accept_loss(["counter"])
    else:
        flags = ["--shards", setback.server.address, "--namespace", cluster.namespace]
        assert command("accept-loss", *flags).wait(60) == 0
        assert "'counter' goes on from step 2" in (setback.folder / "log").read_text()
        cluster = setback.cluster = setback.connect(setback.server.address)
    setback.server.stop()  # The decision is stored.
    setback.server.start()
    pushed(cluster, 1)
    for copy in setback.copying():
        copy()
    assert setback.copies() == [1 if way_out == "reset" else 3] * 3


def test_a_restored_shard_that_has_trained_past_its_copies_does_not_continue_them(
    servers, connect, elsewhere, roomy, tmp_path
):
    """It has as many starts as the lost history, and higher sequence numbers."""
    setback = Setback("restored", servers()[0], elsewhere(roomy[:1]), connect, tmp_path)
    cluster = pushed(setback.cluster, 20, IDS + 100)
    for copy, base in ((cluster.save, "latest"), (cluster.export, "export")):
        with pytest.raises(rb.DataLost, match="rolled back after the base was saved"):
            copy(tmp_path / "more", base=tmp_path / base)
    with pytest.raises(rb.DataLost, match="the mirror has changes that it has lost"):
        cluster.mirror(setback.target, with_state=True)
    cluster.save(tmp_path / "more", base=tmp_path / "early")  # That base is in both histories.
    (other := elsewhere(roomy[:2])).load(tmp_path / "more")
    assert_same(contents(other), contents(cluster))
    cluster.accept_loss()
    cluster.mirror(setback.target, with_state=True)
    assert_same(contents(setback.target), contents(cluster))


def test_newer_copies_stay_after_the_restored_shard_is_retired(
    servers, connect, elsewhere, roomy, tmp_path
):
    server, spare = servers(2)
    setback = Setback("restored", server, elsewhere(roomy[:1]), connect, tmp_path)
    (cluster := setback.cluster).reshard(spare.address)
    for copy in setback.copying():
        with pytest.raises(rb.DataLost, match=f"'counter' cannot be .*{WAY_OUT}"):
            copy()
    with pytest.raises(rb.DataLost, match="rolled back after the base was saved"):
        cluster.save(tmp_path / "more", base=tmp_path / "latest")
    assert setback.copies() == [5, 5, 5]
    cluster.accept_loss()
    for copy in setback.copying():
        copy()
    assert setback.copies() == [2, 2, 2]


def test_a_client_notices_a_restored_shard_that_has_overtaken_it(servers, connect, tmp_path):
    (server,) = servers()
    server.stop()
    copy = shutil.copytree(server.data_dir, tmp_path / "copy")
    cluster = pushed(connect(server.start().address), 2)
    cluster.tables()
    server.data_dir = copy
    pushed(connect(server.start().address, namespace="busy"), 10)
    with pytest.raises(rb.DataLost, match="older copy"):
        cluster.tables()


def test_a_table_that_may_have_rolled_back_is_only_read(servers, connect, roomy, tmp_path):
    server, spare = servers(2)
    running = connect(server.address, transport="grpc")
    push(rows := counter(running))
    lose_power(server)
    with pytest.raises(rb.DataLost, match=f"cannot be trained.*{WAY_OUT}"):
        push(rows)  # This connection has lost nothing, so only the shard can refuse.
    running.accept_loss()
    push(rows)
    lose_power(server)
    for mode in ("sync", "async"):
        cluster = connect(server.address, mode=mode)
        table = cluster.table("counter")
        for action in (
            lambda: push(counter(cluster)),  # noqa: B023
            lambda: table.apply_gradients([1], torch.ones(1, 1)),  # noqa: B023
            lambda: table.reset_optimizer(rb.optim.Adam()),  # noqa: B023
            lambda: cluster.save(tmp_path / "new"),  # noqa: B023
            lambda: cluster.reshard(spare.address),  # noqa: B023
        ):
            with pytest.raises(rb.DataLost, match=WAY_OUT):
                action()
        with torch.no_grad():
            assert counter(cluster)(IDS).unique().tolist() == [2]
            assert rb.localize(counter(cluster))(IDS).unique().tolist() == [2]
        assert len(next(table.scan())[0]) == 16 and table.topk([1.0], 1)[1].item() == 2


def test_accepting_a_loss_evens_out_steps_and_sizes(servers, connect, tmp_path):
    pair = servers(2)
    cluster = connect(addresses(pair))
    push(counter(cluster, num_embeddings=16))
    cluster.close()
    pair[0].stop()
    copy = shutil.copytree(pair[0].data_dir, tmp_path / "copy")
    pair[0].start()
    push(counter(cluster := connect(addresses(pair)), num_embeddings=50))
    cluster.close()
    pair[0].data_dir = copy
    pair[0].start()
    cluster = connect(addresses(pair))
    rows = counter(cluster, num_embeddings=16)
    with pytest.raises(rb.DataLost, match=f"different steps.*{WAY_OUT}"):
        push(rows)
    with pytest.raises(rb.TableNotFound, match="no table 'typo'"):
        cluster.accept_loss(["typo"])
    cluster.accept_loss()
    push(rows)
    cluster.save(tmp_path / "saved")
    table = cluster.table("counter")
    assert (values(cluster), table.step, table.config.num_embeddings) == ({2, 3}, 3, 50)


def test_a_mirror_that_may_have_rolled_back_is_sound_after_its_next_round(
    cluster, servers, elsewhere
):
    (server,) = servers()
    pushed(cluster, 2).mirror(target := elsewhere(server.address), with_state=True)
    lose_power(server)
    cluster.mirror(target, with_state=True)
    assert value(pushed(target, 1)) == 3
