"""A stored table as one connection knows it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput, TableNotFound
from rowbank_proto.routing import BUCKETS, buckets_of
from rowbank_proto.specs import bucket_count
from rowbank_proto.v1 import table_pb2

from .config import stored_optimizer
from .update_rules import Optimizer


class BoundTable:
    """An open table, which all of the connection's modules and handles for it share.

    `record` changes when the table is loaded, is resized, moves or gets another optimizer.
    """

    def __init__(self, record: table_pb2.Table) -> None:
        self.record = record
        self.name = record.spec.name
        self.gone = False
        # What this connection's modules do with it. A load must leave them able to go on.
        self.is_in_module = self.has_own_rule = False
        self.parameters: weakref.WeakSet[Any] = weakref.WeakSet()  # They are told of a load.
        self.switches = 0  # Of the connection's view in which the record was found.
        self.ask_shards: Callable[[], object] = lambda: None  # Brings `record` up to date.
        self.in_doubt = False  # It may have lost steps.
        self.check_sound: Callable[[], None] = lambda: None  # Asks the shards whether it has.
        # The optimizer's settings. SparseOptimizer makes this very dict a parameter group.
        self.group: dict[str, Any] = {}
        self.initial_sum = 0.0  # What a stored sum of zero stands for, under a torch Adagrad.
        self._settings: dict[str, Any] = {}
        self.use(stored_optimizer(record.spec))

    @property
    def spec(self) -> table_pb2.TableSpec:
        return self.record.spec

    def use(self, optimizer: Optimizer) -> None:
        for name in self._settings:
            self.group.pop(name, None)
        self._adopt(optimizer)
        self.group.update(self._settings)

    def optimizer(self) -> Optimizer:
        """The table's optimizer, with the settings that its parameter group has now."""
        if not self._settings.items() <= self.group.items():
            try:
                settings = {name: self.group.get(name, old) for name, old in self._settings.items()}
                self._adopt(type(self._optimizer)(**settings))
            except InvalidInput as error:
                raise InvalidInput(f"table {self.name!r}: {error}") from None
        return self._optimizer

    def hyper(self) -> tuple[float, ...]:
        """The wire's hyper-parameters, and then the bound on gradient elements."""
        self.optimizer()
        return self._hyper

    def impose(self, hyper: tuple[float, ...]) -> None:
        """Use these hyper-parameters, which a torch optimizer has, until the next `use`."""
        self._hyper = (*hyper, np.inf)

    def _adopt(self, optimizer: Optimizer) -> None:
        self._optimizer, self._settings = optimizer, optimizer.settings()
        self._hyper = (*optimizer._hyper(), optimizer.max_gradient or np.inf)

    def check(self, training: bool = False) -> None:
        if self.gone:
            raise TableNotFound(f"table {self.name!r} was dropped or reset after it was opened")
        if training and self.in_doubt:
            self.check_sound()

    def check_ids(self, ids: NDArray[np.int64]) -> None:
        """Refuse ids outside the table, unless another connection has made room for them."""
        if not self._lacks(ids):
            return
        self.ask_shards()
        self.check()
        if self._lacks(ids):
            limit = self.spec.num_embeddings
            wrong = ids[(ids.view(np.uint64) >= limit).argmax()]
            raise InvalidInput(f"id {wrong} is outside table {self.name!r}, which has {limit} rows")

    def _lacks(self, ids: NDArray[np.int64]) -> bool:
        limit = self.spec.num_embeddings
        if not (limit and len(ids)):
            return False
        bits = ids.view(np.uint64)
        return bits.item(bits.argmax()) >= limit  # For a few ids this is quicker than `max`.


def partition(record: table_pb2.Table, ids: NDArray[np.int64]) -> dict[int, NDArray[np.intp]]:
    """The positions in `ids` that each cell holds, ascending, by the index of a cell with any."""
    if all(bucket_count(cell) == BUCKETS for cell in record.cells):
        return dict.fromkeys(range(len(record.cells) if len(ids) else 0), np.arange(len(ids)))
    # Cut the buckets at every cell's edges, so that a stable sort keeps each piece in order.
    edges = sorted({edge for cell in record.cells for edge in (cell.bucket_start, cell.bucket_end)})
    piece_of = np.repeat(np.array(edges[:-1], np.uint16), np.diff(edges))
    pieces = piece_of[buckets_of(ids)]
    order = np.argsort(pieces, kind="stable")
    bounds = [(cell.bucket_start, cell.bucket_end) for cell in record.cells]
    spans = np.searchsorted(pieces[order], bounds).tolist()
    found = {index: order[start:end] for index, (start, end) in enumerate(spans) if start < end}
    return {index: np.sort(own, kind="stable") for index, own in found.items()}
