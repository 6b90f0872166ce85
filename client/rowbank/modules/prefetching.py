"""`rb.prefetch`: overlapping the sparse work with the dense."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..exchange.ahead import Ahead
from ..exchange.handle import TableHandle
from ..exchange.layout import Feature
from ..exchange.trainer import Trainer
from ..parameters.batching import Forward, Sites, by_trainer, parts_of, turn_of_loop
from ..parameters.holders import table_of
from ..parameters.joint import plan_joint
from ..parameters.lookups import PlannedLookup, read_arguments
from ..parameters.parameter import RemoteParameter
from ..utils.checks import integer, integer_array
from .base import modules_of, tables_in
from .position import PositionWeighted

log = logging.getLogger("rowbank")

Batch = TypeVar("Batch")


class _Started(NamedTuple):
    entry: nn.Module | None  # The module whose input was known, unless its ids were learned.
    trainer: Trainer
    features: tuple[Feature, ...]
    ahead: Ahead


class _Turn(NamedTuple):
    batch: Any
    lookups: list[_Started]
    forward: Forward


def prefetch(
    loader: Iterable[Batch],
    model: nn.Module,
    features: Callable[[Batch], Any] | None = None,
    staleness: int = 0,
) -> Iterator[Batch]:
    """Yield the loader's batches, looking the next ones up, and updating, in the background.

    It finds the jagged batches in each batch, and learns which tensors the other tables get.
    `features` may instead give a batch's sparse input for the model's collections or its only
    table, or else `{module: input}`, with a tuple for several arguments.

    Results are those of the plain loop, unless `staleness` lets a lookup miss that many of the
    latest updates. An update's error is raised by the next rowbank call, or as the loop ends.
    """
    if features is not None and not callable(features):
        raise InvalidInput(
            f"features must be a function from a batch to its sparse input, not {features!r}"
        )
    staleness = integer(staleness, "staleness", 0)
    return _Pipeline(model, features, staleness).run(iter(loader))


def prefetch_rows(coming: Mapping[Any, Any]) -> None:
    """Tell the shards, without waiting, to bring rows into memory. No result changes.

    `coming` has ids of any shape for each table, which is named by its module, its weight or its
    `cluster.table`.
    """
    if not isinstance(coming, Mapping):
        raise InvalidInput(f"prefetch_rows needs {{table: ids}}, not {type(coming).__name__}")
    found: dict[Trainer, list[Any]] = {}
    for key, ids in coming.items():
        weight = getattr(key, "weight", key)
        if isinstance(key, TableHandle):
            trainer, bound = key._trainer, key._bound
        elif isinstance(weight, RemoteParameter):
            trainer, bound = weight._table.trainer, weight._table.stored()
        else:
            raise InvalidInput(
                f"prefetch_rows was given a {type(key).__name__} that is no table on the shards;"
                " name one by its embedding module, its weight or cluster.table(name)"
            )
        trainer.job.connection.check()
        bound.check_ids(
            array := integer_array(ids, f"the ids for table {bound.name!r}").reshape(-1)
        )
        found.setdefault(trainer, []).append((bound, array))
    for trainer, tables in found.items():
        trainer.announce(tables)


class _Pipeline:
    def __init__(
        self, model: nn.Module, features: Callable[[Any], Any] | None, staleness: int
    ) -> None:
        self._trainers = list(dict.fromkeys(table.trainer for table in tables_in(model)))
        if not self._trainers:
            raise InvalidInput("the model has no rowbank table to prefetch for")
        # By the module that `features` may name: the one whose call looks rows up.
        self._entries: dict[nn.Module, Any] = {}
        self._find_entries(modules_of(model))
        self._features, self._staleness = features, staleness
        self._queue: collections.deque[_Turn] = collections.deque()
        self._selections: dict[nn.Module, list[tuple[str, ...] | None]] = {}
        self._misses = 0
        self._grad_mode: bool | None = None  # That of the loop's body, once it is known.
        self._sites: Sites = {}
        # Until that proves wrong, a batch is taken for the arguments of the model's only table.
        self._is_direct = len(self._entries) == 1 and all(map(table_of, self._entries))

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
        failures, is_over = [], False
        try:
            while True:
                while not is_over and len(self._queue) <= max(self._staleness, 1):
                    try:
                        self._queue.append(self._start(next(batches)))
                    except StopIteration:
                        is_over = True
                    except Exception as error:  # Raised once the batches before it are done.
                        failures, is_over = [error], True
                if not self._queue:
                    break
                self._hand_over((turn := self._queue.popleft()).lookups)
                with turn_of_loop(turn.forward):
                    yield turn.batch
                self._learn(turn.lookups)
            # After a `break`, the next rowbank call does this instead: Python would discard an
            # error that is raised while it closes a generator.
            for trainer in self._trainers:
                trainer.job.drain()
            if failures:
                raise failures[0]
        finally:
            # An error and this frame make a cycle, which would keep buffers on the trainer's GPU.
            # A loader's forked worker might collect it, and die of freeing them.
            failures.clear()
            self._hand_over([])
            for trainer in self._trainers:
                trainer.on_deferred.remove(self._after_update)

    def _start(self, batch: Any) -> _Turn:
        forward = Forward(None if self._features else self._sites, batch)
        inputs = self._given(self._features(batch)) if self._features else self._found(batch)
        lookups = [
            own for entry, arguments in inputs for own in self._start_entry(entry, arguments)
        ]
        for calls in by_trainer(() if lookups and self._is_direct else forward.expected()):
            hinted = [(call.use.table.bound, call.ids) for call in calls if call.use.is_hinted]
            with contextlib.suppress(Error):
                if hinted:
                    calls[0].use.table.trainer.announce(hinted)
                if calls := [call for call in calls if not call.use.is_hinted]:
                    lookups.append(self._begin(None, plan_joint(calls)))
                    forward.waiting.append(calls)
        return _Turn(batch, lookups, forward)

    def _begin(self, entry: nn.Module | None, call: PlannedLookup) -> _Started:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._grad_mode is not False):
            started = call.start(exact=not self._staleness)
        return _Started(entry, call.wanted[0].table.trainer, *started)

    def _start_entry(self, entry: nn.Module, arguments: tuple[Any, ...]) -> Iterator[_Started]:
        # A bad batch is left for the module's own call to refuse, in its turn.
        with contextlib.suppress(Error):
            for selection in self._selections.get(entry) or [None]:
                own = arguments if selection is None else (arguments[0], selection)
                for call in _calls_of(entry, *own):
                    if {one.key for one in call.wanted} <= set(call.request.inputs.keys):
                        yield self._begin(entry, call)

    def _found(self, batch: Any) -> list[tuple[nn.Module, tuple[Any, ...]]]:
        """Modules, and what they may well be called with."""
        arguments = batch if isinstance(batch, tuple) else (batch,)
        are_tensors = all(isinstance(own, torch.Tensor | None) for own in arguments)
        if self._is_direct and are_tensors and 1 <= len(arguments) <= 3:
            return [(entry, arguments) for entry in self._entries]
        jagged = [own for _, own in parts_of(batch) if hasattr(own, "inverse_indices_or_none")]
        entries = [own for own in dict.fromkeys(self._entries.values()) if not table_of(own)]
        return [(entry, (own,)) for entry in entries for own in jagged]

    def _given(self, inputs: Any) -> list[tuple[nn.Module, tuple[Any, ...]]]:
        if not (isinstance(inputs, Mapping) and all(isinstance(k, nn.Module) for k in inputs)):
            entries = dict.fromkeys(self._entries.values())
            if len(entries) > 1 and not hasattr(inputs, "inverse_indices_or_none"):
                raise InvalidInput(
                    "features must return a JaggedBatch, a KeyedJaggedTensor or {module: input},"
                    f" not {type(inputs).__name__}"
                )
            inputs = dict.fromkeys(entries, inputs)
        for key in inputs:
            if key not in self._entries:
                raise InvalidInput(
                    f"features gave an input for {key}, which is not a rowbank module of the model"
                )
        return [
            (self._entries[key], given if isinstance(given, tuple) else (given,))
            for key, given in inputs.items()
        ]

    def _hand_over(self, lookups: list[_Started]) -> None:
        for trainer in self._trainers:
            trainer.grad_modes.clear()
            trainer.ahead = [
                (features, ahead) for _, own, features, ahead in lookups if own is trainer
            ]
        for entry in self._entries.values():
            _selections_of(entry).clear()

    def _learn(self, lookups: list[_Started]) -> None:
        """Prefetch for the towers that the model really calls, and in its grad mode."""
        if modes := [mode for trainer in self._trainers for mode in trainer.grad_modes]:
            self._grad_mode = any(modes)
        for entry in dict.fromkeys(self._entries.values()):
            used = list(_selections_of(entry))
            own = [ahead for owner, _, _, ahead in lookups if owner is entry]
            if own and used == self._selections.get(entry) and not any(ahead.used for ahead in own):
                self._misses, self._is_direct = self._misses + 1, False
                if self._features and self._misses == 4 + self._staleness:
                    log.warning("%s is not called with the input that features= gives", entry)
            self._selections[entry] = used

    def _after_update(self) -> None:
        for *_, ahead in self._queue[0].lookups if self._queue else ():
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
