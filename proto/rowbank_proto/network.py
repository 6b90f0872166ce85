"""Addresses, tokens, and the gRPC and allocator settings that make bulk calls fast."""

import ctypes
import re

from .errors import InvalidInput
from .limits import MAX_FRAME_BYTES

SERVICE, PAIR_SERVICE = "rowbank.v1.Shard", "rowbank.v1.Pair"
TICKET_KEY = "rowbank-ticket"  # In a call's metadata: the `ticket` from the shard's last Hello.

GRPC_OPTIONS = {
    "grpc.max_receive_message_length": MAX_FRAME_BYTES,
    "grpc.max_send_message_length": -1,
    "grpc.http2.max_frame_size": (16 << 20) - 1,
    "grpc.http2.lookahead_bytes": 16 << 20,
    "grpc.experimental.tcp_read_chunk_size": 1 << 20,
    "grpc.experimental.tcp_min_read_chunk_size": 64 << 10,
    "grpc.experimental.tcp_max_read_chunk_size": 4 << 20,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 60_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
}

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def tune_allocator() -> bool:
    """Make glibc keep freed message buffers, instead of faulting them in again on every call.

    Affects the whole process. Returns False where the C library has no such settings.
    """
    try:
        mallopt = ctypes.CDLL(None).mallopt
    except (OSError, AttributeError):
        return False
    # Threads' own arenas give memory back whatever the thresholds say, hence the single one.
    settings = {
        _ARENA_MAX: 1,
        _MMAP_THRESHOLD: 32 << 20,
        _TRIM_THRESHOLD: 256 << 20,
        _TOP_PAD: 16 << 20,
    }
    return all([mallopt(option, value) for option, value in settings.items()])  # noqa: C419


def check_token(token: str, what: str) -> str:
    """The token without the white space that files and shells add. Errors never quote it."""
    token = token.strip()
    if not token or not token.isascii() or not token.isprintable() or len(token) > 4096:
        raise InvalidInput(f"{what} must be 1 to 4096 printable ASCII characters")
    return token


def split_address(address: str, what: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host.replace(":", "/")
    if not re.fullmatch(r"[\w.:%-]+", bare) or not port.isdecimal() or int(port) > 65535:
        raise InvalidInput(f"{what} {address!r} is not HOST:PORT, such as 127.0.0.1:7400")
    return host, int(port)
