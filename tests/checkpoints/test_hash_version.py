"""A table keeps the hashes that it was made with, whatever a release gives to new tables."""

import pytest

import rowbank as rb
from rowbank.checkpoint import manifest as manifests
from rowbank.tables import catalog
from tests.checkpoints.support import assert_same, everything, make_bags, manifest, reseal, train


@pytest.fixture
def bags(cluster, monkeypatch):
    """Tables of version 1, under a client that gives new tables version 2."""
    bags = make_bags(cluster)
    train(bags, range(2))
    for module in (catalog, manifests):
        monkeypatch.setattr(module, "HASH_VERSION", 2)
    return bags


def versions(folder):
    return [table["hash_version"] for table in manifest(folder)["tables"]]


def test_a_later_release_keeps_a_tables_version(cluster, bags, elsewhere, roomy, tmp_path):
    cluster.save(tmp_path / "base")
    body = manifest(tmp_path / "base")
    assert body["hash_version"] == 1 and versions(tmp_path / "base") == [1, 1]
    for table in body["tables"]:  # Version 1 of the format allows this.
        del table["hash_version"]
    reseal(tmp_path / "base", body)
    train(bags, [2])
    cluster.save(tmp_path / "later", base=tmp_path / "base")
    assert manifest(tmp_path / "later")["base"] and versions(tmp_path / "later") == [1, 1]

    copy = elsewhere(roomy[1:])
    with pytest.raises(rb.InvalidInput, match="unknown hash version 2"):
        rb.Embedding(copy, "new", 4)
    copy.load(tmp_path / "later")
    assert_same(everything(copy, tmp_path), everything(cluster, tmp_path))
    copy.export(tmp_path / "served")
    assert versions(tmp_path / "served") == [1, 1]


def test_each_table_has_its_own_version(cluster, bags, tmp_path):
    cluster.save(tmp_path / "base")
    cluster.save(tmp_path / "later", base=tmp_path / "base")
    body = manifest(tmp_path / "base")
    body["hash_version"] = body["tables"][1]["hash_version"] = 2
    reseal(tmp_path / "base", body)
    cluster.load(tmp_path / "base", ["items"])
    # It replaces a table of version 1, and is not passed off as one to these shards.
    with pytest.raises(rb.InvalidInput, match="'users' uses the unknown hash version 2"):
        cluster.load(tmp_path / "base", ["users"])
    with pytest.raises(rb.CheckpointError, match="is not the base"):
        cluster.load(tmp_path / "later", ["users"])
