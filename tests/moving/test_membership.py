"""Shards that have had another life: stale lists of addresses, and used shards that join."""

import shutil

import pytest

import rowbank as rb
from rowbank.net.link import Link
from tests.servers import addresses
from tests.training.pushes import counter, push, value


def test_a_retired_shard_that_was_listed_learns_of_later_reshards(servers, connect, command):
    first, second, third, fourth = servers(4)
    push(counter(cluster := connect(first.address)))
    cluster.reshard(second.address)
    cluster.reshard(third.address)
    second.stop()
    assert value(connect(first.address, timeout=5)) == 1
    assert command("reshard", "--shards", first.address, "--to", fourth.address).wait(60) == 0
    third.stop()
    assert value(connect(first.start().address, timeout=5)) == 1


def test_a_stale_list_never_opens_an_empty_cluster(servers, connect):
    first, second, third = servers(3)
    push(counter(cluster := connect(first.address)))
    cluster.reshard(second.address)
    connect(second.address).reshard(third.address)
    second.stop()
    with pytest.raises(rb.ShardUnavailable):
        connect(first.address, timeout=1)
    shutil.rmtree(second.data_dir)
    second.start()
    for stale in ([first], [first, second], [second, first]):
        with pytest.raises(rb.DataLost, match="List the cluster's present shards"):
            connect(addresses(stale), timeout=10)
    assert value(connect(addresses([second, third]))) == 1


def test_a_used_shard_that_joins_fences_no_trainer(servers, connect):
    pair = servers(2)
    for _ in range(3):
        push(counter(trial := connect(pair[1].address)))
        trial.drop_table("counter")
        trial.close()
    push(rows := counter(cluster := connect(pair[0].address)))
    connect(pair[0].address, namespace="operator").reshard(addresses(pair))
    push(rows)
    assert value(cluster) == 2 and len(cluster.addresses) == 2


def test_a_reshard_makes_no_call_for_a_dropped_namespace(servers, connect, monkeypatch):
    pair = servers(2)
    counter(idle := connect(pair[0].address, namespace="dropped"))
    idle.drop_namespace("dropped")
    push(counter(cluster := connect(pair[0].address)))
    calls, exchange = [], Link.exchange

    def noting(link, method, *rest):
        calls.append((link.shared_header.namespace, method))
        return exchange(link, method, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Link, "exchange", noting)
        cluster.reshard(addresses(pair))
    assert (cluster.namespace, "Scan") in calls and "dropped" not in dict(calls)
    push(counter(idle))  # Its job was handed over all the same.
    assert value(idle) == value(cluster) == 1
