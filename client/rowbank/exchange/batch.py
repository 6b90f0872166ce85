"""Jagged input."""

from collections.abc import Sequence
from typing import Any

import torch

from rowbank_proto.errors import InvalidInput

from ..portable.outputs import JaggedOutput, PooledOutput
from ..utils.checks import float_array, integer_array, names_in

__all__ = ["JaggedBatch", "JaggedOutput", "PooledOutput", "UnknownKey"]


def _integers(values: Any, what: str) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values
    return torch.tensor(integer_array(values, what), device="cpu")


def _counts(values: Any, what: str) -> torch.Tensor:
    """Integers that can be subtracted and summed. Torch's other types wrap around, or cannot."""
    counts = _integers(values, what)
    narrow = (torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
    return counts.long() if counts.dtype in narrow else counts


class JaggedBatch:
    """Bags of ids for several features, laid out as in TorchRec's KeyedJaggedTensor.

    `values` is flat, ordered by key, then sample, then position, and `weights` parallels it.
    `lengths` has an entry for each bag; give it, or `offsets`, its running sum from zero.

    In a variable batch, key k has `stride_per_key_per_rank[k]` bags (a number, or a list of one),
    and `inverse_indices = (keys, [len(keys), samples])` says which bag each sample uses.
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Any,
        lengths: Any = None,
        weights: Any = None,
        *,
        offsets: Any = None,
        stride_per_key_per_rank: Any = None,
        inverse_indices: tuple[Sequence[str], Any] | None = None,
    ) -> None:
        if lengths is None and offsets is None:
            raise InvalidInput("a JaggedBatch needs lengths or offsets")
        self._keys = names_in(keys, "keys")
        self._values = _integers(values, "values")
        if lengths is None:
            offsets = _counts(offsets, "offsets")
            if offsets.dim() != 1 or not len(offsets) or offsets[0] != 0:
                raise InvalidInput(f"offsets must be flat and start with 0, not be {offsets}")
            lengths = offsets.diff()
        self._lengths = _counts(lengths, "lengths")
        if weights is not None and not isinstance(weights, torch.Tensor):
            weights = torch.from_numpy(float_array(weights, "weights"))
        self._weights = weights
        self._strides = None
        if stride_per_key_per_rank is not None:
            strides = integer_array(stride_per_key_per_rank, "stride_per_key_per_rank")
            self._strides = (strides.sum(1) if strides.ndim == 2 else strides).tolist()
        self._inverse = None
        if inverse_indices is not None:
            if len(inverse_indices) != 2:
                raise InvalidInput("inverse_indices must be a pair: the keys, and a matrix")
            names, indices = inverse_indices
            self._inverse = (
                names_in(names, "the keys of inverse_indices"),
                _integers(indices, "inverse_indices"),
            )

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> torch.Tensor:
        return self._values

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def weights_or_none(self) -> torch.Tensor | None:
        return self._weights

    def variable_stride_per_key(self) -> bool:
        return self._strides is not None

    def stride_per_key(self) -> list[int]:
        if self._strides is not None:
            return self._strides
        return [self._lengths.numel() // max(len(self._keys), 1)] * len(self._keys)

    def inverse_indices_or_none(self) -> tuple[list[str], torch.Tensor] | None:
        return self._inverse

    def to(self, *args: Any, **kwargs: Any) -> "JaggedBatch":
        """Move to a device."""
        return self._map(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "JaggedBatch":
        return self._map(torch.Tensor.pin_memory)

    def _map(self, move: Any) -> "JaggedBatch":
        return JaggedBatch(
            self._keys,
            move(self._values),
            move(self._lengths),
            None if self._weights is None else move(self._weights),
            stride_per_key_per_rank=self._strides,
            inverse_indices=self._inverse and (self._inverse[0], move(self._inverse[1])),
        )

    def __repr__(self) -> str:
        return f"JaggedBatch(keys={self._keys}, {self._values.numel()} ids)"


class UnknownKey(InvalidInput, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it.


# Outside rowbank it raises Python's own errors.
PooledOutput.invalid, PooledOutput.unknown = InvalidInput, UnknownKey
