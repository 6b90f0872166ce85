import numpy as np
import pytest
import torch

from rowbank.demo.dataset import Dataset, SparseColumn, TableShape
from rowbank.demo.generated import generate_clicks
from rowbank.demo.model import DIM, ClickModel, InProcessBags
from rowbank.demo.training import auc, schedule, train


def test_auc_counts_every_pair_and_half_of_each_tie():
    rng = np.random.default_rng(0)
    scores, labels = rng.integers(0, 5, 60), rng.integers(0, 2, 60)
    pairs = [(p > n) + (p == n) / 2 for p in scores[labels == 1] for n in scores[labels == 0]]
    assert auc(scores, labels) == pytest.approx(np.mean(pairs))


def test_batches_have_each_features_bags_and_pool_the_rows_of_their_ids():
    ids = np.array([50, 10, 2**62, 10, 99])
    data = Dataset(
        description="four examples",
        tables=(TableShape("t", ("one", "many"), pooling="mean"),),
        features={
            "one": SparseColumn.one_hot(ids[:4]),
            "many": SparseColumn(
                ids, starts=np.array([0, 0, 0, 1]), lengths=np.array([0, 1, 2, 2])
            ),
        },
        dense=np.zeros((4, 0), np.float32),
        labels=np.array([0, 1, 0, 1], np.float32),
        held_out=np.array([False, False, True, True]),
    )
    batch = data.batch(np.array([2, 0, 1]))
    assert [ids.tolist() for ids in batch.ids.values()] == [[2**62, 50, 10], [50, 10, 50]]
    assert [starts.tolist() for starts in batch.offsets.values()] == [[0, 1, 2], [0, 2, 2]]

    distinct = torch.from_numpy(data.distinct_ids(data.tables[0]))
    assert distinct.tolist() == [10, 50, 2**62]
    rows = torch.tensor([[1.0], [2.0], [4.0]])
    one, many = InProcessBags(data, {"t": (distinct, rows)})(batch)
    assert (one.flatten().tolist(), many.flatten().tolist()) == ([4, 2, 1], [1.5, 0, 2])


def test_each_epoch_visits_every_training_example_and_no_other():
    data = generate_clicks(seed=0, examples=1000)
    first, second = np.concatenate(schedule(data, epochs=2, seed=0)).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(800))
    assert first != second


@pytest.mark.parametrize(("frozen", "low", "high"), [(False, 0.72, 0.9), (True, 0.45, 0.65)])
def test_skill_on_the_generated_log_comes_from_trained_rows(frozen, low, high):
    data = generate_clicks(seed=0, examples=20_000)
    generator = torch.Generator().manual_seed(0)
    rows = {}
    for table in data.tables:
        ids = torch.from_numpy(data.distinct_ids(table))
        rows[table.name] = ids, 0.03 * torch.randn(len(ids), DIM, generator=generator)
    model = ClickModel(data, InProcessBags(data, rows).requires_grad_(not frozen), seed=0)

    losses = []
    result = train(model, data, schedule(data, epochs=2, seed=0), losses.append)

    assert low < result.auc < high
    assert len(losses) == result.steps == 126
