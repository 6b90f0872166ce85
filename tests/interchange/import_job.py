"""Every rank imports a table, meets a refusal, trains and exports. For torchrun."""

import sys
from pathlib import Path

import pytest
import torch

import rowbank as rb

if __name__ == "__main__":
    folder, namespace = Path(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    with rb.connect(namespace=namespace, reduction="sum") as cluster:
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
