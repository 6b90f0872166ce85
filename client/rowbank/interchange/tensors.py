"""A matrix in `.npy` or safetensors files, as the rows of a bounded table."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rowbank_proto.errors import CheckpointError, InvalidInput

from ..checkpoint.files import as_folder
from ..tables.rows import RowBlock
from ..utils.checks import ROW_TYPES
from .scales import Scale, scale_names, scales_of
from .sources import SourceFile, block_rows, finite_rows, natural_order, size_of
from .stored import StoredTensor, TensorIndex, is_index, npy_tensor


class TensorRows:
    """`dtype` is a table's type that holds the values; FP8 and float64 give FP32."""

    def __init__(self, pieces: Sequence[StoredTensor], index: TensorIndex | None = None) -> None:
        for piece in pieces:
            _check_matrix(piece, pieces[0])
        self.pieces = pieces
        self.rows, self.dim = sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]
        if not self.rows * self.dim:
            raise InvalidInput(f"{pieces[0]} is empty: its shape is {list(pieces[0].shape)}")
        kind, *others = {piece.dtype for piece in pieces}
        self.dtype: torch.dtype = kind if kind in ROW_TYPES and not others else torch.float32
        self.scales: Sequence[Scale | None] = scales_of(index, pieces) if index else [None]

    def blocks(self, dtype: torch.dtype | None = None) -> Iterator[RowBlock]:
        """Every row in order, with ids from 0, checked to be finite in `dtype` or its own."""
        step, base = block_rows(self.dim), 0
        for piece, scale in zip(self.pieces, self.scales):
            for first in range(0, piece.shape[0], step):
                values = piece.read(first, min(first + step, piece.shape[0]))
                values = scale.widen(values, first) if scale else values
                rows = finite_rows(values, dtype or self.dtype, str(piece), first)
                yield RowBlock(np.arange(base + first, base + first + len(rows)), rows)
            base += piece.shape[0]


def tensor_index(source: Any) -> TensorIndex:
    """Each tensor of a safetensors file or folder by name, with its `file`, `shape` and `dtype`."""
    return TensorIndex(source)


def open_tensor(source: Any, key: str | None = None) -> TensorRows:
    """`key` is a tensor's name, or a glob for its pieces. A lone matrix needs none.

    `source` is a path, a URL, or what `tensor_index` gave for one.
    """
    if not isinstance(key, str | None):
        raise InvalidInput(f"key must be a tensor's name or a pattern, not {key!r}")
    if not isinstance(source, TensorIndex):
        path = as_folder(source, "source")
        if not is_index(source) and (size := size_of(path)) is not None:
            file = SourceFile(path, size)
            if (kind := file.kind()) == "npy":
                return _open_npy(file, key)
            if kind != "safetensors":
                raise InvalidInput(
                    f"{file} is not a .npy, safetensors or Parquet file. Pickles and archives, such"
                    " as .pt, .bin and .npz, are never opened; save the table in one of those three"
                )
        source = TensorIndex(source)
    return TensorRows([source[name] for name in _chosen(source, key)], source)


def _open_npy(file: SourceFile, key: str | None) -> TensorRows:
    if key is not None:
        raise InvalidInput(f"{file} holds one array, which has no name; leave out key")
    (tensor := npy_tensor(file)).check_whole()
    return TensorRows([tensor])


def _check_matrix(piece: StoredTensor, first: StoredTensor) -> None:
    if len(piece.shape) != 2:
        raise InvalidInput(f"{piece} has the shape {list(piece.shape)}; a table needs [rows, dim]")
    if piece.dtype is None or not piece.dtype.is_floating_point:
        raise InvalidInput(
            f"{piece} holds {piece.dtype or 'a packed type'}; convert it to floats of 8 to 64 bits"
        )
    if piece.shape[1] != first.shape[1]:
        raise InvalidInput(
            f"{piece} has {piece.shape[1]} columns from row 0 on, and {first} has"
            f" {first.shape[1]}; pieces must be ranges of one table's rows"
        )


def _chosen(index: TensorIndex, key: str | None) -> list[str]:
    if key is not None and key in index:
        return [key]
    scales = {scale for name in index for scale in scale_names(name)}
    names = sorted(index.keys() - scales, key=natural_order)
    if key is None:
        matrices = [name for name in names if len(index[name].shape) == 2] or names
        if len(matrices) != 1:
            raise InvalidInput(
                f"{index.path} has {len(matrices)} matrices; choose one with key (--key), by its"
                f" name or by a pattern for its pieces: {_listed(matrices)}"
            )
        return matrices
    if not (pieces := [name for name in names if fnmatch.fnmatchcase(name, key)]):
        raise InvalidInput(f"{index.path} has no tensor like {key!r}; it has {_listed(names)}")
    if len(pieces) > 1:  # A loose pattern also finds the scale that the pieces share.
        pieces = [name for name in pieces if not name.endswith(("_scale", "_scale_inv"))] or pieces
    for before, after in itertools.pairwise(pieces):
        _check_neighbours(index, key, before, after)
    return pieces


def _check_neighbours(index: TensorIndex, key: str, before: str, after: str) -> None:
    ones, others = natural_order(before), natural_order(after)
    steps = [other - one for one, other in zip(ones[1::2], others[1::2]) if one != other]
    if ones[::2] != others[::2] or len(steps) != 1:
        raise InvalidInput(
            f"{key!r} matches {before!r} and {after!r} in {index.path}, which are not pieces of one"
            " tensor; give a pattern whose matches differ in one number alone"
        )
    if steps != [1]:
        raise CheckpointError(f"{index.path} lacks the piece between {before!r} and {after!r}")


def _listed(names: Sequence[str]) -> str:
    """Likely tables come first, and names that differ only in their numbers appear once."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: "emb" not in name.lower()):
        kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
    shown = [repr(own[0]) + f" to {own[-1]!r}" * (len(own) > 1) for own in kinds.values()]
    return ", ".join(shown[:12]) + ", ..." * (len(shown) > 12) or "none"
