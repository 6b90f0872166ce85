"""Importing Parquet as pandas, Polars and Spark write it."""

import importlib.util

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import rowbank as rb
from rowbank.interchange.repeats import repeated_id
from tests.interchange.files import (
    assert_holds,
    assert_refused,
    small_blocks,  # noqa: F401
    write_parquet,
)

ROWS = torch.randn(50, 4, generator=torch.Generator().manual_seed(1))
IDS = [(n * 37 % 50 - 20) * 2**57 + n for n in range(50)]
WORDS = [f"wört {n}" for n in range(50)]


def frame(**columns):
    return pd.DataFrame(columns | {"emb": list(ROWS.numpy())})


PANDAS = {
    "plain": (frame(item=IDS, score=0.5), IDS),
    "shuffled": (frame(item=IDS).sample(frac=1, random_state=0), IDS),
    "python floats": (frame(item=IDS).assign(emb=ROWS.tolist()), IDS),
    "nullable": (frame(item=pd.array(IDS, "Int64")), IDS),
    "small integers": (frame(item=np.arange(-25, 25, dtype=np.int8)), range(-25, 25)),
    "unsigned": (frame(item=np.array(IDS).view(np.uint64)), IDS),
    "strings": (frame(word=WORDS), rb.hash_ids(WORDS)),
    "categories": (frame(word=pd.Categorical(WORDS)), rb.hash_ids(WORDS)),
    "named index": (frame(item=IDS).set_index("item"), IDS),
    "index of integers": (frame().set_axis(IDS), IDS),
    "index of strings": (frame().set_axis(WORDS), rb.hash_ids(WORDS)),
    "named range": (frame().set_axis(pd.RangeIndex(7, 107, 2, name="item")), range(7, 107, 2)),
    "row numbers": (frame(), range(50)),
}


@pytest.mark.parametrize("case", PANDAS)
def test_pandas(cluster, tmp_path, case):
    data, ids = PANDAS[case]
    data.to_parquet(tmp_path / "t.pq", row_group_size=17)
    assert_holds(table := cluster.import_table("t", tmp_path / "t.pq"), ids, ROWS)
    assert (table.config.num_embeddings, table.config.dtype) == (None, torch.float32)


@pytest.mark.parametrize("vector", [pl.List(pl.Float64), pl.Array(pl.Float32, 4)])
@pytest.mark.parametrize("key", [pl.String, pl.Categorical, pl.Enum(WORDS[::-1]), pl.Binary])
def test_polars(cluster, tmp_path, key, vector):
    data = pl.DataFrame({"a.b": WORDS, "v": ROWS.tolist()}).cast({"a.b": key, "v": vector})
    data.write_parquet(tmp_path / "t.parquet")
    assert_holds(cluster.import_table("t", tmp_path / "t.parquet"), rb.hash_ids(WORDS), ROWS)


def test_partitioned_folders(cluster, tmp_path):
    days = [n % 3 for n in range(50)]
    frame(item=IDS, day=days).to_parquet(tmp_path / "pandas", partition_cols=["day"])
    data = pl.DataFrame({"item": IDS, "day": days, "emb": ROWS.numpy()})
    data.write_parquet(tmp_path / "polars", partition_by="day")
    for name in ("pandas", "polars"):
        assert_holds(cluster.import_table(name, tmp_path / name), IDS, ROWS)


def test_a_tensor_column(cluster, tmp_path):
    vectors = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS.half().numpy())
    table = cluster.import_table("t", write_parquet(tmp_path / "t.parquet", IDS, vectors))
    assert_holds(table, IDS, ROWS.half())
    assert table.config.dtype == torch.float16


