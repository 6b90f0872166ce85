"""Which tensors of a pretrained model's files hold a table, by transformers' own rules."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from rowbank_proto.errors import InvalidInput

from ..interchange.scales import scale_names
from ..interchange.sources import natural_order
from ..interchange.stored import TensorIndex
from ..interchange.tensors import TensorRows


class StoredWeights:
    """The tensors of some files, by the keys that they have in a model."""

    def __init__(self, model: Any, index: TensorIndex, transforms: Sequence[Any]) -> None:
        renamings = [own for own in transforms if isinstance(own, WeightRenaming)]
        converters = [own for own in transforms if isinstance(own, WeightConverter)]
        by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
        known, prefix = model.state_dict(), model.base_model_prefix
        scales = {scale for name in index for scale in scale_names(name)}
        self._index = index
        self.names: dict[str, list[str]] = {}
        self._operations: dict[str, list[Any]] = {}
        for name in sorted(index.keys() - scales, key=natural_order):
            key, pattern = rename_source_key(name, renamings, converters, prefix, known)
            if key not in known and name in known:
                key, pattern = name, None
            self.names.setdefault(key, []).append(name)
            self._operations[key] = by_pattern[pattern].operations if pattern else []

    def rows(self, keys: Sequence[str], shape: torch.Size) -> TensorRows | None:
        """The rows of a weight that has these keys, or None if the files lack it."""
        found = [self._open(key, shape) for key in keys if key in self.names]
        for one, other in itertools.pairwise(found):
            if not _are_equal(one, other):
                raise InvalidInput(
                    f"the model ties {one.pieces[0]} to {other.pieces[0]}, whose values differ;"
                    " pass tie_word_embeddings=False"
                )
        return found[0] if found else None

    def _open(self, key: str, shape: torch.Size) -> TensorRows:
        for operation in self._operations[key]:
            kind = type(operation).__name__
            if kind != "Fp8Dequantize" and not (
                type(operation) is Concatenate and operation.dim == 0
            ):
                raise InvalidInput(
                    f"transformers makes {key!r} from its files by {kind}, which needs it whole"
                )
        rows = TensorRows([self._index[name] for name in self.names[key]], self._index)
        if (rows.rows, rows.dim) != tuple(shape):
            pieces = f" in {len(rows.pieces)} pieces" * (len(rows.pieces) > 1)
            raise InvalidInput(
                f"the model's configuration gives it the shape {list(shape)}, and"
                f" {self._index.path} has {[rows.rows, rows.dim]}{pieces}; load it with the"
                " configuration that it was saved with, and resize it afterwards"
            )
        return rows


def _are_equal(one: TensorRows, other: TensorRows) -> bool:
    digests = [xxhash.xxh3_128(), xxhash.xxh3_128()]
    for digest, rows in zip(digests, (one, other)):
        for block in rows.blocks(torch.float32):
            digest.update(block.weights.numpy().tobytes())
    return digests[0].digest() == digests[1].digest()
