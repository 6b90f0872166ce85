"""Warnings that are given once for each table."""

import logging
import weakref

from ..tables.bound import BoundTable

log = logging.getLogger("rowbank")

_given: "weakref.WeakKeyDictionary[BoundTable, set[str]]" = weakref.WeakKeyDictionary()


def warn_once(table: BoundTable, message: str) -> None:
    given = _given.setdefault(table, set())
    if message not in given:
        given.add(message)
        log.warning("%s", message)
