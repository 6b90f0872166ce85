"""`rb.hash_ids`. The hash is a format (docs/formats.md)."""

from typing import Any

import numpy as np
import torch
import xxhash

from rowbank_proto.errors import InvalidInput


def hash_ids(strings: Any) -> torch.Tensor:
    """A 64-bit id for each string, the same in every process and release, in the input's shape.

    It takes text or bytes, alone or in nested lists, an array or a column. An id is the XXH3-64 of
    the UTF-8 bytes, as a signed number, so a server in another language can compute it too.
    """
    if hasattr(strings, "__next__"):
        strings = list(strings)
    try:
        array = np.asarray(strings, object)
    except ValueError as error:
        raise InvalidInput(f"hash_ids needs lists of equal lengths: {error}") from None
    flat = array.reshape(-1).tolist()
    try:
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, flat)), "u8", len(flat))
    except (TypeError, UnicodeEncodeError):  # Not all are text, so look at each.
        encoded = map(_encoded, range(len(flat)), flat)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), "u8", len(flat))
    return torch.from_numpy(hashes.view(np.int64).reshape(array.shape))


def _encoded(place: int, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        return str.encode(value)
    except (TypeError, UnicodeEncodeError):
        raise InvalidInput(
            f"hash_ids takes valid text or bytes, in lists of equal lengths, and item {place} is"
            f" {value!r:.60}. Convert numbers with str(), and give missing values a name"
        ) from None
