import numpy as np
import pytest

from rowbank_kernels.interface import Store
from rowbank_kernels.layout import MAX_DIM, RowType, Rule, record_words
from tests.kernels.cases import (
    REFERENCE,
    TOLERANCE,
    Rows,
    Table,
    assert_same_bits,
    check_update,
    frozen,
    hyper,
    random_lookup,
    random_update,
)


def random_words(rng, count):
    """Any bits at all: two 16-bit weights can look like a signalling NaN."""
    bits = rng.integers(0, 2**32, count, np.uint32)
    bits[::5] = 0x7F800001
    return bits.view(np.float32)


@pytest.mark.parametrize(
    "sizes",
    [[], [4], [4, 68, 8, 64, 132] * 30, [8, record_words(MAX_DIM, RowType.FP32, Rule.ADAM), 4]],
    ids=["none", "one", "mixed", "widest"],
)
def test_copy_moves_records_bit_for_bit(kernels, sizes):
    rng = np.random.default_rng(40)
    words = frozen(sizes, np.int64)
    source_at = frozen(4 * rng.integers(0, 100, len(words)), np.int64)
    target_at = frozen(words.sum() + 4 * len(words) - np.cumsum(words + 4), np.int64)
    source = random_words(rng, 400 + max(sizes, default=0))
    target = random_words(rng, words.sum() + 4 * len(words) + 4)
    results = []
    for each in (kernels, REFERENCE):
        buffer = each.upload(target.copy())
        each.copy(each.upload(frozen(source, np.float32)), source_at, buffer, target_at, words)
        results.append(each.download(buffer))
    assert_same_bits(*results)


def test_upload_and_download_keep_every_bit(kernels):
    words = random_words(np.random.default_rng(41), 1001)
    pinned = kernels.host_empty(len(words))
    assert (pinned.dtype, pinned.shape) == (np.float32, words.shape)
    pinned[:] = words
    for array in (pinned, words.copy(), frozen(words, np.float32)):
        assert_same_bits(kernels.download(kernels.upload(array)), words)


def test_no_room_is_a_memory_error(kernels):
    for allocate in (kernels.empty, kernels.host_empty):
        with pytest.raises(MemoryError):
            allocate(2**55)


def test_prepare_changes_no_result(kernels):
    rng = np.random.default_rng(42)
    table = Table(12, RowType.BF16, Rule.ADAGRAD)
    rows = Rows(rng, [table])
    kernels.prepare(*table[:3])
    check_update(kernels, rows, random_update(rng, rows, hyper()))


def test_addresses_beyond_32_bits(kernels):
    rng = np.random.default_rng(43)
    rows = Rows(rng, [Table(8, rule=Rule.ADAGRAD)])
    update = random_update(rng, rows, hyper())
    lookup = random_lookup(rng, rows, gather=4, bags=4)
    far, size = 2**31, rows.arena_words
    try:
        arena = kernels.empty(far + size)  # On a CPU, only the last page is ever touched.
    except MemoryError:
        pytest.skip("needs 8 GiB of address space on the device")

    def moved(addresses):
        return np.where(addresses >= 0, addresses + far, addresses)

    near, scratch = rows.store(kernels)
    zero, out = np.zeros(1, np.int64), kernels.host_empty(lookup.size)
    kernels.copy(near, zero, arena, zero + far, zero + size)
    kernels.update(Store(arena, scratch), moved(update.addresses), *update[1:])
    kernels.lookup(Store(arena, scratch), moved(lookup.addresses), *lookup[1:4], out)
    kernels.copy(arena, zero + far, near, zero, zero + size)

    rows.memory = update.run(REFERENCE, rows)
    np.testing.assert_allclose(out, lookup.run(REFERENCE, rows), **TOLERANCE)
    np.testing.assert_allclose(kernels.download(near), rows.memory[:size], **TOLERANCE)
