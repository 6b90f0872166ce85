"""A batch's sums as lists of terms, for a trainer that works them out on its own device."""

from ..cpu.jit import I32, I64, OutI32, kernel
from .bucketize import RoutedSegments


@kernel
def list_terms(
    segments: RoutedSegments,
    counts: I32,
    inverse: I32,
    origins: I32,
    bags: I64,
    first_rows: I64,
    row_steps: I64,
    rows: OutI32,
    vectors: OutI32,
    sources: OutI32,
) -> int:
    """List which of the segments' vectors goes into which row, and return how many terms there are.

    Bag b of a lane is row `first_rows[lane] + b * row_steps[lane]`. Unless `sources` is empty, it
    gets the place of each term's weight in the batch, or -1 if a shard has applied the weights.
    """
    count = base = 0
    for segment in segments:
        lane, pooled = segment["lane"], segment["pooled"]
        entry, vector = segment["first_entry"], base
        for bag in range(bags[lane]):
            size = counts[segment["first_count"] + bag]
            for term in range(entry, entry + (min(size, 1) if pooled else size)):
                rows[count] = first_rows[lane] + bag * row_steps[lane]
                vectors[count] = vector if pooled else base + inverse[term] - segment["first_entry"]
                if len(sources):
                    sources[count] = -1 if pooled else origins[term]
                count += 1
            entry, vector = entry + size, vector + (size > 0)
        base += segment["vectors"]
    return count
