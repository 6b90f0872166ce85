"""Random rows and calls, and ways to run them on any kernels."""

import os
from typing import NamedTuple

import numpy as np
import torch

from rowbank_kernels.interface import KERNEL_HYPER, KERNEL_SEGMENT, SKIP, Bags, RowGradients, Store
from rowbank_kernels.layout import RowType, Rule, record_words, state_columns, weight_words
from rowbank_kernels.reference import ReferenceKernels
from rowbank_kernels.reference.kernels import DTYPES

ON_GPU = os.environ.get("ROWBANK_TEST_DEVICE") == "cuda"
REFERENCE = ReferenceKernels()
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": False}
GUARD = 4  # Words of junk around each record, which nothing may touch.


def frozen(values, dtype):
    """Requests arrive as read-only views of a message, so the tests' arrays are read-only too."""
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array


class Table(NamedTuple):
    dim: int
    row_type: RowType = RowType.FP32
    rule: Rule = Rule.SGD
    rows: int = 6


class Rows:
    """Tables of random weights and zero state, shuffled over an arena and a scratch buffer."""

    def __init__(self, rng, tables):
        self.tables = tables
        self.addresses = [np.zeros(table.rows, np.int64) for table in tables]
        places = [(t, row) for t, table in enumerate(tables) for row in range(table.rows)]
        ends = [0, 0]  # Both buffers start with a record: addresses 0 and -1 are the edge cases.
        for n, (t, row) in enumerate(rng.permutation(places)):
            spilled = n % 3 == 1
            self.addresses[t][row] = ~ends[1] if spilled else ends[0]
            ends[spilled] += record_words(*tables[t][:3]) + GUARD
        self.memory = rng.normal(size=sum(ends) + GUARD).astype(np.float32)
        self.arena_words = ends[0]
        for t, table in enumerate(tables):
            self.memory[self.words(t)] = 0
            self.set_weights(t, rng.normal(size=(table.rows, table.dim)))

    def words(self, t):
        """Where table `t`'s records are in `memory`, which is the arena followed by the scratch."""
        address = self.addresses[t]
        starts = np.where(address >= 0, address, self.arena_words + ~address)
        return starts[:, None] + np.arange(record_words(*self.tables[t][:3]))

    def stored(self, t, memory=None):
        """Weights in the table's own type, padding included."""
        dim, row_type, *_ = self.tables[t]
        words = self.words(t)[:, : weight_words(dim, row_type)]
        block = (self.memory if memory is None else memory)[words]
        return torch.from_numpy(block.reshape(-1)).view(DTYPES[row_type]).view(len(words), -1)

    def weights(self, t, memory=None):
        return self.stored(t, memory)[:, : self.tables[t].dim].float().numpy()

    def state(self, t, memory=None):
        records = (self.memory if memory is None else memory)[self.words(t)]
        return {name: records[:, at] for name, at in state_columns(*self.tables[t][:3]).items()}

    def set_weights(self, t, values):
        if self.tables[t].rows:
            stored = self.stored(t)
            stored[:, : self.tables[t].dim] = torch.tensor(values)
            block = stored.view(torch.float32).numpy()
            self.memory[self.words(t)[:, : block.shape[1]]] = block

    def store(self, kernels):
        return Store(*(kernels.upload(p.copy()) for p in np.split(self.memory, [self.arena_words])))


class Lookup(NamedTuple):
    addresses: np.ndarray
    gathered: np.ndarray
    pooled: np.ndarray
    bags: Bags
    size: int

    def run(self, kernels, rows):
        out = kernels.host_empty(self.size)
        out[:] = np.nan
        kernels.lookup(rows.store(kernels), *self[:4], out)
        return out


def random_lookup(rng, rows, gather=0, bags=0, longest=6, weighted=False):
    """`gather` rows and `bags` bags from each table. Bags are in no order, and some are empty."""
    addresses, gathered, pooled, starts, lengths, size = [], [], [], [], [], 0
    for table, choices in zip(rows.tables, rows.addresses):
        if gather:
            count = gather if table.rows else 0
            gathered.append((*table[:3], len(addresses), count, size))
            addresses.extend(rng.choice(choices, count))
            size += count * table.dim
        if bags:
            count = bags if table.rows else 0
            pooled.append((*table[:3], len(starts), count, size))
            own = rng.integers(0, longest + 1, count)
            own[:1], own[1:2] = longest, 0
            order = rng.permutation(count)
            starts.extend((len(addresses) + np.cumsum(own) - own)[order])
            lengths.extend(own[order])
            addresses.extend(rng.choice(choices, own.sum()))
            size += count * table.dim
    weights = rng.normal(size=len(addresses) if weighted else 0)
    return Lookup(
        frozen(addresses, np.int64),
        frozen(gathered, KERNEL_SEGMENT),
        frozen(pooled, KERNEL_SEGMENT),
        Bags(frozen(starts, np.int64), frozen(lengths, np.int32), frozen(weights, np.float32)),
        size,
    )


