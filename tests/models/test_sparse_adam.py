"""A table marked with torch's SparseAdam, where gradients are small enough for eps to matter."""

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as mark

import rowbank as rb
from tests.models.plain import close, rows_of


def test_sparse_adam_gives_torchs_numbers(cluster, connect, roomy, tmp_path):
    def make():
        torch.manual_seed(0)
        return nn.Embedding(12, 4, sparse=True)

    def train(modules, steps):
        for step in steps:
            torch.manual_seed(step)
            ids, gradient = torch.randint(12, (5,)), torch.randn(5, 4) * 1e-7
            for module in (local, *modules):
                module(ids).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

    local, remote = make(), make()
    optimizer = torch.optim.SparseAdam(local.parameters(), lr=0.1)
    mark(torch.optim.SparseAdam, remote.parameters(), {"lr": 0.1})
    remote = rb.offload(remote, cluster)
    adam = rb.offload(make(), cluster, rb.optim.Adam(0.1), overrides={"*": {"name": "adam"}})
    train([remote, adam], range(6))
    close(rows_of(cluster, "embedding", 12), local.weight.detach())
    assert (rows_of(cluster, "adam", 12) - local.weight).abs().max() > 0.05

    # The mode and the step are stored, so a later job goes on in the same way.
    cluster.save(tmp_path)
    later = connect(roomy[2:], namespace=f"{cluster.namespace}-later")
    later.load(tmp_path)
    stored = later.table("embedding").config.optimizer
    train([rb.offload(make(), later, stored, if_exists="attach")], range(6, 9))
    close(rows_of(later, "embedding", 12), local.weight.detach())

    with pytest.raises(rb.InvalidInput, match="eps_mode of Adam"):
        rb.optim.Adam(eps_mode="sparse")
