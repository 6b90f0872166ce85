"""Rows as 8-bit or 4-bit integers, each with a scale and a bias. A format (docs/formats.md)."""

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput

from ..portable.rows import dequantise

__all__ = ["PACKINGS", "dequantise", "packed_bytes", "quantise"]

PACKINGS = ("int8", "int4")


def packed_bytes(dim: int, packing: str) -> int:
    return dim + 8 if packing == "int8" else (dim + 1) // 2 + 4


def quantise(
    name: str, ids: NDArray[np.int64], weights: torch.Tensor, packing: str
) -> torch.Tensor:
    """Each row's levels run evenly from its least weight to its greatest."""
    rows = weights.float().numpy()
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    with np.errstate(all="ignore"):
        if packing == "int8":
            trailer = np.hstack([(high - low) / np.float32(255), low])
            levels = np.rint((rows - low) * (np.float32(255) / (high - low + np.float32(1e-8))))
        else:  # The levels are chosen for the scale and bias as FP16 has rounded them.
            bias = low.astype(np.float16)
            scale = ((high - bias) / np.float32(15)).astype(np.float16)
            scale[scale == 0] = 1
            trailer = np.hstack([scale, bias])
            levels = np.rint((rows - bias) * (1 / scale.astype(np.float32))).clip(0, 15)
    if not (fit := np.isfinite(trailer).all(1)).all():
        raise InvalidInput(
            f"the row for id {ids[fit.argmin()]} of table {name!r} has a NaN, or values that"
            f" {packing} cannot hold"
        )
    packed = levels.astype(np.uint8)
    if packing == "int4":
        packed = np.pad(packed, ((0, 0), (0, rows.shape[1] % 2)))
        packed = packed[:, ::2] | packed[:, 1::2] << 4
    return torch.from_numpy(np.hstack([packed, trailer.view(np.uint8)]))
