"""Tables that a model calls one at a time are fetched together, with the same results."""

import pytest
import torch
import torchrec
from torch import nn, optim
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from tests.follow.twins import assert_twins


class Columns(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.tables, self.pick = nn.ModuleList(nn.Embedding(50, 4) for _ in range(26)), pick

    def forward(self, given):
        rows = [table(self.pick(given, at)) for at, table in enumerate(self.tables)]
        return torch.stack(rows).sum(0).sin().mean()


def calls_of(cluster, model, batches, optimizer):
    """Train, and return how many calls each step made."""
    counts = []
    for batch in batches:
        before = cluster.stats()["client"]["calls"]
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        counts.append(cluster.stats()["client"]["calls"] - before - 2)  # Less those for the stats.
    return counts


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda ids: ids, lambda ids, at: ids[:, at]),
        (lambda ids: ids.float(), lambda ids, at: ids[:, at : at + 1].long()),
        (lambda ids: {f"c{at}": own for at, own in enumerate(ids.T)}, lambda d, at: d[f"c{at}"]),
    ],
)
def test_26_embeddings_come_to_make_at_most_ten_calls_a_step(cluster, wrap, pick):
    batches, counts = [wrap(torch.randint(50, (size, 26))) for size in (9, 9, 9, 9, 5)], []

    def program(model):
        counts.append(calls_of(cluster, model, batches, optim.SGD(model.parameters(), 1.0)))

    assert_twins(cluster, program, Columns(pick))
    assert counts[0][0] > 26 and max(counts[0][2:]) <= 10


def test_a_wrong_guess_changes_no_result(cluster):
    def pick(given, at):
        ids, step = given
        if step == 3 and at == 5:
            ids[:, 6] = 7  # The model changes its input after the guess.
        return ids[:, at if step < 4 else 25 - at] % 50

    def program(model):
        optimizer = optim.SGD(model.parameters(), 1.0)
        # From step 6 the guessed ids lie outside the tables.
        batches = [(torch.randint(50 if step < 6 else 500, (9, 26)), step) for step in range(8)]
        calls_of(cluster, model, batches, optimizer)

    assert_twins(cluster, program, Columns(pick))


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
