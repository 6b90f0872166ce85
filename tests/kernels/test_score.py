"""Scoring rows against queries."""

import numpy as np
import pytest

from rowbank_kernels.cpu.best import in_blocks
from rowbank_kernels.interface import Metric, Queries
from rowbank_kernels.layout import RowType, Rule
from tests.kernels.cases import Rows, Table


@pytest.mark.parametrize(
    ("metric", "row_type", "dim", "count"),
    [
        (Metric.DOT, RowType.FP32, 19, 1),
        (Metric.COSINE, RowType.FP16, 7, 17),
        (Metric.L2, RowType.BF16, 33, 16),
    ],
)
def test_the_hits_are_the_scores_not_below_their_floors(kernels, metric, row_type, dim, count):
    rng = np.random.default_rng(0)
    rows = Rows(rng, [Table(dim, row_type, Rule.ADAGRAD, rows=37)])
    weights, queries = rows.weights(0).astype(float), rng.normal(size=(count, dim)).astype("f4")
    expected = {
        Metric.DOT: weights @ queries.T,
        Metric.COSINE: weights @ queries.T / np.linalg.norm(weights, axis=1, keepdims=True),
        Metric.L2: -np.linalg.norm(weights[:, None] - queries, axis=2),
    }[metric]
    floors = np.sort(expected, 0)[20:22].mean(0).astype("f4")
    sent = Queries(kernels.send(in_blocks(queries)), dim, row_type, metric)
    hits = kernels.score(rows.store(kernels), rows.addresses[0], sent, floors)
    found = np.full(expected.shape, np.nan)
    found[hits.rows, hits.queries] = hits.scores
    assert len(hits.rows) == 16 * count
    np.testing.assert_allclose(found, np.where(expected < floors, np.nan, expected), 1e-5, 1e-5)
