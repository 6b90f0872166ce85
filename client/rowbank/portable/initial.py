"""The initial values of docs/formats.md, in operations that ONNX has too.

Torch has no unsigned 64-bit arithmetic, so the hashes use signed numbers with the same bits.
"""

import math
from typing import Any

import torch

_UNIFORM, _NORMAL = 0, 1
_LOW = 2**32 - 1


def _shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
    """A shift to the right that brings in zeros. A division would go through floats in ONNX."""
    return x.bitwise_right_shift(torch.full_like(x, bits)) & ((1 << 64 - bits) - 1)


def _mix64(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def _mix32(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ _shifted(x, 16)) * 0x7FEB352D & _LOW
    x = (x ^ _shifted(x, 15)) * 0x846CA68B & _LOW
    return x ^ _shifted(x, 16)


def initial_values(ids: torch.Tensor, dim: int, recipe: dict[str, Any]) -> torch.Tensor:
    """FP32 rows for flat ids. `recipe` has the table's key, and its initialiser's kind, a and b."""
    key, a, b = _mix64(ids ^ recipe["key"])[:, None], recipe["a"], recipe["b"]
    low, high = key & _LOW, _shifted(key, 32)
    columns = torch.arange(dim, device=ids.device) * 0x9E3779B9

    def bits(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return _mix32(_mix32((first + columns) & _LOW) ^ second).double()

    share = (bits(low, high) + 0.5) * 2.0**-32
    if recipe["kind"] == _UNIFORM:
        rows = a + (b - a) * share
    elif recipe["kind"] == _NORMAL:
        turn = bits(high, low) * (2 * math.pi * 2.0**-32)
        # ONNX Runtime has no cosine in this precision.
        rows = a + b * (-2 * share.log()).sqrt() * (turn + math.pi / 2).sin()
    else:
        rows = torch.full_like(share, a)
    rows = rows.float().to(recipe["dtype"]).float()
    if scales := recipe.get("scales"):  # Weight decay has moved them. The first ids are unsigned.
        factors = torch.ones_like(rows[:, 0])
        for first, scale in scales:
            factors = factors.masked_fill((ids >= first) | (ids < 0), scale)
        rows = (rows * factors[:, None]).to(recipe["dtype"]).float()
    padding = recipe["padding"]
    return rows if padding is None else rows.masked_fill((ids == padding)[:, None], 0)
