"""The same tables in plain torch, a bag at a time, and random batches for both."""

import torch

import rowbank as rb

sharding = rb.sharding
SHARDINGS = [
    sharding.TableWise(),
    sharding.RowWise(),
    sharding.ColumnWise(),
    sharding.TableRowWise(),
    sharding.TableColumnWise(),
    sharding.Grid(),
]


def name_of(value):
    return type(value).__name__


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def rows_of(cluster, name, count):
    return cluster.table(name).read(torch.arange(count))


def batch_of(bags, weights=None, inverse=None, variable=False, dtype=torch.int64, kind=None):
    """From {key: [bag, ...]}, and for a variable batch {key: [the bag of each sample]}."""
    every = [bag for own in bags.values() for bag in own]
    options = {}
    if variable or inverse:
        options["stride_per_key_per_rank"] = [[len(own)] for own in bags.values()]
    if inverse:
        options["inverse_indices"] = (list(inverse), torch.tensor([*inverse.values()], dtype=dtype))
    return (kind or rb.JaggedBatch)(
        list(bags),
        values=torch.tensor([i for bag in every for i in bag], dtype=dtype),
        lengths=torch.tensor([len(bag) for bag in every], dtype=dtype),
        weights=weights,
        **options,
    )


def random_bags(rng, count, rows, longest=6):
    return [[rng.randrange(rows) for _ in range(rng.randint(0, longest))] for _ in range(count)]


class Plain:
    """Starts from what the cluster's tables hold now."""

    def __init__(self, cluster, tables):
        self.cluster, self.tables = cluster, tables
        self.rows = {
            t.name: rows_of(cluster, t.name, t.num_embeddings).double().requires_grad_()
            for t in tables
        }
        self.sums = {name: torch.zeros_like(rows) for name, rows in self.rows.items()}
        keys = [key for table in tables for key in table.feature_names]
        self.outputs = {
            f"{key}@{table.name}" if keys.count(key) > 1 else key: (key, table)
            for table in tables
            for key in table.feature_names
        }

    def pool(self, bags, weights=None, inverse=None):
        lengths = [len(bag) for own in bags.values() for bag in own]
        weights = torch.ones(sum(lengths)) if weights is None else weights
        pieces = iter(weights.double().split(lengths))
        by_key = {key: [next(pieces) for _ in own] for key, own in bags.items()}
        out = {}
        for name, (key, table) in self.outputs.items():
            rows = self.rows[table.name]
            pooled = [
                (own @ rows[bag] / (max(len(bag), 1) if table.pooling == "mean" else 1))[None]
                for bag, own in zip(bags[key], by_key[key])
            ]
            block = torch.cat([rows[:0], *pooled]).float()
            out[name] = block[inverse[key]] if inverse else block
        return out

    @torch.no_grad()
    def step(self):
        for table in self.tables:
            rows, optimizer = self.rows[table.name], table.optimizer
            gradient, rows.grad = rows.grad, None
            if table.frozen or gradient is None:
                continue
            if not isinstance(optimizer, rb.optim.SGD):
                squares, by_row = gradient**2, isinstance(optimizer, rb.optim.RowWiseAdagrad)
                self.sums[table.name] += squares.mean(1, keepdim=True) if by_row else squares
                gradient = gradient / (self.sums[table.name].sqrt() + optimizer.eps)
            rows -= optimizer.lr * gradient

    def check(self):
        for name, rows in self.rows.items():
            close(rows_of(self.cluster, name, len(rows)), rows.detach().float())


def compare_and_backward(actual, expected):
    """Outputs by name, which then get the same random gradients."""
    assert list(actual) == list(expected)
    gradients = [torch.randn(part.shape) for part in expected.values()]
    for name in expected:
        close(actual[name], expected[name])
    for out in (actual, expected):
        sum((part * g).sum() for part, g in zip(out.values(), gradients)).backward()
