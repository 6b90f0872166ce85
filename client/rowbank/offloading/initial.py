"""A new table's first values: the module's weights, or the distribution that it draws them from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rowbank_proto.v1 import table_pb2

from ..checks import ROW_TYPES
from ..init import Constant, Initialiser, Normal, Uniform
from ..net.connection import Connection
from ..tables.rows import RowBlock, check_finite, write_rows
from ..torch_private import DispatchMode, is_mutating, version_of
from .finding import Use, base_of

_CHUNK_BYTES = 32 << 20


class _Watch(DispatchMode):
    """Works out the distribution that some code leaves in a tensor on the meta device."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._weight = weight
        self.found: Initialiser | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_mutating(func):
            aten, values = torch.ops.aten, args[1:]
            whole = getattr(args[0] if args else None, "shape", None) == self._weight.shape
            self.found = None
            # Trailing arguments that have their default values are left out.
            if whole and func is aten.uniform_.default:
                self.found = Uniform(*values, *(0.0, 1.0)[len(values) :])
            elif whole and func is aten.normal_.default:
                self.found = Normal(*values)
            elif whole and func in (aten.fill_.Scalar, aten.zero_.default):
                self.found = Constant(*values)
        return func(*args, **kwargs or {})


def _distribution_of(
    init_fn: Callable[[torch.Tensor], Any], like: torch.Tensor
) -> Initialiser | None:
    """What a TorchRec `init_fn` draws from, if the shards can draw from it too."""
    weight = torch.empty(like.shape, dtype=like.dtype, device="meta")
    try:
        with _Watch(weight) as watch:
            init_fn(weight)
    except Exception:  # It needs real values, so it is none of the three.
        return None
    return watch.found


def initialiser_of(use: Use) -> Initialiser | None:
    """The distribution that the module draws its weight from, if that is known."""
    base: Any = base_of(use.owner)
    weight = use.holder.weight
    if type(use.owner).reset_parameters is not base.reset_parameters:
        return None
    if use.config:
        return _distribution_of(use.config.init_fn, weight)
    if weight.is_meta:  # It forgets what was drawn, but not that something more was.
        padding = None if use.holder.padding_idx is None else 0
        if version_of(weight) > version_of(nn.Embedding(1, 1, padding, device="meta").weight):
            return None
    return Normal()


def upload(connection: Connection, weight: torch.Tensor, record: table_pb2.Table) -> None:
    if weight.is_meta:
        return
    dtype, step = ROW_TYPES[record.spec.row_type], _CHUNK_BYTES // (4 * weight.shape[1] + 24)
    for start in range(0, len(weight), step):
        rows = weight.detach()[start : start + step].to("cpu", dtype)
        ids = np.arange(start, start + len(rows))
        check_finite(record.spec.name, ids, rows)
        write_rows(connection, record, RowBlock(ids, rows))