def hyper(step=1, lr=0.1, eps=1e-8, beta1=0.9, beta2=0.999, **others):
    fields = {"lr": lr, "eps": eps, "beta1": beta1, "beta2": beta2, **others}
    for n, beta in (("1", beta1), ("2", beta2)):
        fields |= {"rest" + n: 1 - beta, "unbias" + n: 1 / (1 - beta**step)}
    assert set(fields) <= set(KERNEL_HYPER.names)
    return tuple(fields.get(name, 0) for name in KERNEL_HYPER.names)


class Update(NamedTuple):
    addresses: np.ndarray
    segments: np.ndarray
    hyper: np.ndarray
    gradients: RowGradients
    noise: np.ndarray

    def run(self, kernels, rows):
        """The memory that results. `rows` is left as it was."""
        store = rows.store(kernels)
        kernels.update(store, *self)
        return np.concatenate([kernels.download(buffer) for buffer in store])


def _update(rows, addresses, hypers, gradients, noise):
    firsts = np.cumsum([0] + [table.rows for table in rows.tables])
    segments = [(*table[:3], first, table.rows, 0) for table, first in zip(rows.tables, firsts)]
    rounded = any(table.row_type != RowType.FP32 for table in rows.tables)
    types = (np.int64, np.int64, np.float32, np.float32)
    return Update(
        frozen(addresses, np.int64),
        frozen(segments, KERNEL_SEGMENT),
        frozen(hypers if isinstance(hypers, list) else [hypers] * len(segments), KERNEL_HYPER),
        RowGradients(*map(frozen, gradients[:4], types), gradients[4]),
        frozen(noise if rounded else [], np.uint32),
    )


def random_update(rng, rows, hypers, most=3, weighted=False, aligned=False, skip=0.0, scale=1.0):
    """Up to `most` contributions to each row, but for a share of skipped ones."""
    addresses = np.concatenate(rows.addresses)
    addresses[rng.random(len(addresses)) < skip] = SKIP
    starts = 2 + np.cumsum([0, *rng.integers(1, most + 1, len(addresses))])
    sources = rng.integers(0, 256, starts[-1]) * (4 if aligned else 1)
    weights = rng.normal(size=len(sources) if weighted else 0)
    values = rng.normal(size=sources.max() + max(table.dim for table in rows.tables))
    noise = rng.integers(0, 2**32, len(addresses))
    return _update(rows, addresses, hypers, (starts, sources, weights, values, scale), noise)


def given_update(rows, hypers, gradients, noise=None):
    """`gradients[t]` is table `t`'s gradient, and is broadcast to its shape."""
    dims = np.concatenate([[table.dim] * table.rows for table in rows.tables])
    values = [np.broadcast_to(g, (t.rows, t.dim)).ravel() for g, t in zip(gradients, rows.tables)]
    parts = (np.arange(len(dims) + 1), np.cumsum(dims) - dims, [], np.concatenate(values), 1.0)
    noise = np.arange(len(dims)) if noise is None else noise
    return _update(rows, np.concatenate(rows.addresses), hypers, parts, noise)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def check_update(kernels, rows, update):
    """Apply an update to `rows`, and compare every word with what the reference makes of it."""
    actual, expected = update.run(kernels, rows), update.run(REFERENCE, rows)
    may_change = np.zeros(len(actual), bool)
    rounded = rounded_apart = 0
    for t, table in enumerate(rows.tables):
        if table.rows == 0:
            continue
        ours, theirs = rows.weights(t, actual), rows.weights(t, expected)
        if table.row_type != RowType.FP32:
            # An error in the last FP32 bit can tip the rounding to the neighbouring value.
            bits = [rows.stored(t, m)[:, : table.dim].view(torch.int16) for m in (actual, expected)]
            neighbours = ((bits[0].int() - bits[1].int()).abs() == 1).numpy()
            ours = np.where(neighbours, theirs, ours)
            rounded, rounded_apart = rounded + ours.size, rounded_apart + neighbours.sum()
            assert not rows.stored(t, actual)[:, table.dim :].view(torch.int16).any(), table
        np.testing.assert_allclose(ours, theirs, err_msg=str(table), **TOLERANCE)
        for name, state in rows.state(t, expected).items():
            ours = rows.state(t, actual)[name]
            np.testing.assert_allclose(ours, state, err_msg=f"{name} of {table}", **TOLERANCE)

        words = rows.words(t)[np.isin(rows.addresses[t], update.addresses)]
        weights = slice(table.dim if table.row_type == RowType.FP32 else (table.dim + 1) // 2)
        for columns in (weights, *state_columns(*table[:3]).values()):
            may_change[words[:, columns]] = True

    assert rounded_apart <= 1 + rounded / 200
    # Padding, skipped records and the junk between records.
    assert_same_bits(actual[~may_change], rows.memory[~may_change])
    rows.memory = actual
