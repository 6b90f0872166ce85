"""The outputs of the collections."""

import sys
from typing import Any

import torch


class PooledOutput:
    """What EmbeddingBagCollection returns; like TorchRec's KeyedTensor."""

    invalid: type[Exception] = ValueError
    unknown: type[Exception] = KeyError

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
            raise self.invalid(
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
            raise self.unknown(f"the output has no feature {key!r}; it has {self._keys}")
        return (self._parts or self.to_dict())[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __repr__(self) -> str:
        return f"PooledOutput(keys={self._keys}, shape={tuple(self._values.shape)})"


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


def _torchrec_types(batch: Any) -> Any:
    """TorchRec's module of tensor types if the batch is one of them, without importing it."""
    module = sys.modules.get("torchrec.sparse.jagged_tensor")
    return module if module and isinstance(batch, module.KeyedJaggedTensor) else None


def pooled_output(
    batch: Any, names: list[str], widths: list[int], values: torch.Tensor, bags: list[int]
) -> Any:
    """The output, in the batch's family of types. Flat `values` have a block for each name."""
    if values.dim() == 1:
        return PooledOutput(names, widths, values, bags)
    if torchrec := _torchrec_types(batch):
        return torchrec.KeyedTensor(list(names), list(widths), values)
    return PooledOutput(names, widths, values)


def jagged_output(batch: Any, values: torch.Tensor, lengths: torch.Tensor, ids: Any) -> Any:
    """One feature's rows, in the batch's family of types."""
    torchrec = _torchrec_types(batch)
    kind = torchrec.JaggedTensor if torchrec else JaggedOutput
    return kind(values=values, lengths=lengths, weights=ids)
