"""Fetching a model's tables together, although it calls them one at a time.

Each module above two or more tables learns which part of its input each call gets: a tensor, or a
range of its columns. The next time, it looks all of those up before it runs. A call is served from
that only if its ids are the same, so a wrong guess costs time and never changes a result.
`rb.prefetch` learns in the same way from a loader's batches.
"""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rowbank_proto.errors import InvalidInput

from ..utils.checks import integer_array
from ..utils.tracing import is_tracing
from .hooks import add_forward_hooks
from .joint import JointLookup
from .lookups import Bagged, TableUse, bagged, host_ids
from .table import RemoteTable

_DEPTH = 4  # Of containers that are searched for tensors.
_MOST_VALUES = 1 << 24  # In a tensor that is searched.
_MOST_GUESSES = 64
_LONGEST_REST = 256

_Path = tuple[Any, ...]


class _Source(NamedTuple):
    """A tensor of a module's input, or `width` of its slices along `dim` from `start`."""

    path: _Path
    dim: int | None = None
    start: int = 0
    width: int = 0


@dataclass
class _Site:
    """What is known of one call in a module's forward."""

    ids: list[_Source] = field(default_factory=list)  # All the sources that have always fitted.
    offsets: list[_Source] | None = None  # None if the call has none.
    misses: int = 0
    rest: int = 0  # Calls to let pass before searching again, after repeated misses.


def parts_of(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """A value, and all that it holds."""
    yield path, value
    if len(path) < _DEPTH and not isinstance(value, torch.Tensor | nn.Module | str | type):
        items: Any = getattr(value, "__dict__", {}).items()
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value[:1024])
        for key, item in items:
            yield from parts_of(item, (*path, key))


