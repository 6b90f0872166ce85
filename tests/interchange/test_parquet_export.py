"""`cluster.export(format="parquet")`."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rowbank as rb
from rowbank.interchange import parquet_export
from rowbank.interchange.parquet_folders import folder_name
from tests.checkpoints.support import ROWS, make_bags, train
from tests.interchange.files import (
    assert_holds,
    assert_refused,
    bits,
    small_blocks,  # noqa: F401
)
from tests.recovery.test_rollbacks import lose_power, pushed


def served(table):
    if rows := table.config.num_embeddings:
        return torch.arange(rows), table.read(range(rows))
    return next(table.scan())


def during_the_export(monkeypatch, action):
    """Runs the action once, when some files have been written."""
    calls, batch = [], parquet_export._batch

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            action()
        return batch(*arguments)

    monkeypatch.setattr(parquet_export, "_batch", interrupted)
    monkeypatch.setattr(parquet_export, "_FILE_BYTES", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_export_opens_elsewhere_and_comes_back(cluster, tmp_path, dtype):
    items = {"dtype": dtype, "sharding": rb.sharding.ColumnWise()}
    train(make_bags(cluster, items=items, users={"dtype": dtype}), range(5))
    cluster.export(tmp_path, format="parquet")
    assert 0 < len(cluster.table("items")) < ROWS
    assert len(list((tmp_path / "items").iterdir())) > 1
    for name in ("items", "users"):
        ids, rows = served(cluster.table(name))
        for data in (pd.read_parquet(tmp_path / name), pl.read_parquet(tmp_path / name)):
            assert list(data.columns) == ["id", "vector"] and data["id"].to_list() == ids.tolist()
            assert torch.equal(bits(np.array(data["vector"].to_list(), np.float32)), bits(rows))
        assert_holds(copy := cluster.import_table(f"{name} again", tmp_path / name), ids, rows)
        assert copy.config.dtype == dtype


def test_narrowing_and_choosing(cluster, tmp_path):
    train(make_bags(cluster), range(2))
    cluster.export(tmp_path / "out", ["users"], "bf16", format="parquet")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["users"]
    ids, rows = served(cluster.table("users"))
    assert_holds(cluster.import_table("copy", tmp_path / "out"), ids, rows.bfloat16())

    data = pq.read_table(tmp_path / "out" / "users")  # Someone edits it, and keeps its schema.
    vectors = pa.array(rows.tolist(), data.schema.field(1).type)
    pq.write_table(data.set_column(1, data.schema.field(1), vectors), tmp_path / "edited")
    assert_refused(cluster, tmp_path / "edited", "row 0, is no longer BF16")
    assert_holds(cluster.import_table("edited", tmp_path / "edited", dtype="fp32"), ids, rows)


def test_any_name_gets_a_folder_of_its_own(cluster, tmp_path):
    names = ["..", "../up", "/root", "a/b", "a%2Fb", "_x", "k=v", "*", "é" * 127, "é" * 126, "a.b"]
    for name in names:
        rb.Embedding(cluster, name, 3, 2)
    rb.Embedding(cluster, "empty", 3)
    cluster.export(out := tmp_path / "deep" / "out", format="parquet")
    assert {path.parent.parent for path in tmp_path.rglob("*.parquet")} == {out}
    assert [folder_name(name) for name in ("a.b", "a/b", "..")] == ["a.b", "a%2Fb", "%2E."]
    for name in names:
        found = pl.read_parquet(out / folder_name(name))["vector"].to_list()
        assert found == cluster.table(name).read([0, 1]).tolist()
    empty = cluster.import_table("still empty", out / "empty")
    assert (len(empty), empty.config.embedding_dim) == (0, 3)


def test_it_reads_one_step(cluster, connect, roomy, tmp_path, monkeypatch):
    train(bags := make_bags(cluster), range(3))
    before = {name: served(cluster.table(name)) for name in cluster.tables()}
    during_the_export(monkeypatch, lambda: (train(bags, range(3, 9)), cluster.tables()))
    connect(roomy[:2], read_only=True).export(tmp_path, format="parquet")
    assert cluster.table("users").step == 9
    for name, (ids, rows) in before.items():
        assert_holds(cluster.import_table(f"old {name}", tmp_path / name), ids, rows)


def test_an_interrupted_export_is_not_taken_for_a_whole_one(cluster, tmp_path, monkeypatch):
    def interrupt():
        shutil.copytree(tmp_path / "out", tmp_path / "killed")
        raise KeyboardInterrupt

    train(make_bags(cluster), range(3))
    during_the_export(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        cluster.export(tmp_path / "out", format="parquet")
    assert not list((tmp_path / "out").iterdir())
    folder = tmp_path / "killed" / "items"
    max(folder.glob("part-*")).unlink()  # What is left are whole files, but not all.
    assert list(folder.glob("part-*"))
    assert_refused(cluster, folder, "items is incomplete")
    with pytest.raises(pa.ArrowInvalid, match="incomplete.parquet"):
        pd.read_parquet(folder)
    with pytest.raises(pl.exceptions.PolarsError):
        pl.read_parquet(folder)
    cluster.export(tmp_path / "killed", format="parquet")
    assert_holds(cluster.import_table("copy", folder), *served(cluster.table("items")))


def test_refusals_write_nothing(cluster, tmp_path):
    train(make_bags(cluster), range(2))
    cluster.table("users").write([1], torch.full((1, 6), 1e6))
    cluster.export(tmp_path, ["users"], format="parquet")
    files = set(tmp_path.rglob("*"))
    for options, words in [
        ({}, "users is not empty, and a Parquet export replaces nothing"),
        ({"base": tmp_path}, "always whole; leave out base"),
        ({"dtype": "int8"}, "holds floats; for int8, leave out format"),
        ({"tables": []}, "tables is empty"),
        ({"tables": ["nothing"]}, "has no table 'nothing'"),
        ({"format": "csv"}, "format must be 'rowbank' or 'parquet'"),
    ]:
        with pytest.raises(rb.Error, match=words):
            cluster.export(tmp_path, **{"format": "parquet"} | options)
    with pytest.raises(rb.InvalidInput, match="id 1 of table 'users' .*float16 cannot hold"):
        cluster.export(tmp_path / "narrow", dtype="fp16", format="parquet")
    assert set(tmp_path.rglob("*")) == files | {tmp_path / "narrow"}


def test_a_restart_is_survived_and_a_rollback_refused(
    forked_shards, connect, tmp_path, monkeypatch
):
    (shard,) = forked_shards(1)
    cluster = pushed(connect(shard.address), 2, torch.arange(400))
    (name,) = cluster.tables()
    during_the_export(monkeypatch, shard.start)
    cluster.export(tmp_path / "out", format="parquet")
    assert_holds(cluster.import_table("copy", tmp_path / "out"), *served(cluster.table(name)))
    lose_power(shard)
    with pytest.raises(rb.DataLost, match="accept-loss"):
        connect(shard.address).export(tmp_path / "refused", format="parquet")
    assert not (tmp_path / "refused").exists()
