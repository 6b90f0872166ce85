"""Finding a repeated id among more ids than memory holds."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowbank_proto.errors import CheckpointError

_IDS_AT_ONCE = 1 << 21
_SPREAD = 0x9E3779B97F4A7C15  # Odd, so multiplying by it maps the 64-bit numbers one to one.


def repeated_id(batches: Iterable[NDArray[np.int64]], count: int) -> int | None:
    """One of these `count` ids that appears twice, if any does.

    The ids are spread over temporary files by their hash, at 8 bytes each, and each file is sorted.
    """
    shares = max(-(-count // _IDS_AT_ONCE), 1)
    edges = np.array([(share << 64) // shares for share in range(1, shares)], np.uint64)
    try:
        with tempfile.TemporaryDirectory(prefix="rowbank-ids-") as folder:
            for keys in _runs(batches):
                if (found := _sort_and_find(keys)) is not None:
                    return found
                for share, own in enumerate(np.split(keys, np.searchsorted(keys, edges))):
                    with Path(folder, str(share)).open("ab") as file:
                        file.write(own.data)
            for path in Path(folder).iterdir():
                if (found := _sort_and_find(np.fromfile(path, np.uint64))) is not None:
                    return found
    except OSError as error:
        raise CheckpointError(
            f"the search for repeated ids needs {8 * count:,} bytes of temporary files, and failed:"
            f" {error}; set TMPDIR to a folder with room"
        ) from None
    return None


def _runs(batches: Iterable[NDArray[np.int64]]) -> Iterator[NDArray[np.uint64]]:
    run, size = [], 0
    for ids in batches:
        run.append(ids.view(np.uint64) * np.uint64(_SPREAD))
        if (size := size + len(ids)) >= _IDS_AT_ONCE:
            yield np.concatenate(run)
            run, size = [], 0
    if run:
        yield np.concatenate(run)


def _sort_and_find(keys: NDArray[np.uint64]) -> int | None:
    keys.sort()
    if not (same := keys[1:] == keys[:-1]).any():
        return None
    return (int(keys[same.argmax()]) * pow(_SPREAD, -1, 2**64) + 2**63) % 2**64 - 2**63
