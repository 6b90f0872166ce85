"""A new table's first values: the module's weights, or the distribution that it draws them from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rowbank_proto.errors import InvalidInput
from rowbank_proto.v1 import table_pb2

from ..checks import ROW_TYPES
from ..init import Constant, Initialiser, Normal, Uniform
from ..net.connection import Connection
from ..tables.rows import RowBlock, write_rows

_CHUNK_BYTES = 32 << 20


class _Watch(TorchDispatchMode):
    """Works out the distribution that some code leaves in a tensor on the meta device."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._weight = weight
        self.found: Initialiser | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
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


def distribution_of(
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


def torch_distribution(module: nn.Embedding | nn.EmbeddingBag) -> Initialiser | None:
    """Torch's default, unless something else was drawn on the meta device, which forgets what."""
    defaults = (nn.Embedding.reset_parameters, nn.EmbeddingBag.reset_parameters)
    if type(module).reset_parameters not in defaults:
        return None
    if module.weight.is_meta:
        padding = None if module.padding_idx is None else 0
        if module.weight._version > nn.Embedding(1, 1, padding, device="meta").weight._version:
            return None
    return Normal()


def upload(connection: Connection, weight: torch.Tensor, record: table_pb2.Table) -> None:
    if weight.is_meta:
        return
    dtype, step = ROW_TYPES[record.spec.row_type], _CHUNK_BYTES // (4 * weight.shape[1] + 24)
    for start in range(0, len(weight), step):
        rows = weight.detach()[start : start + step].to("cpu", dtype)
        finite = rows.isfinite().all(1).numpy()
        if not finite.all():
            raise InvalidInput(
                f"cannot offload table {record.spec.name!r}: row {start + finite.argmin()} has a"
                f" NaN, or a value that {dtype} cannot hold"
            )
        write_rows(connection, record, RowBlock(np.arange(start, start + len(rows)), rows))
