"""Rows outside a training step: reading, writing and deleting them, cell by cell."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule, record_words, state_columns, weight_words
from rowbank_proto.arrays import ROWS_FORM
from rowbank_proto.errors import InvalidInput, ShardUnavailable
from rowbank_proto.framing import Blank, frame, joined, reply_bytes, unpack
from rowbank_proto.routing import table_key
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..net.connection import Connection
from ..net.link import Link, Reply
from ..net.workers import Task, results
from ..utils.checks import ROW_TYPES
from .bound import partition

_MESSAGE_BYTES = 16 << 20
_FEW_VALUES = 1 << 16  # These surely fit one message.
_SEGMENT = struct.Struct("<3q")  # As `WIRE_SEGMENT`.

Columns = tuple[int, int]


@dataclass
class RowBlock:
    """Whole rows of one table, independent of its placement but for per-row statistics."""

    ids: NDArray[np.int64]
    weights: torch.Tensor  # [n, dim] on the host, in the table's type.
    # By the names in layout.STATE; what is missing is zero. A vector is [n, dim]. A per-row
    # statistic is [n, slices], with a column for each of the table's `column_slices`.
    state: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    history: NDArray[np.void] | None = None  # rowbank_proto.arrays.HISTORY.

    def select(self, wanted: NDArray[np.bool_]) -> RowBlock:
        """The wanted rows. If that is all of them, this is the block itself."""
        if wanted.all():
            return self
        return RowBlock(
            self.ids[wanted],
            self.weights[torch.from_numpy(wanted)],
            {name: values[wanted] for name, values in self.state.items()},
            None if self.history is None else self.history[wanted],
        )


def column_slices(record: table_pb2.Table) -> list[Columns]:
    return list(dict.fromkeys((cell.column_start, cell.column_end) for cell in record.cells))


def slice_of(record: table_pb2.Table, columns: Columns) -> table_pb2.Table:
    """One column slice as if it were a table, whose rows can be scanned and written alone."""
    part = table_pb2.Table(spec=record.spec, generation=record.generation, shards=record.shards)
    part.spec.dim = columns[1] - columns[0]
    for index, cell in enumerate(record.cells):
        if (cell.column_start, cell.column_end) == columns:
            own = part.cells.add()
            own.CopyFrom(cell)
            own.column_start, own.column_end, own.handle = (
                0,
                part.spec.dim,
                handle_of(record, index),
            )
    return part


def state_widths(spec: table_pb2.TableSpec, slices: Sequence[Columns]) -> dict[str, int]:
    """The columns that each kind of state has in a RowBlock."""
    state = STATE[Rule(spec.optimizer.rule)]
    return dict.fromkeys(state.vectors, spec.dim) | dict.fromkeys(state.scalars, len(slices))


def reslice(
    statistic: NDArray[np.float32], old: Sequence[Columns], new: Sequence[Columns]
) -> NDArray[np.float32]:
    """A per-row statistic for other column slices: the mean over each new slice's columns."""
    if list(old) == list(new):
        return statistic
    result = np.zeros((len(statistic), len(new)))
    for target, (start, end) in enumerate(new):
        for source, (first, last) in enumerate(old):
            if (shared := min(end, last) - max(start, first)) > 0:
                result[:, target] += statistic[:, source] * np.array([shared / (end - start)])
    return result.astype(np.float32)


def initial_weights(spec: table_pb2.TableSpec, ids: NDArray[np.int64]) -> torch.Tensor:
    """What the ids read as while they have no row, in the table's type."""
    from rowbank_kernels.cpu.initial import initial_rows  # Loads Numba.

    weights, init = np.empty((len(ids), spec.dim), np.float32), spec.init
    key = table_key(spec.name, spec.seed)
    initial_rows(key, init.kind, init.a, init.b, ids, spec.dim, weights.reshape(-1))
    if spec.HasField("padding_id"):
        weights[ids == spec.padding_id] = 0
    return torch.from_numpy(weights).to(ROW_TYPES[spec.row_type])


def check_finite(name: str, ids: NDArray[np.int64], rows: torch.Tensor) -> None:
    finite = rows.isfinite().all(1).numpy()
    if not finite.all():
        raise InvalidInput(
            f"the row for id {ids[finite.argmin()]} of table {name!r} has a NaN, or a value that"
            f" {rows.dtype} cannot hold"
        )


def converted(name: str, block: RowBlock, dtype: torch.dtype) -> torch.Tensor:
    """The block's weights in another type. Raises if that would make a finite one infinite."""
    weights = block.weights.to(dtype)
    if dtype not in (block.weights.dtype, torch.float32) and weights.isinf().any():
        finite = block.weights.isfinite().all(1)
        check_finite(name, block.ids[finite.numpy()], weights[finite])
    return weights


def words_of(spec: table_pb2.TableSpec, columns: Columns) -> int:
    return record_words(columns[1] - columns[0], spec.row_type, spec.optimizer.rule)


def weight_bits(spec: table_pb2.TableSpec, array: Any) -> NDArray[Any]:
    """Weights, or the records that start with them, as integers; NumPy has no BF16."""
    if isinstance(array, torch.Tensor):
        return array.view(torch.int16 if spec.row_type else torch.int32).numpy()
    return array.view(np.int16 if spec.row_type else np.int32)


