"""A new table's first values: the module's weights, or the distribution that it draws them from."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rowbank_proto.v1 import table_pb2

from ..init import Initialiser, Normal
from ..interchange.creating import write_blocks
from ..interchange.sources import block_rows
from ..net.connection import Connection
from ..parameters.fills import distribution_of
from ..tables.rows import RowBlock, check_finite, read_rows
from ..tables.survey import Found
from ..utils.checks import ROW_TYPES
from ..utils.torch_private import version_of
from .finding import Use, base_of

Blocks = Callable[[], Iterator[RowBlock]]


class FirstRows(NamedTuple):
    length: int  # Of the weight.
    stored: int  # How many rows the blocks have. The others are drawn from a distribution.
    blocks: Blocks


def initialiser_of(use: Use, model: nn.Module) -> Initialiser | None:
    """The distribution that the model draws the weight from, if that is known."""
    base: Any = base_of(use.owner)
    weight, padding = use.holder.weight, use.holder.padding_idx
    # A transformers model has this method, and calls it on its modules unless they are on meta.
    around: list[Any] = [m for m in model.modules() if weight.is_meta and use.holder in m.modules()]
    if owners := [module for module in around if hasattr(module, "_init_weights")]:

        def fill(stand_in: torch.Tensor) -> None:
            """Initialise a copy from the holder outwards, since a parent may have the last word."""
            tensors = (*owners[0].parameters(), *owners[0].buffers())
            memo: Any = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}
            memo[id(weight)] = stand_in
            copy.deepcopy(owners[0], memo)
            for module in reversed(around):
                for owner in [own for own in owners if module in own.modules()][-1:]:
                    memo[id(owner)]._init_weights(memo[id(module)])

        return distribution_of(fill, weight, padding)
    if type(use.owner).reset_parameters is not base.reset_parameters:
        return None
    if use.config:
        return distribution_of(use.config.init_fn, weight)
    if weight.is_meta:  # It forgets what was drawn, but not that something more was.
        fresh = nn.Embedding(1, 1, None if padding is None else 0, device="meta")
        if version_of(weight) > version_of(fresh.weight):
            return None
    return Normal()


def first_rows(weight: torch.Tensor, given: Blocks | None) -> FirstRows:
    """The `given` rows, or else the values that the weight has now."""
    if given:
        return FirstRows(len(weight), len(weight), given)
    values, step = weight.detach(), block_rows(weight.shape[1])
    stored = 0 if weight.is_meta else len(weight)

    def blocks() -> Iterator[RowBlock]:
        for start in range(0, stored, step):
            rows = values[start : start + step].cpu()
            yield RowBlock(np.arange(start, start + len(rows)), rows)

    return FirstRows(len(weight), stored, blocks)


def _typed(start: FirstRows, record: table_pb2.Table) -> Iterator[RowBlock]:
    dtype = ROW_TYPES[record.spec.row_type]
    return (RowBlock(block.ids, block.weights.to(dtype)) for block in start.blocks())


def upload(connection: Connection, start: FirstRows, record: table_pb2.Table) -> None:
    def checked() -> Iterator[RowBlock]:
        for block in _typed(start, record):
            check_finite(record.spec.name, block.ids, block.weights)
            yield block

    write_blocks(connection, record, checked(), start.stored, f"filling {record.spec.name}")


def is_as_given(
    connection: Connection, start: FirstRows, wanted: table_pb2.TableSpec, found: Found
) -> bool:
    """Whether an untrained table is just what offloading would have made."""
    stored = found.table.spec
    starts = [
        (spec.init, spec.seed, spec.HasField("padding_id"), spec.padding_id)
        for spec in (stored, wanted)
    ]
    if starts[0] != starts[1] or found.rows != start.stored:
        return False
    return all(
        np.array_equal(read_rows(connection, found.table, block.ids)[0], block.weights.float())
        for block in _typed(start, found.table)
    )
