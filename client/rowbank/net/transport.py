"""What carries calls to one shard. Retries, deadlines and headers are the link's business."""

from typing import Protocol


class NoAnswer(Exception):
    """The call may or may not have reached the shard. The message says what went wrong."""


class Transport(Protocol):
    """Any number of threads may use a transport at once."""

    def send(self, method: str, request: bytes, timeout: float) -> bytes:
        """Make one attempt. Raises the shard's own error, or NoAnswer."""

    def close(self) -> None:
        """End the attempts that are under way."""
