"""Letting `model.apply(initialise)` recognise a module that stands for one of torch's."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from rowbank_proto.errors import Error

from ..direct.notices import warn_once
from ..direct.table_array import MAX_WHOLE_BYTES, TableArray


def apply_as(module: nn.Module, kind: type, array: TableArray, fn: Callable[[Any], Any]) -> None:
    """Call `fn` on the module, which is an instance of `kind` for that long.

    Not so if the table has been trained: a script that resumes would wipe the rows it attached to.
    """
    if reason := _obstacle(array):
        if kind.__name__ in getattr(getattr(fn, "__code__", None), "co_names", ()):
            warn_once(
                array.bound,
                f"model.apply does not present table {array.bound.name!r} as an nn.{kind.__name__},"
                f" because {reason}. To initialise it, give it an 'init' from rb.init in overrides,"
                " with if_exists='reset'",
            )
        fn(module)
        return
    own: Any = type(module)
    module.__class__ = _both(own, kind)
    try:
        fn(module)
    finally:
        module.__class__ = own


@functools.cache
def _both(own: type, kind: type) -> type[Any]:
    return type(own.__name__, (own, kind), {})


def _obstacle(array: TableArray) -> str | None:
    if not array.is_dense or array.size_of(array.rows) > MAX_WHOLE_BYTES:
        return "it is too large to initialise whole"
    if array._catalog.connection.options.read_only:
        return "the connection is read-only"
    try:
        return "its rows are trained already" if array._handle.step else None
    except Error as error:
        return str(error)