def test_a_folder_laid_out_as_spark_does(cluster, tmp_path):
    for n in range(5):
        name, own = f"part-0000{n}-c000.snappy.parquet", slice(10 * n, 10 * n + 10)
        folder = tmp_path / f"day={n % 2}" / "_kind=a"
        write_parquet(folder / name, IDS[own], ROWS[own], flavor="spark", store_schema=False)
        (folder / f".{name}.crc").write_bytes(b"crc\0")
    write_parquet(tmp_path / "day=0" / "000000_0", [], [])
    (tmp_path / "README.md").write_text("Vectors of items.")
    (tmp_path / "_temporary").mkdir()
    assert_refused(cluster, tmp_path, "is incomplete: the job that writes it has not ended")
    (tmp_path / "_SUCCESS").touch()
    write_parquet(tmp_path / "_metadata", IDS, ROWS)
    assert_holds(cluster.import_table("t", tmp_path), IDS, ROWS)
    (tmp_path / "_delta_log").mkdir()
    assert_refused(cluster, tmp_path, "Delta or Hudi table")


def test_the_vectors_of_spark_ml(cluster, tmp_path):
    fields = [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32()))]
    kind = pa.struct([*fields, ("values", pa.list_(pa.float64()))])
    rows, vectors = ROWS.clone(), []
    for n, row in enumerate(rows):
        kept = [at for at in range(4) if n >> at & 1]
        if n % 3:
            vectors.append({"type": 1, "values": row.tolist()})
        else:
            vectors.append({"type": 0, "size": 4, "indices": kept, "values": row[kept].tolist()})
            row[[at for at in range(4) if at not in kept]] = 0
    path = write_parquet(tmp_path / "t.parquet", IDS, pa.array(vectors, kind))
    assert_holds(cluster.import_table("t", path), IDS, rows)
    for change, words in [
        ({"size": 5}, "has a vector of 5 values"),
        ({"indices": [0, 4]}, "has an index outside"),
        ({"indices": [0]}, "does not have an index for each"),
        ({"values": [None, 1.0]}, "has a null"),
    ]:
        bad = pa.array([*vectors[:35], vectors[3] | change, *vectors[36:]], kind)
        assert_refused(cluster, write_parquet(path, IDS, bad), f"t.parquet, row 35, {words}")


def test_ambiguous_columns_are_named_by_the_user(cluster, tmp_path):
    path = tmp_path / "t.parquet"
    frame(id=IDS, title=WORDS, old=(-ROWS).tolist(), tags=[[1]] * 50).to_parquet(path)
    assert_refused(cluster, path, r"ids: \['id', 'title'\]; name one with id_column \(--id-column")
    assert_refused(cluster, path, r"vectors: \['old', 'emb'\]; name one", id_column="id")
    assert_refused(cluster, path, "no column 'ID' of .* It has 'id' .int64", id_column="ID")
    assert_refused(cluster, path, "no column 'tags' of lists", id_column="id", vector_column="tags")
    assert_refused(cluster, path, "is Parquet, so it has no key", "emb")
    table = cluster.import_table("t", path, id_column="title", vector_column="old")
    assert_holds(table, rb.hash_ids(WORDS), -ROWS)


def test_ids_that_became_floats_are_not_replaced_by_row_numbers(cluster, tmp_path):
    frame(item=[None, *range(49)]).to_parquet(path := tmp_path / "t.parquet")
    assert_refused(cluster, path, r"no column of integers or strings.*'item' \(double\)")
    assert_holds(cluster.import_table("t", path, id_column="__index_level_0__"), range(50), ROWS)


@pytest.mark.parametrize(
    ("key", "vector", "words"),
    [
        (None, [1.0] * 4, "has a null id"),
        (99, None, "has a null vector"),
        (99, [1.0, None, 1.0, 1.0], "has a null or a NaN in its vector"),
        (99, [1.0] * 3, "has a vector of 3 values, where the first row has 4"),
        (99, [], "has a vector of 0 values"),
        (99, [1.0, float("nan"), 1.0, 1.0], "has the value nan"),
        (99, [1.0, 1.0, 1.0, 1e300], r"has 1e\+300, which torch.float32 cannot hold"),
        (IDS[33], [1.0] * 4, f"repeats the id {IDS[33]} of .*part-2.parquet, row 33;"),
        (5, [1.0] * 4, "repeats the id 5 of .*part-10.parquet, row 5;"),
    ],
)
def test_a_bad_row_is_named(cluster, tmp_path, key, vector, words):
    ids, vectors = list(range(100, 150)), ROWS.tolist()
    ids[5], ids[37], vectors[37] = 5, key, vector
    write_parquet(tmp_path / "part-2.parquet", IDS, ROWS)
    write_parquet(tmp_path / "part-10.parquet", ids, vectors, row_group_size=15)
    assert_refused(cluster, tmp_path, f"part-10.parquet, row 37, {words}")


