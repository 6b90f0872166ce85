"""A table's history of settings, outside its shards: copying it, and bringing rows up to date."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.idle.settings import SETTING_CHANGE
from rowbank_kernels.interface import KERNEL_SEGMENT, Store
from rowbank_kernels.layout import STATE, Rule, record_words, state_columns
from rowbank_proto.arrays import STORED
from rowbank_proto.framing import frame, unpack
from rowbank_proto.limits import MAX_CHANGES
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1.table_pb2 import Table, TableSpec

from ..net.connection import Connection
from ..net.link import Link
from .rows import RowBlock, in_order, weight_bits, write_request

if TYPE_CHECKING:
    from rowbank_kernels.idle.history import SettingsHistory

Changes = NDArray[np.void]
NO_CHANGES = np.empty(0, SETTING_CHANGE)


def read_changes(connection: Connection, snapshot: str, record: Table, step: int) -> Changes:
    """The changes of settings after that step. Every cell of a synchronous table has the same."""
    link, pages = connection.by_identity[record.cells[0].shard], [NO_CHANGES]
    request = pb.ScanRequest(name=snapshot, cell=handle_of(record, 0), settings_after=step)
    while record.has_history:
        reply, payload = link.exchange("Scan", request)
        pages += unpack(reply, payload, SETTING_CHANGE)
        if not reply.HasField("after"):
            break
        request.after = reply.after
    return np.concatenate(pages, dtype=SETTING_CHANGE)


def write_history(connection: Connection, record: Table, changes: Changes) -> None:
    """Give a hidden table these changes, in place of any that it has from their first step on."""
    steps = changes["step"]
    edges = [*np.unique(steps.searchsorted(steps[::MAX_CHANGES])).tolist(), len(changes)]
    cells = enumerate(record.cells if len(changes) else ())
    handles = {connection.by_identity[cell.shard]: handle_of(record, at) for at, cell in cells}

    def write(link: Link) -> None:
        for start, end in itertools.pairwise(edges):
            request = write_request(connection, link, handles[link], settings=True)
            link.call("Write", frame(request, [changes[start:end]])[0])

    in_order(connection, write, handles)


def history_of(spec: TableSpec, step: int, layers: list[Changes]) -> "SettingsHistory | None":
    """None if idle rows have never moved. Each layer of changes continues those before it."""
    if not any(map(len, layers)):
        return None
    from rowbank_kernels.idle.history import SettingsHistory  # Loads Numba.

    history = SettingsHistory.empty(spec.optimizer.rule)
    for changes in layers:
        history = history.spliced(changes, step)
    return history


def caught_up(spec: TableSpec, history: "SettingsHistory | None", block: RowBlock) -> RowBlock:
    """Bring a block up to date in place, with the kernel that a shard would use."""
    if history is None or not len(block.ids):
        return block
    from rowbank_kernels.cpu.backend import CpuKernels
    from rowbank_kernels.idle.effects import NO_ROW, WHOLE

    assert block.history is not None
    kind = (spec.dim, spec.row_type, history.rule)
    records = np.zeros((len(block.ids), record_words(*kind)), np.float32)
    weights, bits = weight_bits(spec, block.weights), weight_bits(spec, records)[:, : spec.dim]
    # Rules with a statistic for each row move no idle row, so only vectors can change.
    vectors = block.state.keys() & STATE[Rule(history.rule)].vectors
    columns = {name: own for name, own in state_columns(*kind).items() if name in vectors}
    bits[:] = weights
    for name, own in columns.items():
        records[:, own] = block.state[name]
    kinds = np.where(block.history["flags"] & STORED, WHOLE, NO_ROW)
    spans = history.spans(block.ids, block.history["step"], kinds.astype(np.uint8))
    flat, segment = records.reshape(-1), np.array([(*kind, 0, len(records), 0)], KERNEL_SEGMENT)
    addresses: Any = records.shape[1] * np.arange(len(records))
    CpuKernels().catch_up(Store(flat, flat), addresses, segment, spans, np.empty(0, np.uint32))
    weights[:] = bits
    block.state |= {name: records[:, own].copy() for name, own in columns.items()}
    return block
