"""An import among jobs, modules, commands and URLs."""

import copy
import io
import re
import sys
import threading

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save
from typer.testing import CliRunner

import rowbank as rb
from rowbank.cli import app
from rowbank.interchange.creating import create_table
from rowbank.tables.rows import RowBlock
from tests.checkpoints import object_store
from tests.interchange.files import (
    assert_holds,
    assert_refused,
    small_blocks,  # noqa: F401
    write_parquet,
)
from tests.interchange.import_job import take_part
from tests.recovery.forked import Forked

ROWS = torch.arange(80.0).reshape(20, 4).sub(30).div(16)


@pytest.fixture
def npy(tmp_path):
    """The path of the rows. Beside it is "bad.npy", with a NaN in row 7."""
    np.save(tmp_path / "rows.npy", ROWS.numpy())
    np.save(tmp_path / "bad.npy", ROWS.index_fill(0, torch.tensor(7), torch.nan).numpy())
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
@pytest.mark.parametrize("source", ["npy", "bounded", "open"])
def test_it_trains_under_the_users_optimizer(cluster, npy, tmp_path, kind, source):
    path = npy if source == "npy" else write_parquet(tmp_path / "t.parquet", range(20), ROWS)
    cluster.import_table("0", path, **{"num_embeddings": 20} if source == "bounded" else {})
    plain = torch.nn.Sequential(torch.nn.Embedding(20, 4), torch.nn.Linear(4, 1))
    overrides = {"0": {"num_embeddings": None}} if source == "open" else None
    model = rb.offload(copy.deepcopy(plain), cluster, overrides=overrides, if_exists="attach")
    plain[0].weight.data.copy_(ROWS)
    for own in (plain, model):
        optimizer = kind(own.parameters(), lr=0.05)
        for step in range(4):
            own(torch.tensor([step, 9, 2 * step])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not torch.equal(plain[0].weight, ROWS)
    torch.testing.assert_close(cluster.table("0").read(range(20)), plain[0].weight.data)


def test_it_trains_under_a_rule_of_its_own(cluster, npy):
    rule, sharding = rb.optim.Adagrad(lr=0.5), rb.sharding.ColumnWise()
    cluster.import_table("plain", npy)
    with pytest.raises(rb.InvalidInput, match="trained with SGD, not Adagrad.*reset_optimizer"):
        rb.Embedding(cluster, "plain", 4, 20, optimizer=rule)
    cluster.table("plain").reset_optimizer(rule)
    table = cluster.import_table("ready", npy, optimizer=rule, sharding=sharding)
    assert table.config.sharding == sharding
    for name in ("plain", "ready"):
        rb.Embedding(cluster, name, 4, 20, optimizer=rule)(torch.tensor([3])).sum().backward()
        assert_holds(cluster.table(name), range(20), ROWS - 0.5 * (torch.arange(20) == 3)[:, None])


def test_resuming_never_discards_imported_rows(cluster, npy, tmp_path):
    cluster.import_table("t", npy)
    rb.Embedding(cluster, "t", 4, 20, optimizer=rb.optim.SGD())(torch.tensor([3])).sum().backward()
    with pytest.raises(rb.CheckpointError, match="imported, so it was left as it is"):
        cluster.resume(tmp_path / "no checkpoint")
    assert torch.equal(cluster.table("t").read(range(4, 20)), ROWS[4:])


def test_a_terminal_shows_progress(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    monkeypatch.setenv("TERM", "xterm")
    terminal.isatty = lambda: True
    cluster.import_table("t", write_parquet(tmp_path / "t.parquet", range(20), ROWS))
    cluster.export(tmp_path / "out", format="parquet")
    for action in ("checking ids", "importing", "exporting"):
        assert re.search(f"{action}.*100%.*20 rows", terminal.getvalue())


def test_settings(cluster, npy):
    settings = {"num_embeddings": None, "admit_after": 3, "expire_after_steps": 5}
    assert_holds(table := cluster.import_table("t", npy, **settings), range(20), ROWS)
    assert {name: getattr(table.config, name) for name in settings} == settings
    assert_refused(cluster, npy, "num_embeddings=19 has no room for row 19", num_embeddings=19)
    assert_refused(cluster, npy, "'column' is none of a table's settings", column="x")
    assert_refused(cluster, npy, "dtype must be", dtype="int8")


def test_a_refused_import_fences_no_job(cluster, connect, roomy, npy, tmp_path):
    rows = rb.Embedding(cluster, "t", 4, init=rb.init.Constant(0), optimizer=rb.optim.SGD(lr=1))
    other = connect(roomy[:2])
    with pytest.raises(rb.InvalidInput, match="'t' already exists, so .*rows.npy was not imported"):
        other.import_table("t", npy)
    assert_refused(other, tmp_path / "bad.npy", "row 7")
    assert_refused(other, write_parquet(tmp_path / "t.parquet", [1, 1], ROWS[:2]), "repeats")
    with pytest.raises(rb.AccessDenied):
        connect(roomy[:2], read_only=True).import_table("new", npy)
    rows(torch.tensor([1])).sum().backward()
    assert_holds(cluster.table("t"), [1], -torch.ones(1, 4))
    assert_holds(other.import_table("new", npy), range(20), ROWS)


def test_nobody_sees_a_part_of_a_table(cluster, connect, roomy):
    reader, seen = connect(roomy[:2], read_only=True), []

    def blocks(starts=(0, 10)):
        for start in starts:
            yield RowBlock(np.arange(start, start + 10), ROWS[start : start + 10])
            seen.append(reader.tables())

    with pytest.raises(rb.InvalidInput, match="gave 20 rows, and the shards hold 15"):
        create_table(cluster._catalog, rb.Table("t", 4), lambda: blocks((0, 5)))
    assert not cluster._catalog.survey().states
    create_table(cluster._catalog, rb.Table("t", 4), blocks)
    assert seen == [[]] * 4
    assert_holds(reader.table("t"), range(20), ROWS)


def test_rows_that_spill_are_all_counted(connect, cramped, tmp_path):
    rows = torch.randn(600, 4)
    path = write_parquet(tmp_path / "t.parquet", range(600), rows)
    table = connect(cramped[:3]).import_table("t", path, sharding=rb.sharding.RowWise())
    assert_holds(table, range(600), rows)


def test_every_rank_calls(connect, roomy, namespace, npy, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [Forked(tmp_path / "log", take_part, n, roomy[:2], namespace, tmp_path) for n in (0, 1)]
    try:
        assert [rank.wait(100) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    finally:
        for rank in ranks:
            rank.kill()
    assert connect(roomy[:2]).tables() == ["t"]
    found = np.stack(pd.read_parquet(tmp_path / "out" / "t")["vector"])
    assert np.array_equal(found, ROWS - 2 * (torch.arange(20) < 2)[:, None])


def test_the_commands(cluster, roomy, namespace, tmp_path):
    def rowbank(*arguments):
        shared = (f"--shards={','.join(roomy[:2])}", f"--namespace={namespace}")
        return CliRunner().invoke(app, [*map(str, arguments), *shared], catch_exceptions=False)

    data = pd.DataFrame({"a": range(20), "b": "x", "v": ROWS.tolist(), "w": (-ROWS).tolist()})
    data.to_parquet(tmp_path / "t.parquet")
    options = ("--id-column=a", "--vector-column=w", "--dtype=fp16", "--num-embeddings=20")
    said = rowbank("import", "t", tmp_path / "t.parquet", *options).output
    assert said.startswith("imported 20 rows of 4 values")
    assert (cluster.table("t").config.dtype, len(cluster.table("t"))) == (torch.float16, 20)
    (tmp_path / "m.safetensors").write_bytes(save({"a": ROWS, "b": 2 * ROWS}))
    rowbank("import", "u", tmp_path / "m.safetensors", "--key=b")
    rowbank("export", tmp_path / "out", "--format=parquet")
    for name, rows in (("t", -ROWS), ("u", 2 * ROWS)):
        assert np.array_equal(np.stack(pd.read_parquet(tmp_path / "out" / name)["vector"]), rows)


@pytest.fixture
def bucket(monkeypatch):
    """The tests' S3, taught to answer for a range of bytes."""
    asked, serve = threading.local(), object_store._Handler.do_GET

    def serve_range(handler):
        asked.range = handler.headers["Range"]
        serve(handler)

    def answer(request):
        status, body = object_store.ObjectStore.answer(store, request)
        if status == 200 and request.method == "GET" and getattr(asked, "range", None):
            first, last = map(int, asked.range.removeprefix("bytes=").split("-"))
            return 206, body[first : last + 1]
        return status, body

    monkeypatch.setattr(object_store._Handler, "do_GET", serve_range)
    with object_store.serving() as store:
        store.answer = answer
        yield "s3://bucket"


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_urls(cluster, request, namespace, npy, store):
    root = request.getfixturevalue("bucket") if store == "s3" else f"memory://{namespace}"
    fp8, files = ROWS.to(torch.float8_e5m2), fsspec.core.url_to_fs(root)[0]
    files.pipe_file(f"{root}/rows.npy", npy.read_bytes())
    files.pipe_file(f"{root}/model/a.safetensors", save({"w.0": fp8[:5], "w.1": fp8[5:].clone()}))
    files.pipe_file(f"{root}/model/b.safetensors", save({"w.0_scale": torch.tensor(3.0)}))
    files.pipe_file(f"{root}/model/c.safetensors", save({"w.1_scale": torch.full((15,), 3.0)}))
    assert_holds(cluster.import_table("a", f"{root}/rows.npy"), range(20), ROWS)
    assert_holds(cluster.import_table("b", f"{root}/model/", "w.*"), range(20), 3 * fp8.float())
    cluster.export(f"{root}/out", format="parquet")
    assert_holds(cluster.import_table("c", f"{root}/out/a"), range(20), ROWS)
    assert_refused(cluster, f"{root}/absent", "absent is missing")
    with pytest.raises(rb.CheckpointError, match="is not empty"):
        cluster.export(f"{root}/out", format="parquet")
