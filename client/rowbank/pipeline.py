"""`rb.prefetch`: overlapping the sparse work with the dense."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from .checks import integer
from .exchange.ahead import Ahead
from .modules.base import RemoteModule, remote_modules

log = logging.getLogger("rowbank")

Batch = TypeVar("Batch")
_Lookups = list[tuple[RemoteModule, Ahead]]


def prefetch(
    loader: Iterable[Batch],
    model: nn.Module,
    features: Callable[[Batch], Any] | None = None,
    staleness: int = 0,
) -> Iterator[Batch]:
    """Yield the loader's batches, looking the next ones up, and updating, in the background.

    `features` gives a batch's sparse input for the model's collections; by default the batch is
    that input. It may instead give `{module: input}`, with a tuple for several arguments.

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
        self._remote = remote_modules(model)
        if not self._remote:
            raise InvalidInput("the model has no rowbank module to prefetch for")
        # A wrapper that rewrites its module's input, such as PositionWeighted, stands in for it.
        self._entries: dict[nn.Module, Any] = {module: module for module in self._remote}
        for outer in model.modules():
            if isinstance(inner := getattr(outer, "_wrapped", None), RemoteModule):
                self._entries[inner] = self._entries[outer] = outer
        self._features, self._staleness = features, staleness
        self._trainers = list(dict.fromkeys(module._trainer for module in self._remote))
        self._queue: collections.deque[tuple[Any, _Lookups]] = collections.deque()
        self._selections: dict[RemoteModule, list[tuple[str, ...] | None]] = {}
        self._misses = 0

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
            if len(self._remote) > 1 and not hasattr(inputs, "inverse_indices_or_none"):
                raise InvalidInput(
                    "features must return a JaggedBatch, a KeyedJaggedTensor or {module: input},"
                    f" not {type(inputs).__name__}"
                )
            inputs = dict.fromkeys(self._remote, inputs)
        lookups = []
        for key, given in inputs.items():
            if key not in self._entries:
                raise InvalidInput(
                    f"features gave an input for {key}, which is not a rowbank module of the model"
                )
            entry = self._entries[key]
            module = getattr(entry, "_wrapped", entry)
            # A bad batch is left for the module's own call to refuse, in its turn.
            with contextlib.suppress(Error):
                request = entry._request(*(given if isinstance(given, tuple) else (given,)))
                for selection in self._selections.get(module) or [request.selection]:
                    own = request._replace(selection=selection)
                    lookups.append((module, module._prefetch(own, exact=not self._staleness)))
        return lookups

    def _hand_over(self, lookups: _Lookups) -> None:
        for module in self._remote:
            module._ahead, module._selections = [], {}
        for module, ahead in lookups:
            module._ahead.append(ahead)

    def _learn(self, lookups: _Lookups) -> None:
        """Prefetch for the towers that the model really calls."""
        for module in self._remote:
            used = list(module._selections)
            settled = used == self._selections.get(module) and bool(used)
            own = [ahead for owner, ahead in lookups if owner is module]
            if settled and not any(ahead.used for ahead in own):
                self._misses += 1
                if self._misses == 4 + self._staleness:
                    log.warning("%s is not called with the input that features= gives", module)
            self._selections[module] = used

    def _after_update(self) -> None:
        if self._queue:
            for _, ahead in self._queue[0][1]:
                ahead.catch_up()
