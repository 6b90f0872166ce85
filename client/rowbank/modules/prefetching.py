"""`rb.prefetch`: overlapping the sparse work with the dense."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..exchange.ahead import Ahead
from ..exchange.layout import Feature
from ..exchange.trainer import Trainer
from ..parameters.holders import table_of
from ..parameters.lookups import PlannedLookup, read_arguments
from ..utils.checks import integer
from .base import modules_of, tables_in
from .position import PositionWeighted

log = logging.getLogger("rowbank")

Batch = TypeVar("Batch")
_Lookups = list[tuple[nn.Module, Trainer, tuple[Feature, ...], Ahead]]


def prefetch(
    loader: Iterable[Batch],
    model: nn.Module,
    features: Callable[[Batch], Any] | None = None,
    staleness: int = 0,
) -> Iterator[Batch]:
    """Yield the loader's batches, looking the next ones up, and updating, in the background.

    `features` gives a batch's sparse input for the model's collections, or for its only table; by
    default the batch is that input. It may instead give `{module: input}`, with a tuple for several
    arguments.

    Results are those of the plain loop, unless `staleness` lets a lookup miss that many of the
    latest updates. An update's error is raised by the next rowbank call, or as the loop ends.
    """
    if features is not None and not callable(features):
        raise InvalidInput(
            f"features must be a function from a batch to its sparse input, not {features!r}"
        )
    staleness = integer(staleness, "staleness", 0)
    return _Pipeline(model, features or (lambda batch: batch), staleness).run(iter(loader))


class _Pipeline:
    def __init__(self, model: nn.Module, features: Callable[[Any], Any], staleness: int) -> None:
        self._trainers = list(dict.fromkeys(table.trainer for table in tables_in(model)))
        if not self._trainers:
            raise InvalidInput("the model has no rowbank table to prefetch for")
        # By the module that `features` may name: the one whose call looks rows up.
        self._entries: dict[nn.Module, Any] = {}
        self._find_entries(modules_of(model))
        self._features, self._staleness = features, staleness
        self._queue: collections.deque[tuple[Any, _Lookups]] = collections.deque()
        self._selections: dict[nn.Module, list[tuple[str, ...] | None]] = {}
        self._misses = 0

    def _find_entries(self, module: Any) -> None:
        if hasattr(module, "_calls") or table_of(module):
            self._entries[module] = module
            # A wrapper with position weights rewrites its collection's input.
            self._entries |= {
                inner: module for inner in module.children() if hasattr(inner, "_calls")
            }
        else:
            for child in module.children():
                self._find_entries(child)

    def run(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for trainer in self._trainers:
            trainer.on_deferred.append(self._after_update)
            trainer.job.trainer_thread = threading.get_ident()
            trainer.job.hear_in_background()
        failure: Exception | None = None
        try:
            while True:
                while failure is None and len(self._queue) <= max(self._staleness, 1):
                    try:
                        batch = next(batches)
                        self._queue.append((batch, self._start(batch)))
                    except Exception as error:  # Raised once the batches before it are done.
                        failure = error
                if not self._queue:
                    break
                batch, lookups = self._queue.popleft()
                self._hand_over(lookups)
                yield batch
                self._learn(lookups)
        finally:
            self._hand_over([])
            for trainer in self._trainers:
                trainer.on_deferred.remove(self._after_update)
        # After a `break`, the next rowbank call does this instead: Python would discard an
        # error that is raised while it closes a generator.
        for trainer in self._trainers:
            trainer.job.drain()
        if failure and not isinstance(failure, StopIteration):
            raise failure

    def _start(self, batch: Any) -> _Lookups:
        inputs = self._features(batch)
        if not (isinstance(inputs, Mapping) and all(isinstance(k, nn.Module) for k in inputs)):
            entries = dict.fromkeys(self._entries.values())
            if len(entries) > 1 and not hasattr(inputs, "inverse_indices_or_none"):
                raise InvalidInput(
                    "features must return a JaggedBatch, a KeyedJaggedTensor or {module: input},"
                    f" not {type(inputs).__name__}"
                )
            inputs = dict.fromkeys(entries, inputs)
        lookups = []
        for key, given in inputs.items():
            if key not in self._entries:
                raise InvalidInput(
                    f"features gave an input for {key}, which is not a rowbank module of the model"
                )
            entry = self._entries[key]
            arguments = given if isinstance(given, tuple) else (given,)
            # A bad batch is left for the module's own call to refuse, in its turn.
            with contextlib.suppress(Error):
                for selection in self._selections.get(entry) or [None]:
                    own = arguments if selection is None else (arguments[0], selection)
                    for call in _calls_of(entry, *own):
                        trainer = call.wanted[0].table.trainer
                        lookups.append((entry, trainer, *call.start(exact=not self._staleness)))
        return lookups

    def _hand_over(self, lookups: _Lookups) -> None:
        for trainer in self._trainers:
            trainer.ahead = [
                (features, ahead) for _, own, features, ahead in lookups if own is trainer
            ]
        for entry in self._entries.values():
            _selections_of(entry).clear()

    def _learn(self, lookups: _Lookups) -> None:
        """Prefetch for the towers that the model really calls."""
        for entry in dict.fromkeys(self._entries.values()):
            used = list(_selections_of(entry))
            own = [ahead for owner, _, _, ahead in lookups if owner is entry]
            if own and used == self._selections.get(entry) and not any(ahead.used for ahead in own):
                self._misses += 1
                if self._misses == 4 + self._staleness:
                    log.warning("%s is not called with the input that features= gives", entry)
            self._selections[entry] = used

    def _after_update(self) -> None:
        for *_, ahead in self._queue[0][1] if self._queue else ():
            ahead.catch_up()


def _selections_of(entry: Any) -> dict[tuple[str, ...] | None, None]:
    """The values of `features=` that one of rowbank's collections has been called with."""
    return getattr(entry.bags if isinstance(entry, PositionWeighted) else entry, "selections", {})


def _calls_of(module: Any, batch: Any, *arguments: Any) -> list[PlannedLookup]:
    """The lookups that calling the module would make, as far as that can be told."""
    if hasattr(module, "_calls"):
        return module._calls(batch, *arguments)
    names = ("mode", "padding_idx", "max_norm", "scale_grad_by_freq", "include_last_offset")
    settings = {name: getattr(module, name, None) for name in names}
    settings |= zip(("offsets", "per_sample_weights"), arguments)
    call = read_arguments(module.weight._table, batch, settings)
    return [call.call(batch, settings.get("per_sample_weights"))] if call else []
