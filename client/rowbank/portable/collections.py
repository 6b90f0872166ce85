"""The collections, over tables in memory.

A batch is an rb.JaggedBatch, a KeyedJaggedTensor or, where there is neither library, a dict that
has `(ids, lengths)` or `(ids, lengths, weights)` for each feature.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .embeddings import bags_of, pool
from .outputs import jagged_output, pooled_output
from .pickling import Portable
from .rows import is_being_exported

Output = tuple[str, str, str]  # Its name, its feature, and its table.


class FeatureBags(NamedTuple):
    ids: torch.Tensor
    lengths: torch.Tensor
    weights: Any = None
    inverse: Any = None  # In a variable batch, which bag each sample uses.

    def offsets(self) -> torch.Tensor:
        return nn.functional.pad(self.lengths.long().cumsum(0), (1, 0))

    def positions(self) -> torch.Tensor:
        """Each id's place in its bag."""
        starts = self.offsets()[:-1]
        places = torch.arange(self.ids.shape[0], device=starts.device)
        return places - starts[bags_of(self.ids, starts)]

    def expanded(self) -> "FeatureBags":
        if self.inverse is None:
            return self
        lengths = self.lengths[self.inverse]
        starts = self.offsets()[self.inverse].repeat_interleave(lengths.long())
        return FeatureBags(self.ids[starts + FeatureBags(starts, lengths).positions()], lengths)


def _features(batch: Any) -> dict[str, FeatureBags]:
    if isinstance(batch, Mapping):
        features = {key: FeatureBags(*own) for key, own in batch.items()}
        for key, own in {} if is_being_exported() else features.items():
            if own.lengths.sum() != len(own.ids) or (own.lengths < 0).any():
                raise ValueError(f"the lengths of feature {key!r} do not add up to its ids")
        return features
    keys, lengths, weights = batch.keys(), batch.lengths().reshape(-1), batch.weights_or_none()
    if batch.variable_stride_per_key():
        parts = lengths.split(batch.stride_per_key())
    else:
        parts = lengths.view(len(keys), lengths.shape[0] // len(keys)).unbind()
    sizes = torch.stack([part.sum() for part in parts]).tolist()
    shares = [None] * len(keys) if weights is None else weights.split(sizes)
    inverse = dict(zip(*found)) if (found := batch.inverse_indices_or_none()) else None
    return {
        key: FeatureBags(ids, own, share, None if inverse is None else inverse[key].long())
        for key, ids, own, share in zip(keys, batch.values().split(sizes), parts, shares)
    }


def joined_output(batch: Any, names: list[str], parts: list[torch.Tensor]) -> Any:
    """A bag collection's output, from the pooled rows of each feature."""
    bags, widths = ([part.shape[axis] for part in parts] for axis in (0, 1))
    if is_being_exported() or len(set(bags)) == 1:
        values = torch.cat(parts, 1)
    else:
        values = torch.cat([part.reshape(-1) for part in parts])
    return pooled_output(batch, names, widths, values, bags)


def outputs_of(configs: Sequence[Any]) -> list[Output]:
    """A feature of several tables has an output for each, named as in TorchRec."""
    uses = [(key, config.name) for config in configs for key in config.feature_names]
    counts = Counter(key for key, _ in uses)
    return [(f"{key}@{table}" if counts[key] > 1 else key, key, table) for key, table in uses]


class _LocalCollection(Portable):
    def __init__(self, outputs: list[Output]) -> None:
        super().__init__()
        self.outputs = outputs

    def _chosen(self, batch: Any, features: Any) -> tuple[Any, list[Output]]:
        if batch is None:  # TorchRec's name for the batch is our name for a choice of features.
            return features, self.outputs
        if features is None:
            return batch, self.outputs
        if not features or set(features) - {name for own in self.outputs for name in own[:2]}:
            raise ValueError(f"features must be among {[own[0] for own in self.outputs]}")
        return batch, [own for own in self.outputs if own[0] in features or own[1] in features]


class LocalTables(Portable):
    """Tables by name. nn.ModuleDict refuses names such as "items" and "user.city"."""

    def __init__(self, tables: dict[str, nn.Module]) -> None:
        super().__init__()
        for name, table in tables.items():
            setattr(self, name.replace(".", "%2E"), table)

    def __getitem__(self, name: str) -> Any:
        return self.__getattr__(name.replace(".", "%2E"))  # `getattr` would find a method first.


class LocalBags(_LocalCollection):
    def __init__(self, tables: LocalTables, outputs: list[Output], weighted: bool | None) -> None:
        super().__init__(outputs)
        self.embedding_bags, self.weighted = tables, weighted

    def is_weighted(self) -> bool:
        return bool(self.weighted)

    def forward(self, batch: Any = None, features: Any = None) -> Any:
        batch, outputs = self._chosen(batch, features)
        return self.pooled(batch, _features(batch), outputs)

    def pooled(self, batch: Any, features: dict[str, FeatureBags], outputs: list[Output]) -> Any:
        parts = [self._pool(self.embedding_bags[table], features[key]) for _, key, table in outputs]
        return joined_output(batch, [own[0] for own in outputs], parts)

    def _pool(self, table: Any, own: FeatureBags) -> torch.Tensor:
        weights = None if self.weighted is False else own.weights
        if self.weighted and weights is None:
            raise ValueError("the features need weights, and have none")
        if isinstance(table, nn.EmbeddingBag):
            device = table.weight.device
            ids, offsets = own.ids.to(device, torch.int64), own.offsets().to(device)
            if (weights is None and not is_being_exported()) or table.mode == "max":
                out = table(ids, offsets)
            else:  # Torch has no weighted mean, and ONNX would loop over the bags.
                kept = None if table.padding_idx is None else ids != table.padding_idx
                rows = table.weight.index_select(0, ids).float()
                out = pool(rows, offsets[:-1], table.mode == "mean", weights, kept)
        else:
            out = table(own.ids, own.offsets(), weights)
        return (out if own.inverse is None else out[own.inverse]).float()


class LocalSequences(_LocalCollection):
    def __init__(
        self, tables: LocalTables, outputs: list[Output], with_ids: bool, expands: bool
    ) -> None:
        super().__init__(outputs)
        self.embeddings, self.with_ids, self.expands = tables, with_ids, expands

    def need_indices(self) -> bool:
        return self.with_ids

    def forward(self, batch: Any = None, features: Any = None) -> dict[str, Any]:
        batch, outputs = self._chosen(batch, features)
        bags, result = _features(batch), {}
        for name, key, table in outputs:
            ids, lengths, *_ = bags[key].expanded() if self.expands else bags[key]
            module = self.embeddings[table]
            device = next(iter([*module.parameters(), *module.buffers()])).device
            rows = module(ids.to(device, torch.int64)).float()
            result[name] = jagged_output(batch, rows, lengths, ids if self.with_ids else None)
        return result


class LocalPositions(Portable):
    """Weighs the ids of some features by their places in their bags."""

    def __init__(self, bags: LocalBags, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.bags, self.features = bags, list(weights)
        self.position_weights = nn.ParameterList(weights.values())

    def forward(self, batch: Any = None, features: Sequence[str] | None = None) -> Any:
        batch, outputs = self.bags._chosen(batch, features)
        bags, vectors = _features(batch), dict(zip(self.features, self.position_weights))
        for key, own in bags.items():
            weights = torch.ones_like(own.ids, dtype=torch.float32)
            if (vector := vectors.get(key)) is not None:
                weights = vector.index_select(0, own.positions().to(vector.device))
            bags[key] = own._replace(weights=weights)
        return self.bags.pooled(batch, bags, outputs)
