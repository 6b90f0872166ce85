"""Parts: safetensors files of rows. A format (docs/checkpoints.md).

They are written and read here, as the safetensors library would copy every array again.
"""

import collections
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.arrays import HISTORY, STORED
from rowbank_proto.errors import CheckpointError
from rowbank_proto.v1 import table_pb2

from ..checks import ROW_TYPES
from ..net.workers import Task, Workers
from ..quantising import dequantise, packed_bytes
from ..tables.rows import RowBlock, state_widths, weight_bits
from .files import AnyDraft, check_digest, opened
from .manifest import File, Folder, SavedTable

_PART_BYTES = 12 << 20  # A part ends with the block that takes it past this.
_WRITES = 2  # Parts on their way to the disk while the next is fetched.
_WEIGHT_TYPES = ("F32", "F16", "BF16")  # In the order of RowType.
# Weights are handled as their bits, since NumPy has no BF16.
_NUMPY = {"I64": "<i8", "I32": "<i4", "U8": "u1", "F32": "<f4", "F16": "<i2", "BF16": "<i2"}

# Each tensor's type and the shape of one row, in file order: the widest first, so all are aligned.
Schema = dict[str, tuple[str, list[int]]]


def schema_of(table: SavedTable) -> Schema:
    spec = table.spec
    weights = (_WEIGHT_TYPES[spec.row_type], [spec.dim])
    if table.packing:
        weights = ("U8", [packed_bytes(spec.dim, table.packing)])
    schema: Schema = {"ids": ("I64", [])}
    if table.aged or not table.exported:
        schema["step"] = ("I64", [])
    if not table.exported:
        widths = state_widths(spec, table.slices)
        schema |= {"count": ("I32", [])} | {f"state.{n}": ("F32", [w]) for n, w in widths.items()}
    schema["weights"] = weights
    if not table.exported or (table.incremental and not spec.num_embeddings):
        schema["flags"] = ("U8", [])
    return schema


def _describe(schema: Schema, rows: int) -> tuple[dict[str, Any], int]:
    """The safetensors header, and the size of the data after it."""
    header, at = {}, 0
    for name, (kind, shape) in schema.items():
        end = at + rows * math.prod(shape) * np.dtype(_NUMPY[kind]).itemsize
        header[name] = {"dtype": kind, "shape": [rows, *shape], "data_offsets": [at, end]}
        at = end
    return header, at


def _array(spec: table_pb2.TableSpec, block: RowBlock, name: str, kind: str) -> NDArray[Any]:
    if name == "ids":
        return block.ids
    if name == "weights":
        return block.weights.numpy() if kind == "U8" else weight_bits(spec, block.weights)
    if name.startswith("state."):
        return block.state[name.removeprefix("state.")]
    assert block.history is not None
    return block.history[name].astype(_NUMPY[kind])


def _encode(spec: table_pb2.TableSpec, schema: Schema, blocks: list[RowBlock]) -> Iterator[Any]:
    header = json.dumps(_describe(schema, sum(len(block.ids) for block in blocks))[0]).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name, (kind, _) in schema.items():
        for block in blocks:
            yield _array(spec, block, name, kind).reshape(-1).view(np.uint8)
    blocks.clear()  # This frees the rows while the file is being synced.


class PartWriter:
    """Writes parts in the background. Leaving its `with` block waits for every write."""

    def __init__(self, draft: AnyDraft, advance: Callable[[int], None]) -> None:
        self._draft, self._advance = draft, advance
        self._workers = Workers("rowbank-save", _WRITES)
        self._running: collections.deque[Task[File]] = collections.deque()

    def add(
        self, table: SavedTable, number: int, span: int, blocks: Iterable[RowBlock]
    ) -> list[Task[File]]:
        """Write one span of the table that has this number in the checkpoint."""
        spec, schema = table.spec, schema_of(table)
        parts: list[Task[File]] = []
        for group, rows in _grouped(blocks, rows_in_a_part(table)):
            if len(self._running) == _WRITES:
                self._running[0].result()
                self._running.popleft()
            name = f"table{number:04}-part{span * 10**7 + len(parts):05}.safetensors"
            chunks = _encode(spec, schema, group)
            parts.append(self._workers.submit(self._draft.write, name, chunks, rows))
            self._running.append(parts[-1])
            self._advance(rows)
        return parts

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()
        for task in self._running:
            task.exception()


def rows_in_a_part(table: SavedTable) -> int:
    return max(_PART_BYTES // _describe(schema_of(table), 1)[1], 1)


def _grouped(blocks: Iterable[RowBlock], enough: int) -> Iterator[tuple[list[RowBlock], int]]:
    group, rows = [], 0
    for block in blocks:
        if len(block.ids):
            group.append(block)
            rows += len(block.ids)
        if rows >= enough:
            yield group, rows
            group, rows = [], 0
    if group:
        yield group, rows


def read_part(folder: Folder, table: SavedTable, part: File) -> RowBlock:
    with opened(folder, part) as source:
        data = np.empty(part.bytes, np.uint8)
        source.readinto(data)  # type: ignore[attr-defined]
    check_digest(folder, part, [data])
    schema = schema_of(table)
    header, size = _describe(schema, part.rows)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    try:
        found = json.loads(data[8:start].tobytes()) if start + size == len(data) else None
    except (ValueError, RecursionError):
        found = None
    if found != header or not part.rows:
        raise CheckpointError(
            f"{folder / part.file} does not hold {part.rows} rows of table {table.spec.name!r}"
        )
    arrays = {
        name: data[start:][slice(*at["data_offsets"])]
        .view(_NUMPY[at["dtype"]])
        .reshape(at["shape"])
        for name, at in header.items()
    }
    history = np.empty(part.rows, HISTORY)
    for name, usual in (("step", 0), ("count", 0), ("flags", STORED)):
        history[name] = arrays.pop(name, usual)
    ids, weights = arrays.pop("ids"), torch.from_numpy(arrays.pop("weights"))
    state = {name.removeprefix("state."): values for name, values in arrays.items()}
    if table.packing:
        return RowBlock(ids, dequantise(weights, table.spec.dim, table.packing), state, history)
    return RowBlock(ids, weights.view(ROW_TYPES[table.spec.row_type]), state, history)
