"""Calls that let go of the shard's lock on their way, so that they hold up no other call."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Such a call is a generator. At each `yield` other calls get their turn, and what it yields, unless
# that is None, is run without the lock. Anything in the shard may have changed when it goes on.
Slices = Generator[Callable[[], object] | None, None, T]


class Unfinished(NamedTuple):
    slices: Slices[Any]
    outside: Callable[[], object]  # To be run without the lock before the next slice.


def take_slice(slices: Slices[T]) -> T | Unfinished:
    try:
        return Unfinished(slices, next(slices) or _nothing)
    except StopIteration as end:
        return end.value


def run_through(slices: Slices[T]) -> T:
    """Do all of a call's slices without letting go of the lock."""
    while isinstance(result := take_slice(slices), Unfinished):
        result.outside()
    return result


def _nothing() -> None:
    pass
