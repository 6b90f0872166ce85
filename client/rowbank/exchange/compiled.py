"""The trainer's kernels, loaded on first use so that `import rowbank` stays quick."""

import functools
from types import SimpleNamespace


@functools.cache
def kernels() -> SimpleNamespace:
    from rowbank_kernels.cpu import bucketize, distinct, gathering, wire

    return SimpleNamespace(**vars(distinct) | vars(bucketize) | vars(gathering) | vars(wire))
