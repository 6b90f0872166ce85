"""One of two ranks, which import a table, meet refusals, train and export."""

import pytest
import torch

import rowbank as rb


def take_part(rank, shards, namespace, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    with rb.connect(shards, namespace, reduction="sum") as cluster:
        assert len(cluster.import_table("t", folder / "rows.npy")) == 20
        with pytest.raises(rb.InvalidInput, match="'t' already exists"):
            cluster.import_table("t", folder / "rows.npy")
        rows = rb.Embedding(cluster, "t", 4, 20, optimizer=rb.optim.SGD(lr=1))
        rows(torch.tensor([rank])).sum().backward()
        with pytest.raises(rb.InvalidInput, match="bad.npy, row 7"):
            cluster.import_table("bad", folder / "bad.npy")
        rows(torch.tensor([rank])).sum().backward()
        cluster.export(folder / "out", format="parquet")
        assert [path.name[:5] for path in (folder / "out" / "t").iterdir()] == ["part-"]
    torch.distributed.destroy_process_group()
