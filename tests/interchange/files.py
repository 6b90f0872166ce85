"""What the tests of imports and Parquet exports share."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rowbank as rb
from rowbank.interchange import parquet_export, repeats, sources
from rowbank.tables import pages


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Makes a few dozen rows take several blocks, files and sorted runs."""
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 400)
    monkeypatch.setattr(repeats, "_IDS_AT_ONCE", 16)
    monkeypatch.setattr(pages, "_PAGE_BYTES", 1000)
    monkeypatch.setattr(parquet_export, "_FILE_BYTES", 500)


def bits(rows):
    return torch.as_tensor(rows).float().contiguous().view(torch.int32)


def assert_holds(table, ids, rows):
    """The table has just these rows, bit for bit."""
    assert len(table) == len(rows)
    assert torch.equal(bits(table.read(ids, missing="error")), bits(rows))


def assert_refused(cluster, source, words, *arguments, **options):
    """The import fails in those words, and leaves no table, hidden or not."""
    before = cluster._catalog.survey().states.keys()
    with pytest.raises((rb.InvalidInput, rb.CheckpointError), match=words):
        cluster.import_table("refused", source, *arguments, **options)
    assert cluster._catalog.survey().states.keys() == before


def write_parquet(path, ids, vectors, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    vectors = vectors.tolist() if isinstance(vectors, torch.Tensor) else vectors
    ids = ids if isinstance(ids, pa.Array) else pa.array(list(ids))
    pq.write_table(pa.table({"id": ids, "vector": vectors}), path, **options)
    return path
