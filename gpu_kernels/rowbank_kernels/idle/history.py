"""A table's history of settings, from which an idle row's value follows."""

import copy
import functools
import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interface import KERNEL_SPAN, Spans
from . import effects
from .settings import FIRST_ID, IDLE_SETTINGS, SCALE, SETTING_CHANGE
from .spans import GrowingArray, Present, SpanTable

NO_CHANGES = np.empty(0, SETTING_CHANGE)

# Tables of one parameter group have equal histories, and so share one and its arithmetic.
_known: weakref.WeakValueDictionary[Any, "SettingsHistory"] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class SettingsHistory:
    """The changes of a table's settings up to one of its steps. It never changes.

    A history hands its arrays on to the first one that extends it, so a step copies nothing.
    """

    def __init__(self, rule: int) -> None:
        self.rule, self.step, self.changes = rule, 0, NO_CHANGES
        self._digest, self._settings = hashlib.blake2b(), (0.0,) * len(IDLE_SETTINGS)
        # The steps after which a run of moving steps starts or ends, and the moving steps by then.
        self._edges, self._counts = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._births = np.zeros(1, np.uint64), np.zeros(1, np.int64), np.ones(1)
        self._log, self._table, self._is_extended = GrowingArray(NO_CHANGES), SpanTable(rule), False
        self._arguments: tuple[Any, ...] = ()
        self._present: Present | None = None

    @classmethod
    @functools.cache
    def empty(cls, rule: int) -> "SettingsHistory":
        """That of any table whose idle rows have always stayed as they were, at any step."""
        return cls(rule)

    @property
    def moving_steps(self) -> int:
        """How many of its steps moved idle rows."""
        return int(self._counts[-1] + bool(self._settings[0]) * max(self.step - self._edges[-1], 0))

    def after(self, step: int, settings: Sequence[float]) -> "SettingsHistory":
        """With one more step, whose settings are in the order of IDLE_SETTINGS."""
        pairs = enumerate(zip(settings, self._settings))
        changes = [(step, field, new) for field, (new, old) in pairs if new != old]
        return self._extended(np.array(changes, SETTING_CHANGE), step)

    def with_ids_from(self, first_id: int, step: int) -> "SettingsHistory":
        """With the ids that the table gains after that step."""
        if not len(self.changes):  # No initial row has moved yet, so their age does not matter.
            return self
        return self._extended(_births_as_changes(step, np.array([first_id], np.uint64)), step)

    def spliced(self, changes: NDArray[np.void], step: int) -> "SettingsHistory":
        """At another step, and with these changes in place of any from their first step on."""
        steps = self.changes["step"]
        kept = int(steps.searchsorted(changes["step"][0])) if len(changes) else len(steps)
        if kept == len(steps) and step >= self.step and (changes["step"][:1] > self.step).all():
            return self._extended(changes, step)
        whole = np.concatenate([self.changes[:kept], changes], dtype=SETTING_CHANGE)
        return self.empty(self.rule)._extended(whole, step)

    def initial_scales(self) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
        """First ids, ascending, and the present factor of the initial rows from each one on."""
        first_ids, births, scales = self._births
        self.present()
        each: Any = ((*self._arguments[:2], *self._arguments[5:], step) for step in births)
        factors = [effects.factor_since(*arguments) for arguments in each]
        return first_ids, scales * factors

    def settled(self, step: int) -> NDArray[np.void]:
        """The changes of a new history that starts at that step, for rows that are up to date."""
        first_ids, scales = self.initial_scales()
        return NO_CHANGES if (scales == 1).all() else _births_as_changes(step, first_ids, scales)

    def present(self) -> Present:
        with _lock:
            if self._present is None:
                if self._table.step > self.step or self._is_extended:  # It serves a later history.
                    self._table = SpanTable(self.rule)
                self._present = self._table.advance(self.changes, self.step)
                runs = self._edges, np.append(self._counts, self.moving_steps)
                self._arguments = (*runs, *self._births, *self._present[:-1])
            return self._present

    def spans(self, ids: NDArray[np.int64], steps: Any, kinds: NDArray[np.uint8]) -> Spans:
        """What brings rows up to date that last changed at those steps."""
        nodes = np.empty(2 * self.present().most_nodes * len(ids), np.float32)
        rows = np.empty(len(ids), KERNEL_SPAN)
        given: Any = (
            *self._arguments,
            np.ascontiguousarray(ids),
            steps.astype(np.int64),
            kinds,
            rows,
            nodes,
        )
        return Spans(rows, nodes[: 2 * effects.fill_spans(*given)])

    def _extended(self, changes: NDArray[np.void], step: int) -> "SettingsHistory":
        if not (len(changes) or len(self.changes)):
            return self.empty(self.rule)
        (digest := self._digest.copy()).update(changes.tobytes())
        with _lock:
            if (new := _known.get(key := (self.rule, step, digest.digest()))) is not None:
                return new
            new = copy.copy(self)
            new.step, new._digest, new._present, new._is_extended = step, digest, None, False
            if self._is_extended or not len(self.changes):
                new._log, new._table = GrowingArray(self.changes), SpanTable(self.rule)
            self._is_extended = True
            new._log.append(changes)
            new.changes = new._log.values
            new._take(changes)
            return _known.setdefault(key, new)

    def _take(self, changes: NDArray[np.void]) -> None:
        settings, fields = list(self._settings), changes["field"]
        first_ids, births, scales = self._births
        notable = changes[(fields == 0) | (fields >= FIRST_ID)]
        for (step, field, value), bits in zip(notable.tolist(), notable["value"].copy().view("u8")):
            if field == FIRST_ID:
                kept = first_ids < bits
                first_ids, births = (
                    np.append(first_ids[kept], bits),
                    np.append(births[kept], step - 1),
                )
                scales = np.append(scales[kept], 1.0)
            elif field == SCALE:
                scales = np.append(scales[:-1], value)
            else:
                moved = bool(settings[0]) * (step - 1 - self._edges[-1])
                self._counts = np.append(self._counts, self._counts[-1] + moved)
                self._edges, settings[0] = np.append(self._edges, step - 1), value
        for field, value in dict(zip(fields.tolist(), changes["value"].tolist())).items():
            if field < len(settings):
                settings[field] = value
        self._settings, self._births = tuple(settings), (first_ids, births, scales)


def _births_as_changes(step: int, first_ids: NDArray[np.uint64], scales: Any = 1.0) -> Any:
    changes = np.empty((len(first_ids), 2), SETTING_CHANGE)
    changes["step"], changes["field"] = min(step + 1, 2**32 - 1), (FIRST_ID, SCALE)
    changes["value"][:, 0], changes["value"][:, 1] = first_ids.view(np.float64), scales
    return changes.reshape(-1)
