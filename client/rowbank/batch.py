"""Jagged input and the outputs of the collections."""

from collections.abc import Sequence
from typing import Any

import torch

from rowbank_proto.errors import InvalidInput

from .checks import float_array, integer_array, names_in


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


class PooledOutput:
    """What EmbeddingBagCollection returns; like TorchRec's KeyedTensor."""

    def __init__(
        self,
        keys: list[str],
        widths: list[int],
        values: torch.Tensor,
        bags: list[int] | None = None,
    ) -> None:
        """With `bags`, each feature has its own batch size, and `values` is flat."""
        self._keys, self._widths, self._values, self._bags = keys, widths, values, bags
        self._parts: dict[str, torch.Tensor] | None = None

    def keys(self) -> list[str]:
        return list(self._keys)

    def length_per_key(self) -> list[int]:
        return list(self._widths)

    def values(self) -> torch.Tensor:
        """One matrix, of shape [samples, the sum of the widths]."""
        if self._bags is not None:
            raise InvalidInput(
                f"the features have different batch sizes, {dict(zip(self._keys, self._bags))},"
                " so they do not form one matrix; read out[key], or give inverse_indices"
            )
        return self._values

    def to_dict(self) -> dict[str, torch.Tensor]:
        # One split: the backward pass of a slice for each key would fill a whole output each.
        if self._parts is None:
            if self._bags is None:
                parts = list(self._values.split(self._widths, 1))
            else:
                shapes = list(zip(self._bags, self._widths))
                blocks = self._values.split([bags * width for bags, width in shapes])
                parts = [block.view(shape) for block, shape in zip(blocks, shapes)]
            self._parts = dict(zip(self._keys, parts))
        return dict(self._parts)

    def __getitem__(self, key: str) -> torch.Tensor:
        if key not in self._keys:
            raise UnknownKey(f"the output has no feature {key!r}; it has {self._keys}")
        return (self._parts or self.to_dict())[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __repr__(self) -> str:
        return f"PooledOutput(keys={self._keys}, shape={tuple(self._values.shape)})"


class UnknownKey(InvalidInput, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it.


class JaggedOutput:
    """One feature's rows from an EmbeddingCollection; like TorchRec's JaggedTensor."""

    def __init__(
        self, values: torch.Tensor, lengths: torch.Tensor, weights: torch.Tensor | None = None
    ) -> None:
        self._values, self._lengths, self._weights = values, lengths, weights

    def values(self) -> torch.Tensor:
        """The rows, of shape [ids, width], in the input's order."""
        return self._values

    def lengths(self) -> torch.Tensor:
        return self._lengths

    def offsets(self) -> torch.Tensor:
        return torch.nn.functional.pad(self._lengths.cumsum(0), (1, 0))

    def weights_or_none(self) -> torch.Tensor | None:
        """The ids, if the module has `need_indices`."""
        return self._weights

    def to_dense(self) -> list[torch.Tensor]:
        return list(self._values.split(self._lengths.tolist()))

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> torch.Tensor:
        """The rows in the shape [samples, length, width]. Longer sequences lose their ends."""
        if desired_length is None:
            desired_length = int(self._lengths.max()) if len(self._lengths) else 0
        positions = torch.arange(desired_length, device=self._lengths.device)
        rows = self.offsets()[:-1, None] + positions
        padding = self._values.new_full((1, self._values.shape[1]), padding_value)
        inside = positions < self._lengths[:, None]
        return torch.cat([self._values, padding])[rows.where(inside, len(self._values))]
