"""Rows outside a training step: reading, writing and deleting them, cell by cell."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import STATE, Rule, record_words, state_columns
from rowbank_proto.arrays import ROWS_FORM, SEGMENT
from rowbank_proto.framing import Blank, frame, unpack
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

from ..checks import ROW_TYPES
from ..net.connection import Connection
from ..net.link import Link
from .bound import partition

_MESSAGE_BYTES = 16 << 20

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


def column_slices(record: table_pb2.Table) -> list[Columns]:
    return list(dict.fromkeys((cell.column_start, cell.column_end) for cell in record.cells))


def words_of(spec: table_pb2.TableSpec, columns: Columns) -> int:
    return record_words(columns[1] - columns[0], spec.row_type, spec.optimizer.rule)


def weight_bits(spec: table_pb2.TableSpec, array: Any) -> NDArray[Any]:
    """Weights, or the records that start with them, as integers; NumPy has no BF16."""
    if isinstance(array, torch.Tensor):
        return array.view(torch.int16 if spec.row_type else torch.int32).numpy()
    return array.view(np.int16 if spec.row_type else np.int32)


def state_places(record: table_pb2.Table, columns: Columns) -> dict[str, tuple[slice, slice, int]]:
    """For each piece of state: its words in this slice's records, and its columns and whole width
    in a RowBlock."""
    spec, slices = record.spec, column_slices(record)
    index, places = slices.index(columns), {}
    layout = state_columns(columns[1] - columns[0], spec.row_type, spec.optimizer.rule)
    for name, words in layout.items():
        if name in STATE[Rule(spec.optimizer.rule)].scalars:
            places[name] = (words, slice(index, index + 1), len(slices))
        else:
            places[name] = (words, slice(*columns), spec.dim)
    return places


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
            (record.generation + index, columns, positions[start : start + most])
            for start in range(0, len(positions), most)
        )
    return calls


def read_rows(
    connection: Connection, record: table_pb2.Table, ids: NDArray[np.int64]
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Each id's weights, which are its initial ones if it has no row, and whether it has one."""
    weights, present = np.empty((len(ids), record.spec.dim), np.float32), np.zeros(len(ids), bool)
    calls = _calls(connection, record, ids)

    def read(link: Link) -> None:
        for handle, (start, end), positions in calls[link]:
            segment = np.array([(handle, len(positions), ROWS_FORM)], SEGMENT)
            request = pb.LookupRequest(header=link.header(), presence=True)
            reply = link.exchange("Lookup", frame(request, [segment, ids[positions]])[0])
            values, _, stored = unpack(*reply, np.float32, np.int32, np.uint8)
            weights[positions, start:end] = values.reshape(-1, end - start)
            if start == 0:
                present[positions] = stored

    connection.each(read, calls)
    return weights, present


def write_rows(connection: Connection, record: table_pb2.Table, block: RowBlock) -> None:
    """The ids must be distinct. Histories are taken only by a table that is still hidden."""
    spec, calls = record.spec, _calls(connection, record, block.ids)
    bits = weight_bits(spec, block.weights.to(ROW_TYPES[spec.row_type]).contiguous())

    def write(link: Link) -> None:
        for handle, columns, positions in calls[link]:
            words = words_of(spec, columns)
            arrays: list[Any] = [block.ids[positions], Blank(np.float32, len(positions) * words)]
            arrays += [] if block.history is None else [block.history[positions]]
            data, views = frame(_request(connection, link, handle), arrays)
            records = views[1].reshape(-1, words)
            records[:] = 0
            own = bits[:, slice(*columns)].take(positions, 0)
            weight_bits(spec, records)[:, : own.shape[1]] = own
            for name, (place, source, _) in state_places(record, columns).items():
                if name in block.state:
                    records[:, place] = block.state[name][:, source].take(positions, 0)
            link.call("Write", data)

    with connection.write_lock:
        connection.each(write, calls)


def delete_rows(connection: Connection, record: table_pb2.Table, ids: NDArray[np.int64]) -> None:
    calls = _calls(connection, record, ids)

    def delete(link: Link) -> None:
        for handle, _, positions in calls[link]:
            request = _request(connection, link, handle)
            request.delete = True
            link.call("Write", frame(request, [ids[positions]])[0])

    with connection.write_lock:
        connection.each(delete, calls)


def _request(connection: Connection, link: Link, handle: int) -> pb.WriteRequest:
    number = next(connection.write_numbers)
    return pb.WriteRequest(
        header=link.header(), client=connection.client, number=number, cell=handle
    )
