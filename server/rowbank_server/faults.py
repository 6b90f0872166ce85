"""Failures that end the process: a broken change, and crashes scheduled to test recovery.

`ROWBANK_FAULT=after-log:7` kills the process the seventh time that it passes that point.

The points are before-log, after-log, before-reply, before-apply, spill, point, point-unpublished,
point-published and replay.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Iterator

from rowbank_proto.errors import Error

_POINT, _, _COUNT = os.environ.get("ROWBANK_FAULT", "").partition(":")
_passes = itertools.count(1)


class Broken(Exception):
    """A change failed half-way. Only a restart makes the state whole again."""


@contextlib.contextmanager
def indivisible() -> Iterator[None]:
    """Surrounds work that cannot be left half done. Any failure in it stops the shard."""
    try:
        yield
    except Broken:
        raise
    except BaseException as error:
        raise Broken(str(error) if isinstance(error, Error) else repr(error)) from error


def reach(point: str) -> None:
    if point == _POINT and next(_passes) == int(_COUNT or 1):
        os.write(2, f"fault fired: {point}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)
