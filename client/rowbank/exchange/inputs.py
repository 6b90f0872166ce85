"""A batch on the host, checked. Nothing here changes the caller's tensors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.arrays import starts_of
from rowbank_proto.errors import InvalidInput

from ..utils.checks import integer_array
from .batch import UnknownKey


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def positions_in_bags(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


@dataclass(frozen=True)
class Inputs:
    keys: tuple[str, ...]
    values: NDArray[np.int64]
    offsets: NDArray[np.int64]  # The edges of every key's bags, one key after another.
    strides: NDArray[np.int64]  # Each key's number of bags.
    device: torch.device
    weights: torch.Tensor | None = None
    # For a variable batch: keys, and which of a key's bags each sample uses.
    inverse: tuple[tuple[str, ...], NDArray[np.int64]] | None = None
    ids_device: torch.device | None = None  # Where the ids were, if this thread may use it.

    def id_edges(self) -> NDArray[np.int64]:
        """Where each key's ids start, and where the last key's end."""
        return self.offsets[offsets_of(self.strides)]

    def place_of(self, key: str) -> int:
        return _place(key, self.keys, "the batch")

    def inverse_of(self, key: str) -> NDArray[np.int64]:
        assert self.inverse
        return self.inverse[1][_place(key, self.inverse[0], "inverse_indices")]

    def one_id_a_bag(self) -> "Inputs":
        offsets = np.arange(len(self.values) + 1)
        strides = np.diff(self.id_edges())
        return replace(self, offsets=offsets, strides=strides, weights=None, inverse=None)

    def expanded(self) -> "Inputs":
        """The batch with a bag for every sample, as its inverse indices say, and no weights."""
        if self.inverse is None or not self.keys:
            return self
        rows = dict(zip(*self.inverse))
        chosen = [
            first + rows.get(key, np.arange(stride))
            for key, first, stride in zip(self.keys, starts_of(self.strides), self.strides)
        ]
        bags = np.concatenate(chosen)
        lengths = np.diff(self.offsets)[bags]
        offsets = offsets_of(lengths)
        values = self.values[np.repeat(self.offsets[bags], lengths) + positions_in_bags(offsets)]
        strides = np.array([len(own) for own in chosen])
        return Inputs(self.keys, values, offsets, strides, self.device, ids_device=self.ids_device)

    def without(self, row_id: int) -> "Inputs":
        """The batch with that id taken out of every bag."""
        kept = self.values != row_id
        weights = self.weights
        if weights is not None:
            weights = weights[torch.from_numpy(kept).to(weights.device)]
        offsets = offsets_of(kept)[self.offsets]  # type: ignore[arg-type]
        return replace(self, values=self.values[kept], offsets=offsets, weights=weights)


def _place(key: str, keys: tuple[str, ...], what: str) -> int:
    if key not in keys:
        raise UnknownKey(f"{what} has no feature {key!r}; it has {_some(keys)}")
    return keys.index(key)


def check_weights(weights: Any, ids: int) -> torch.Tensor:
    if not isinstance(weights, torch.Tensor) or weights.shape != (ids,) or weights.is_complex():
        found = (
            tuple(weights.shape) if isinstance(weights, torch.Tensor) else type(weights).__name__
        )
        raise InvalidInput(f"the batch has {ids} ids, so it needs {ids} weights, not {found}")
    return weights


def read_batch(batch: Any) -> Inputs:
    """Read and check an rb.JaggedBatch or a KeyedJaggedTensor."""
    from rowbank_kernels.routing.bucketize import find_offsets  # Loads Numba.

    if not hasattr(batch, "inverse_indices_or_none"):
        raise InvalidInput(
            "the input must be an rb.JaggedBatch or a KeyedJaggedTensor,"
            f" not {type(batch).__name__}"
        )
    keys = tuple(batch.keys())
    if len(set(keys)) < len(keys):
        raise InvalidInput(f"feature {next(k for k in keys if keys.count(k) > 1)!r} is given twice")
    values = integer_array(batch.values(), f"the ids of features {_some(keys)}")
    lengths = integer_array(batch.lengths(), f"the lengths of features {_some(keys)}").reshape(-1)
    if values.ndim != 1:
        raise InvalidInput(f"the ids of features {_some(keys)} must be flat, not {values.shape}")
    if batch.variable_stride_per_key():
        strides = np.array(batch.stride_per_key(), np.int64)
    else:
        strides = np.full(len(keys), len(lengths) // max(len(keys), 1))
    if strides.shape != (len(keys),) or strides.min(initial=0) < 0 or strides.sum() != len(lengths):
        sizes = f" with batch sizes {strides.tolist()}" * batch.variable_stride_per_key()
        raise InvalidInput(f"{len(lengths)} lengths do not suit the features {_some(keys)}{sizes}")
    offsets = np.empty(len(lengths) + 1, np.int64)
    if (bag := find_offsets(lengths, len(values), offsets)) >= 0:
        key = keys[np.searchsorted(np.cumsum(strides), bag, "right")]
        raise InvalidInput(
            f"feature {key!r} has a bag of length {lengths[bag]}, in a batch of {len(values)} ids"
        )
    if offsets[-1] != len(values):
        raise InvalidInput(
            f"the lengths of features {_some(keys)} add up to {offsets[-1]}, but there are"
            f" {len(values)} ids"
        )
    inverse = batch.inverse_indices_or_none()
    inverse = inverse and _check_inverse(keys, strides, *inverse)
    device = batch.values().device
    return Inputs(keys, values, offsets, strides, device, batch.weights_or_none(), inverse, device)


def _check_inverse(
    keys: tuple[str, ...], strides: NDArray[np.int64], names: Any, indices: Any
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    names, matrix = tuple(names), integer_array(indices, "inverse_indices")
    if matrix.ndim != 2 or len(matrix) != len(names):
        raise InvalidInput(
            f"inverse_indices needs a row for each of {_some(names)}, not the shape {matrix.shape}"
        )
    limits = strides
    if names != keys:  # TorchRec keeps the rows of keys that a batch has since lost.
        known = dict(zip(keys, strides.tolist()))
        limits = np.array([known.get(name, 2**63 - 1) for name in names], np.int64)
    wrong = matrix.view(np.uint64) >= limits.astype(np.uint64)[:, None]
    if wrong.any():
        row, sample = np.argwhere(wrong)[0]
        raise InvalidInput(
            f"feature {names[row]!r} has {limits[row]} bags, so its inverse index"
            f" {matrix[row, sample]} is out of range"
        )
    return names, matrix


def _some(keys: tuple[str, ...]) -> str:
    return repr(list(keys[:8]))[:-1] + (", ...]" if len(keys) > 8 else "]")
