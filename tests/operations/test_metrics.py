"""Prometheus metrics, against what happened, the dashboard and the manual."""

import re

import pytest

from tests.operations.support import ROOT, Scrape, dashboard_targets, train

TIERS = ("hot", "warm", "cold")


def test_the_metrics_tell_what_the_shard_did(watched, connect):
    metric = Scrape(watched.metrics)
    stats = connect([watched.address], namespace="default").stats()
    (shard,), table = stats["shards"], stats["tables"]["items"]

    assert (
        metric("rowbank_table_step", rowbank_namespace="default", table="items")
        == table["step"]
        == 7
    )
    assert metric("rowbank_table_rows", table="items") == table["rows"] == 3000
    for tier in TIERS:
        assert metric("rowbank_tier_rows", tier=tier) == shard[f"{tier}_rows"] > 0
        assert metric("rowbank_table_rows", tier=tier, table="items") == table[f"{tier}_rows"]
    for tier in TIERS[:2]:
        assert metric("rowbank_tier_budget_bytes", tier=tier) == 16 << 10
        assert 0 < metric("rowbank_tier_bytes", tier=tier) <= 16 << 10
        assert metric("rowbank_tier_hits_total", tier=tier) == shard[f"{tier}_hits"] > 0
        assert metric("rowbank_tier_evictions_total", tier=tier) > 0
    requested = 2 * 3000 + 2 * 600 + 3 * 50
    assert metric("rowbank_requested_rows_total") == requested
    assert shard["hit_rate"] == pytest.approx(shard["hot_hits"] / requested)
    assert metric("rowbank_cold_reads_total") > 0 < metric("rowbank_cold_writes_total")
    assert metric("rowbank_call_seconds_count", method="Lookup") == 7
    assert metric("rowbank_call_errors_total", method="Stage", error="InvalidInput") == 1
    assert metric("rowbank_log_bytes") > 32 * requested


def test_waiting_is_charged_to_the_late_rank(watched):
    samples = Scrape(watched.metrics).samples
    waits = {s.labels["rank"]: s.value for s in samples if s.name.endswith("wait_seconds_total")}
    assert waits.keys() == {"1"} and waits["1"] > 0


def test_client_and_shard_count_the_same_bytes(watched, connect):
    before = Scrape(watched.metrics)
    cluster = connect([watched.address])
    cluster.tables()
    client = cluster.stats()["client"]
    after = Scrape(watched.metrics)

    def grew(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert grew("rowbank_wire_bytes_total", direction="received") == client["bytes_sent"] > 0
    assert grew("rowbank_wire_bytes_total", direction="sent") == client["bytes_received"] > 0
    assert grew("rowbank_call_seconds_count") == client["calls"]


def test_everything_that_the_dashboard_names_is_exported(watched):
    samples = Scrape(watched.metrics).samples
    targets = dashboard_targets()
    assert len(targets) > 10
    for target in targets:
        names = set(re.findall(r"\b(?:rowbank|process)_\w+", target["expr"])) - {
            "rowbank_namespace"
        }
        assert names and names <= {sample.name for sample in samples}
        groups = ",".join(re.findall(r"by \((.*?)\)", target["expr"]))
        labels = re.findall(r"\w+", groups) + re.findall(r"{{(\w+)}}", target["legendFormat"])
        exported = {label for s in samples if s.name in names for label in s.labels}
        assert set(labels) <= exported | {"instance"}, target


def test_the_manual_lists_exactly_the_exported_metrics(watched):
    listed = re.findall(r"^\| `(rowbank_\w+)` \|", (ROOT / "docs/operations.md").read_text(), re.M)
    families = Scrape(watched.metrics).families
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(listed) == {name for name in names if name.startswith("rowbank_")}


def test_names_stay_text_in_metrics_and_never_become_paths(watched, connect):
    namespace, name = "../../escaped", '/escaped"} 1\nrowbank_forged{a="\\ \x1b[2J 表'
    cluster = connect([watched.address], namespace=namespace)
    train(cluster, name, rows=5)
    metric = Scrape(watched.metrics)
    assert sum(len(ids) for ids, _ in cluster.table(name).scan()) == 5
    cluster.drop_table(name)

    assert metric("rowbank_table_rows", rowbank_namespace=namespace, table=name) == 5
    assert not any("forged" in sample.name for sample in metric.samples)
    assert not list(watched.data_dir.parent.rglob("*escaped*"))
    assert not list(watched.data_dir.parents[1].glob("*escaped*"))
