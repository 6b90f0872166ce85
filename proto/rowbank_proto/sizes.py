"""Sizes as people write them."""

import re
from decimal import Decimal

from .errors import InvalidInput

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """A size in bytes. `GB` is decimal; `GiB`, Kubernetes' `Gi` and Docker's `g` are binary."""
    match = _SIZE.fullmatch(str(size).strip().replace("_", ""))
    if not match or (not match[2] and Decimal(match[1]) % 1):
        raise InvalidInput(f"{size!r} is not a size; write it like 512MiB, 8g or 8 GB")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
