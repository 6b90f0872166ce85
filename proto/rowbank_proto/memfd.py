"""Linux's memory files. Python lacks these names if it was built for an old C library."""

import ctypes
import os

ADD_SEALS, GET_SEALS, SEAL_SHRINK, SEAL_GROW = 1033, 1034, 2, 4  # For `fcntl`.
_CLOEXEC, _ALLOW_SEALING = 1, 2
_LIBC = ctypes.CDLL(None, use_errno=True)


def create() -> int:
    """The descriptor of a new file that has no name."""
    if (file := _LIBC.memfd_create(b"rowbank", _CLOEXEC | _ALLOW_SEALING)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return file