def test_bad_rows_from_polars(cluster, tmp_path):
    path, vectors = tmp_path / "t.parquet", ROWS.tolist()
    for words, ids, rows in [
        (
            "row 31, repeats the id 'wört 2' of .*row 2;",
            [*WORDS[:31], WORDS[2], *WORDS[32:]],
            vectors,
        ),
        ("row 31, has a null id", [*WORDS[:31], None, *WORDS[32:]], vectors),
        ("row 31, has a null vector", WORDS, [*vectors[:31], None, *vectors[32:]]),
    ]:
        schema = {"id": pl.Categorical, "v": pl.Array(pl.Float32, 4)}
        pl.DataFrame({"id": ids, "v": rows}, schema).write_parquet(path)
        assert_refused(cluster, path, words)


def test_text_that_is_not_utf_8(cluster, tmp_path):
    ids = pa.array([word.encode("latin-1" if word == "wört 31" else "utf-8") for word in WORDS])
    path = write_parquet(tmp_path / "t.parquet", ids.view(pa.string()), ROWS)
    assert_refused(cluster, path, "t.parquet, row 31, has an id that is not UTF-8")


def test_files_that_do_not_belong_together(cluster, tmp_path):
    write_parquet(tmp_path / "t" / "a.parquet", IDS, ROWS)
    other = write_parquet(tmp_path / "t" / "b.parquet", WORDS, ROWS)
    assert_refused(cluster, tmp_path / "t", "b.parquet has strings as ids .* has integers")
    write_parquet(other, range(11, 61), ROWS[:, :2])
    assert_refused(cluster, tmp_path / "t", "b.parquet, row 0, has a vector of 2 values")
    write_parquet(tmp_path / "u" / "a.parquet", WORDS, ROWS)
    assert_refused(cluster, tmp_path, "folders that are not partitions")
    assert_refused(cluster, other, "b.parquet, row 19, has the id 30, which", num_embeddings=30)
    (tmp_path / "empty").mkdir()
    assert_refused(cluster, tmp_path / "empty", "has no Parquet or safetensors files")


def test_cut_and_damaged_files(cluster, tmp_path):
    write_parquet(tmp_path / "a.parquet", range(50), ROWS)
    options = {"row_group_size": 25, "write_page_checksum": True, "use_dictionary": False}
    path = write_parquet(tmp_path / "b.parquet", range(50, 100), ROWS, compression=None, **options)
    whole = path.read_bytes()
    for size in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert_refused(cluster, tmp_path, "b.parquet is cut short.*no row can be read")
    path.write_bytes(whole.replace(ROWS[40].double().numpy().tobytes(), bytes(32)))
    assert_refused(cluster, tmp_path, "b.parquet is cut short, damaged .* from row 20 on")


def test_a_repeat_is_found_wherever_it_is():
    ids = np.array([0, -1, 2**63 - 1, -(2**63), *IDS])
    assert repeated_id(np.array_split(ids, 9), len(ids)) is None
    for repeated in ids:
        assert repeated_id([*np.array_split(ids, 9), repeated[None]], len(ids) + 1) == repeated


def test_without_pyarrow(cluster, tmp_path, monkeypatch):
    path, find = write_parquet(tmp_path / "t.parquet", IDS, ROWS), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "pyarrow" else find(n))
    with pytest.raises(rb.Error, match=r"install rowbank\[parquet\]"):
        cluster.import_table("t", path)
    with pytest.raises(rb.Error, match=r"install rowbank\[parquet\]"):
        cluster.export(tmp_path, format="parquet")
