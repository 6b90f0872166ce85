"""Release 1 as a peer. It is built from git history, as for `make test-compat`."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from unittest import mock

from tests.compat.releases import RELEASES

_RELEASE = RELEASES[0]


@contextlib.contextmanager
def release_1() -> Iterator[None]:
    """Workers and servers that start in this block run release 1."""
    _RELEASE.build()
    folders = [str(_RELEASE.root / source) for source in _RELEASE.sources]
    with (
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(folders)),
        mock.patch.object(sys, "path", folders + sys.path),
    ):
        yield