def _may_have_ids(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.requires_grad:
        return False
    is_unusual = value.is_nested or value.is_meta or value.is_complex()
    return not is_unusual and 0 < value.numel() <= _MOST_VALUES


Sites = dict[tuple[TableUse, int], _Site]


class Forward:
    """One call of a module, or one turn of a loop: its input, and what was fetched for it."""

    def __init__(self, sites: Sites | None, given: Any) -> None:
        parts = parts_of(given) if sites is not None else ()
        self.sites, self.tensors = sites, {path: own for path, own in parts if _may_have_ids(own)}
        self.calls: collections.Counter[TableUse] = collections.Counter()
        self.waiting: list[Sequence[Bagged]] = []  # Each is fetched when the first of it is made.
        self._ready: dict[TableUse, list[tuple[JointLookup, int]]] = {}
        self._arrays: dict[_Path, NDArray[np.int64]] = {}

    def take(self, call: Bagged, ids_device: torch.device) -> tuple[JointLookup, int] | None:
        for calls in [own for own in self.waiting if any(call.use == one.use for one in own)]:
            self.waiting = [own for own in self.waiting if own is not calls]
            with contextlib.suppress(InvalidInput):  # A bad id is left for its own call to refuse.
                lookup = JointLookup(calls, ids_device)
                for at, one in enumerate(calls):
                    self._ready.setdefault(one.use, []).append((lookup, at))
        for lookup, at in (ready := self._ready.get(call.use, [])):
            if lookup.is_current(at) and lookup.calls[at].matches(call):
                ready.remove((lookup, at))
                return lookup, at
        return None

    def expected(self) -> Iterator[Bagged]:
        for (use, _), site in (self.sites or {}).items():
            ids = self._read(site.ids[0]) if site.ids else None
            offsets = self._read(site.offsets[0]) if site.offsets else None
            if ids is None or (site.offsets is not None and offsets is None):
                continue
            shape = (-1,) if offsets is not None else (len(ids), -1)
            if call := bagged(
                use, ids.reshape(shape), None if offsets is None else offsets.reshape(-1)
            ):
                yield call

    def forget_unmade(self) -> None:
        """Fetch no more for calls that were not made."""
        for key in [key for key in self.sites or () if key[1] >= self.calls[key[0]]]:
            del self.sites[key]  # type: ignore[union-attr]

    def learn(
        self, use: TableUse, ids: NDArray[np.int64], offsets: NDArray[np.int64] | None
    ) -> None:
        """Take note of a call that nothing had fetched."""
        if self.sites is None:
            return
        site = self.sites.setdefault((use, self.calls[use]), _Site())
        if site.rest:
            site.rest -= 1
            return
        site.ids = self._narrowed(site.ids, ids)
        site.offsets = None if offsets is None else self._narrowed(site.offsets or [], offsets)
        site.misses += 1
        if site.misses > 4:  # Its ids are computed, or come from another place each time.
            site.rest = min(2 ** min(site.misses - 4, 16), _LONGEST_REST)

    def _narrowed(self, known: list[_Source], wanted: NDArray[np.int64]) -> list[_Source]:
        flat = wanted.reshape(-1)

        def fits(source: _Source) -> bool:
            found = self._read(source)
            return found is not None and np.array_equal(found.reshape(-1), flat)

        return list(filter(fits, known)) or list(filter(fits, self._guesses(flat)))

    def _guesses(self, flat: NDArray[np.int64]) -> Iterator[_Source]:
        for path, tensor in self.tensors.items() if len(flat) else ():
            if tensor.numel() == len(flat):
                yield _Source(path)
            for dim in range(tensor.dim()) if tensor.numel() > len(flat) else ():
                width, odd = divmod(len(flat), tensor.numel() // tensor.shape[dim])
                if not odd and tensor.dim() > 1:
                    firsts = self._array(path)[
                        tuple(slice(None) if d == dim else 0 for d in range(tensor.dim()))
                    ]
                    for start in np.flatnonzero(firsts == flat[0])[:_MOST_GUESSES].tolist():
                        yield _Source(path, dim, start, width)

    def _array(self, path: _Path) -> NDArray[np.int64]:
        if path not in self._arrays:  # A copy, as the model may change its input in place.
            self._arrays[path] = self.tensors[path].to("cpu", torch.int64, copy=True).numpy()
        return self._arrays[path]

    def _read(self, source: _Source) -> NDArray[np.int64] | None:
        path, dim, start, width = source
        if path not in self.tensors:
            return None
        array = np.atleast_1d(self._array(path))
        if dim is None:
            return array
        if dim >= array.ndim or start + width > array.shape[dim]:
            return None
        own = array[(slice(None),) * dim + (slice(start, start + width),)]
        return own.squeeze(dim) if width == 1 and own.ndim > 1 else own


class _Running(threading.local):
    def __init__(self) -> None:
        self.forwards: list[tuple[Any, Forward]] = []  # With their hooks, the outermost first.


_running = _Running()


def by_trainer(calls: Iterable[Bagged]) -> list[Sequence[Bagged]]:
    groups: dict[Any, list[Bagged]] = {}
    for call in calls:
        groups.setdefault(call.use.table.trainer, []).append(call)
    return list(groups.values())


def served(call: Bagged, ids: torch.Tensor, offsets: Any) -> torch.Tensor | None:
    """This call's rows, if they have been fetched. If not, learn for the next time."""
    for owner, forward in _running.forwards:
        if call.use.is_hinted and owner is not None:
            continue
        found = forward.take(call, ids.device)
        if not found:
            edges = None if offsets is None else integer_array(offsets, "offsets")
            forward.learn(call.use, host_ids(call.use.table, ids), edges)
        elif site := (forward.sites or {}).get((call.use, forward.calls[call.use])):
            site.misses = 0
        forward.calls[call.use] += 1
        if found:
            return found[0].output(found[1])
    return None


def note_unserved(table: RemoteTable, ids: torch.Tensor) -> None:
    """Let `rb.prefetch` learn of a call that cannot be fetched ahead."""
    served(Bagged(TableUse(table, is_hinted=True), np.empty(0, np.int64), None), ids, None)


@contextlib.contextmanager
def turn_of_loop(forward: Forward) -> Iterator[None]:
    """The loop may be closed on another thread, or after one that began later."""
    (forwards := _running.forwards).append(entry := (None, forward))
    try:
        yield
        forward.forget_unmade()
    finally:
        forwards[:] = [own for own in forwards if own is not entry]


class LookupBatcher:
    """A module's two hooks. A subclass that knows the module's calls need not learn them."""

    def __init__(self, module: nn.Module) -> None:
        self._sites: Sites = {}
        add_forward_hooks(module, self._enter, self._leave)

    def known_calls(self, module: Any, args: Any, kwargs: Any) -> list[Bagged] | None:
        return None

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # An interrupted call never leaves, so whatever it left is dropped here.
        self._drop()
        if not is_tracing():
            known = self.known_calls(module, args, kwargs)
            forward = Forward(self._sites if known is None else None, (args, kwargs))
            _running.forwards.append((self, forward))
            for calls in by_trainer(forward.expected() if known is None else known):
                ahead = {f.table for own, _ in calls[0].use.table.trainer.ahead for f in own}
                calls = [call for call in calls if call.use.table.bound not in ahead]
                forward.waiting += [calls] * (len(calls) > 1)

    def _leave(self, *_: Any) -> None:
        if forward := self._drop():
            forward.forget_unmade()

    def _drop(self) -> Forward | None:
        for at, (owner, forward) in enumerate(_running.forwards):
            if owner is self:
                del _running.forwards[at:]
                return forward
        return None
