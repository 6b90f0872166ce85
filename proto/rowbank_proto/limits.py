"""The protocol's version and limits (docs/operations.md). Clients split calls to fit."""

PROTOCOL_VERSION = 2
HASH_VERSION = 1

MAX_MESSAGE_BYTES = 128 << 20
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + (1 << 20)  # With the small fields beside the arrays.
MAX_IDS = 1 << 23  # In one message.
MAX_SEGMENTS = 1 << 17  # In one message.
MAX_LOOKUP_BYTES = 1 << 30  # Of the records that one lookup's ids name, repeats included.
MAX_STAGED_BYTES = 4 << 30  # Of all steps that await their commit on one shard.
MAX_DIM = 4096
MAX_TABLES = 16_384  # On one shard, in all namespaces.
MAX_CELLS = 65_535  # On one shard, and in one table.
MAX_NAMESPACES = 4096
MAX_NAME_BYTES = 255
MAX_SPEC_BYTES = 1 << 16
MAX_RANKS = 65_536
MAX_ADMIT_AFTER = 65_535
MAX_STEP = 2**32 - 1
MAX_STEPPED_BYTES = 1 << 30  # Of the weights of a table whose every row each step updates.
MAX_CHANGES = 1 << 20  # Of a history of settings, in one message.
MAX_AGES = 256  # The steps whose rows one step can expire, under `max_rows`.
MAX_CANDIDATES = 1 << 20  # Of one ranking: its queries times k.
MAX_QUERIES = 1024  # In one message.
RESIDENT_FRACTION = 0.9  # Of the hot tier, that resident tables may take.
MAX_SNAPSHOTS = 16  # Open at once on one shard, for each of scans, rankings and copies.
MAX_STREAMS = 1024  # Connections of the fast path to one shard.
MAX_CALLS = 256  # Queued for table work on one shard; more are told to retry.
MAX_CALL_BYTES = 512 << 20  # The most that the messages of those queued calls may take.
