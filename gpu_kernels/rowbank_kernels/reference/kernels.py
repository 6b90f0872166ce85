"""The arithmetic of the `Kernels` interface, one row at a time, in float64."""

from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowbank_kernels.interface import (
    KERNEL_SPAN,
    LEAST_NORM,
    SKIP,
    Bags,
    Hits,
    Metric,
    Queries,
    RowGradients,
    Spans,
    Store,
)
from rowbank_kernels.layout import (
    RowType,
    Rule,
    moments_of,
    record_words,
    state_columns,
    weight_words,
)
from rowbank_kernels.reference.rounding import round_stochastically
from rowbank_kernels.reference.rules import FORMULAS

DTYPES = {RowType.FP32: torch.float32, RowType.FP16: torch.float16, RowType.BF16: torch.bfloat16}


class ReferenceKernels:
    """See `rowbank_kernels.interface.Kernels`. Buffers are CPU tensors."""

    device = "cpu"

    def empty(self, words: int) -> Tensor:
        return torch.from_numpy(self.host_empty(words))

    def host_empty(self, words: int) -> NDArray[np.float32]:
        return np.empty(words, np.float32)

    def upload(self, array: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(array.copy())

    def download(self, buffer: Tensor) -> NDArray[np.float32]:
        return buffer.numpy()

    def prepare(self, dim: int, row_type: int, rule: int) -> None:
        """Nothing here is compiled."""

    def copy(
        self,
        source: Tensor,
        source_at: NDArray[np.int64],
        target: Tensor,
        target_at: NDArray[np.int64],
        words: NDArray[np.int64],
    ) -> None:
        for start, to, size in zip(source_at, target_at, words):
            target[to : to + size] = source[start : start + size]

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: NDArray[np.float32],
    ) -> None:
        for dim, row_type, _, first, count, at in gathered.tolist():
            results = out[at : at + count * dim].reshape(count, dim)
            for result, address in zip(results, addresses[first : first + count]):
                result[:] = _weights(_record(store, address), dim, row_type).float().numpy()

        for dim, row_type, _, first, count, at in pooled.tolist():
            results = out[at : at + count * dim].reshape(count, dim)
            for result, start, length in zip(results, bags.starts[first:], bags.lengths[first:]):
                total = torch.zeros(dim, dtype=torch.float64)
                for entry in range(start, start + length):
                    row = _weights(_record(store, addresses[entry]), dim, row_type)
                    total += _factor(bags.weights, entry) * row.double()
                result[:] = total.numpy()

    def score(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        queries: Queries,
        floors: NDArray[np.float32],
    ) -> Hits:
        values, dim, row_type, metric = queries
        matrix = values.view(-1, dim, 16).transpose(1, 2).reshape(-1, dim)[: len(floors)].double()
        scores = np.empty((len(addresses), len(floors)), np.float32)
        for result, address in zip(scores, addresses):
            row = _weights(_record(store, address), dim, row_type).double()
            if metric == Metric.COSINE:
                row = row / row.norm().clamp(min=LEAST_NORM)
            result[:] = (
                -(matrix - row).norm(dim=1) if metric == Metric.L2 else matrix @ row
            ).numpy()
        rows, columns = np.nonzero(~(scores < floors))
        return Hits(rows.astype(np.int32), columns.astype(np.int32), scores[rows, columns])

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: RowGradients,
        noise: NDArray[np.uint32],
    ) -> None:
        for (dim, row_type, rule, first, count, _), values in zip(segments.tolist(), hyper):
            settings = SimpleNamespace(**dict(zip(values.dtype.names, values.tolist())))
            columns = state_columns(dim, row_type, rule)
            for row in range(first, first + count):
                if addresses[row] == SKIP:
                    continue
                record = _record(store, addresses[row])
                weights = _weights(record, dim, row_type)
                state = {name: record[words].double() for name, words in columns.items()}
                gradient = _gradient(gradients, row, dim)

                new = FORMULAS[Rule(rule)](weights.double(), gradient, state, settings).float()

                if row_type != RowType.FP32:
                    new = round_stochastically(new, weights.dtype, int(noise[row]))
                weights[:] = new
                for name, words in columns.items():
                    record[words] = state[name]

    def catch_up(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        spans: Spans,
        noise: NDArray[np.uint32],
        out: tuple[Tensor, NDArray[np.int64]] | None = None,
    ) -> None:
        for dim, row_type, rule, first, count, _ in segments.tolist():
            columns = list(state_columns(dim, row_type, rule).values())
            moments = [columns[at] if at >= 0 else None for at in moments_of(rule)]
            for row in range(first, first + count):
                if addresses[row] == SKIP:
                    continue
                span = SimpleNamespace(
                    **dict(zip(KERNEL_SPAN.fields or (), spans.rows[row].tolist()))
                )
                record = _record(store, addresses[row])
                w = _weights(record, dim, row_type).double()
                m, v, third = (
                    record[own].double() if own and span.has_state else w.new_zeros(dim)
                    for own in moments
                )
                is_peak = rule == Rule.AMSGRAD
                third = torch.maximum(third, span.peak * v) if is_peak else span.second * third
                new = (span.keep - span.shrink) * w - span.pull * m
                for weight, offset in spans.nodes.reshape(-1, 2)[span.first_node :][
                    : span.nodes
                ].tolist():
                    new -= weight * m / ((third if is_peak else v).sqrt() + offset)

                target = _weights(out[0][out[1][row] :] if out else record, dim, row_type)
                if row_type != RowType.FP32 and len(noise):
                    new = round_stochastically(new.float(), target.dtype, int(noise[row]))
                target[:] = new
                if not (out or span.has_state):
                    record[weight_words(dim, row_type) : record_words(dim, row_type, rule)] = 0
                for own, values in zip(
                    moments, (span.leak * w + span.first * m, span.second * v, third)
                ):
                    if own and not out:
                        record[own] = values


def _record(store: Store, address: int) -> Tensor:
    """A view that starts at the record, and runs on to the end of its buffer."""
    return store.arena[address:] if address >= 0 else store.scratch[~address:]


def _weights(record: Tensor, dim: int, row_type: int) -> Tensor:
    return record[: weight_words(dim, row_type)].view(DTYPES[RowType(row_type)])[:dim]


def _factor(weights: NDArray[np.float32], entry: int) -> float:
    return float(weights[entry]) if len(weights) else 1.0


def _gradient(gradients: RowGradients, row: int, dim: int) -> Tensor:
    total = torch.zeros(dim, dtype=torch.float64)
    for entry in range(gradients.starts[row], gradients.starts[row + 1]):
        source = gradients.sources[entry]
        part = torch.tensor(gradients.values[source : source + dim], dtype=torch.float64)
        total += _factor(gradients.weights, entry) * part
    return gradients.scale * total
