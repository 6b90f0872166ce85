"""Tables that a model calls one at a time are fetched together, with the same results."""

import pytest
import torch
from torch import nn, optim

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
