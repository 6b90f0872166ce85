"""TorchRec's collections under optimizer="follow"."""

import pytest
import torch
import torchrec
from torch import nn
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from tests.follow.test_few_calls import calls_of
from tests.follow.twins import assert_twins


class Collections(nn.Module):
    def __init__(self, weighted):
        super().__init__()
        settings = {"embedding_dim": 4, "num_embeddings": 50}
        mean = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
        bags = [
            torchrec.EmbeddingBagConfig(name="a", feature_names=["x", "y"], **settings),
            torchrec.EmbeddingBagConfig(name="b", feature_names=["x"], pooling=mean, **settings),
        ]
        self.bags = torchrec.EmbeddingBagCollection(bags, is_weighted=weighted)
        rows = [torchrec.EmbeddingConfig(name=n, feature_names=[n], **settings) for n in "xy"]
        self.rows = torchrec.EmbeddingCollection(rows)

    def forward(self, batch):
        pooled, rows = self.bags(batch), self.rows(batch)
        assert pooled.keys() == ["x@a", "y", "x@b"]
        return pooled.values().sin().sum() + sum(own.values().sin().sum() for own in rows.values())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("marked", [False, True])
def test_torchrec_collections_stay_and_follow_its_optimizer(cluster, weighted, marked):
    batches, counts = [], []
    for lengths in torch.randint(4, (3, 10)):
        ids = torch.randint(50, (int(lengths.sum()),))
        weights = torch.rand(len(ids)) if weighted else None
        batches.append(torchrec.KeyedJaggedTensor(["y", "x"], ids, weights, lengths))

    def program(model):
        settings = {"lr": 0.1, "eps": 1e-4}
        if marked:
            apply_optimizer_in_backward(RowWiseAdagrad, model.bags.parameters(), settings)
        optimizer = RowWiseAdagrad((model.rows if marked else model).parameters(), **settings)
        counts.append(calls_of(cluster, model, batches, optimizer))

    ours = assert_twins(cluster, program, Collections(weighted), moves=False)
    assert type(ours.bags) is torchrec.EmbeddingBagCollection
    assert cluster.stats()["tables"]["a"]["step"] == 3 and counts[0][-1] <= 12
