"""What the transports have in common. Retries, deadlines and headers are the link's business."""


class NoAnswer(Exception):
    """The call may or may not have reached the shard. The message says what went wrong."""
