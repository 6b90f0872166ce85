"""A table of 2 GiB comes in from each format and goes out to Parquet, in bounded memory."""

import json
import shutil

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

import rowbank as rb
from tests.interchange.files import bits
from tests.models.test_programs import run
from tests.servers import addresses

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]
ROWS, DIM = 1 << 22, 128


def npy(folder, rows):
    np.save(folder / "rows.npy", rows.numpy())
    return torch.arange(ROWS), rows, [folder / "rows.npy"]


def safetensors(folder, rows):
    """In two pieces, each larger than the process may grow."""
    files = {f"e.shard_{n}.weight": f"{n}.safetensors" for n in range(2)}
    for (key, name), piece in zip(files.items(), rows.chunk(2)):
        save_file({key: piece}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return torch.arange(ROWS), rows, [folder, "--key=e.shard_*.weight"]


def fp8(folder, rows):
    stored, scale = rows.to(torch.float8_e4m3fn), torch.rand(ROWS, 1)
    save_file({"e.weight": stored, "e.weight_scale": scale}, folder / "model.safetensors")
    return torch.arange(ROWS), stored.float().mul_(scale), [folder]


def one_row_group(folder, rows):
    ids = torch.randperm(ROWS) * (2**41 + 1) - 2**62
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(rows.view(-1).numpy()), DIM)
    data = pa.table({"item": ids.numpy(), "emb": vectors})
    pq.write_table(data, folder / "t.parquet", row_group_size=ROWS)
    assert pq.read_metadata(folder / "t.parquet").num_row_groups == 1
    return ids, rows, [folder / "t.parquet"]


def strings_from_polars(folder, rows):
    words = [f"word {n}" for n in range(ROWS)]
    pl.DataFrame({"word": words, "emb": rows.numpy()}).write_parquet(folder / "t.parquet")
    return rb.hash_ids(words), rows, [folder]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("write", [npy, safetensors, fp8, one_row_group, strings_from_polars])
def test_two_gibibytes_in_and_out(folder, servers, write):
    def measured(*arguments):
        said = run("-m", "tests.interchange.measured", *arguments, shards=shards)
        seconds, growth = json.loads(said.splitlines()[-1])
        print(f"{write.__name__}: {arguments[0]} took {seconds:.1f} s, and grew {growth:.0f} MiB")
        assert growth < 512

    shards = addresses(servers(2, hot_memory="3GiB"))
    (source := folder / "in").mkdir()
    ids, rows, arguments = write(source, torch.randn(ROWS, DIM))
    measured("import", "t", *arguments)
    shutil.rmtree(source)
    measured("export", folder / "out", "--format=parquet")
    order, done = np.argsort(ids.numpy().view(np.uint64)), 0
    for path in sorted((folder / "out" / "t").iterdir()):
        part = pl.read_parquet(path)
        own, done = order[done : done + len(part)], done + len(part)
        assert np.array_equal(part["id"].to_numpy(), ids[own])
        assert torch.equal(bits(part["vector"].to_numpy().copy()), bits(rows[own]))
    assert done == ROWS