def state_places(record: table_pb2.Table, columns: Columns) -> dict[str, tuple[slice, slice]]:
    """Each kind of state's words in this slice's records, and its columns in a RowBlock."""
    spec, slices = record.spec, column_slices(record)
    index, scalars = slices.index(columns), STATE[Rule(spec.optimizer.rule)].scalars
    layout = state_columns(columns[1] - columns[0], spec.row_type, spec.optimizer.rule)
    return {
        name: (words, slice(index, index + 1) if name in scalars else slice(*columns))
        for name, words in layout.items()
    }


def _calls(
    connection: Connection, record: table_pb2.Table, ids: NDArray[np.int64]
) -> dict[Link, list[tuple[int, Columns, NDArray[np.intp]]]]:
    """For each shard, its calls: a cell's handle, its columns, and positions in `ids`."""
    calls: dict[Link, list[tuple[int, Columns, NDArray[np.intp]]]] = {}
    for index, positions in partition(record, ids).items():
        cell = record.cells[index]
        columns = (cell.column_start, cell.column_end)
        words = max(words_of(record.spec, columns), columns[1] - columns[0])
        most = _MESSAGE_BYTES // (4 * words + 24)
        calls.setdefault(connection.by_identity[cell.shard], []).extend(
            (handle_of(record, index), columns, positions[start : start + most])
            for start in range(0, len(positions), most)
        )
    return calls


def _ask(link: Link, handle: int, ids: NDArray[np.int64], width: int) -> Task[Reply]:
    request = pb.LookupRequest(header=link.header(), presence=True)
    data = joined(request, [_SEGMENT.pack(handle, len(ids), ROWS_FORM), ids.tobytes()])
    return link.start("Lookup", data, reply_size=reply_bytes(len(ids) * (4 * width + 1)))


def read_rows(
    connection: Connection, record: table_pb2.Table, ids: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Each id's weights, which are its initial ones if it has no row, and whether it has one."""
    connection.check()
    dim = record.spec.dim
    if len(record.cells) == 1 and 0 < len(ids) * dim <= _FEW_VALUES:
        link = connection.by_identity[record.cells[0].shard]
        reply = _ask(link, handle_of(record, 0), ids, dim).result()
        values, _, stored = unpack(*reply, np.float32, np.int32, np.bool_)
        return values.reshape(len(ids), dim).copy(), stored.copy()
    weights, present = np.empty((len(ids), dim), np.float32), np.zeros(len(ids), bool)
    calls = _calls(connection, record, ids)
    for turn in itertools.zip_longest(*calls.values()):  # One call at a time to each shard.
        own = [(link, call) for link, call in zip(calls, turn) if call]
        replies = results(
            _ask(link, handle, ids[at], end - begin) for link, (handle, (begin, end), at) in own
        )
        for (_, (_, (begin, end), positions)), reply in zip(own, replies):
            values, _, stored = unpack(*reply, np.float32, np.int32, np.uint8)
            weights[positions, begin:end] = values.reshape(-1, end - begin)
            if begin == 0:
                present[positions] = stored
    return weights, present


def write_rows(
    connection: Connection, record: table_pb2.Table, block: RowBlock, weights_only: bool = False
) -> None:
    """Write rows with distinct ids. Only a table that is still hidden takes their histories.

    With `weights_only`, each row keeps the optimizer state that it has, and the block has none.
    """
    if weights_only:
        assert not block.state and block.history is None
    spec, calls = record.spec, _calls(connection, record, block.ids)
    bits = weight_bits(spec, converted(spec.name, block, ROW_TYPES[spec.row_type]).contiguous())

    def write(link: Link) -> None:
        for handle, columns, positions in calls[link]:
            words = words_of(spec, columns)
            if weights_only:
                words = weight_words(columns[1] - columns[0], spec.row_type)
            arrays: list[Any] = [block.ids[positions], Blank(np.float32, len(positions) * words)]
            arrays += [] if block.history is None else [block.history[positions]]
            request = write_request(connection, link, handle)
            request.weights_only = weights_only
            data, views = frame(request, arrays)
            records = views[0].reshape(-1, words)
            records[:] = 0
            own = bits[positions, slice(*columns)]
            weight_bits(spec, records)[:, : own.shape[1]] = own
            for name, (place, source) in state_places(record, columns).items():
                if name in block.state:
                    records[:, place] = block.state[name][positions, source]
            link.call("Write", data)

    in_order(connection, write, calls)


def delete_rows(connection: Connection, record: table_pb2.Table, ids: NDArray[np.int64]) -> None:
    calls = _calls(connection, record, ids)

    def delete(link: Link) -> None:
        for handle, _, positions in calls[link]:
            request = write_request(connection, link, handle)
            request.delete = True
            link.call("Write", frame(request, [ids[positions]])[0])

    in_order(connection, delete, calls)


def in_order(connection: Connection, task: Callable[[Link], None], links: Iterable[Link]) -> None:
    def locked(link: Link) -> None:
        before = link.outage
        with link.writing:
            if link.outage is not before:  # Or each waiting thread would take a whole timeout.
                raise ShardUnavailable(link.outage)
            task(link)

    connection.each(locked, links)


def write_request(connection: Connection, link: Link, handle: int, **kind: Any) -> pb.WriteRequest:
    client, number = connection.client, next(connection.write_numbers)
    return pb.WriteRequest(header=link.header(), client=client, number=number, cell=handle, **kind)
