"""What is particular to Triton: launches, tiles and pinned memory."""

import ctypes
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_kernels.layout import RowType, Rule
from rowbank_kernels.pinned import PinnedBlocks, PinnedMappings, registered_empty
from rowbank_kernels.triton import TritonKernels
from rowbank_kernels.triton.lookup import pool_kernel
from rowbank_kernels.triton.memory import DeviceMemory
from rowbank_kernels.triton.popular import chunked
from rowbank_kernels.triton.tiles import GPU_TILE_SIZE
from tests.kernels.cases import (
    ON_GPU,
    REFERENCE,
    TOLERANCE,
    Rows,
    Table,
    assert_same_bits,
    check_update,
    frozen,
    given_update,
    hyper,
    random_lookup,
    random_update,
)


@pytest.mark.parametrize("repeats", [1, 100])
def test_launches_and_uploads_do_not_grow_with_segments(triton_kernels, monkeypatch, repeats):
    rng = np.random.default_rng(50)
    kinds = [Table(64), Table(33), Table(64, rule=Rule.ADAM), Table(64, RowType.FP16), Table(8)]
    rows = Rows(rng, kinds * repeats)
    store = rows.store(triton_kernels)
    lookup = random_lookup(rng, rows, gather=2, bags=2)
    uploads, send = [], DeviceMemory._send
    monkeypatch.setattr(DeviceMemory, "_send", lambda *both: uploads.append(1) or send(*both))

    lookups = triton_kernels.plan.lookup(store, *lookup[:4], triton_kernels.empty(lookup.size))
    updates = triton_kernels.plan.update(store, *random_update(rng, rows, hyper()))

    # Widths 33 and 64 share a block, and only an update tells rules apart.
    assert (len(lookups), len(updates), len(uploads)) == (3 + 3, 4, 3)  # The gradients go apart.


@pytest.mark.parametrize(
    ("dims", "aligned"),
    [
        ([8, 32, 64], [True, True, True]),
        ([32, 3, 64], [False, True, False]),
        ([64, 33, 3, 32], [False, True, False]),
    ],
)
def test_only_aligned_work_takes_the_vector_path(triton_kernels, dims, aligned):
    """The interpreter would not notice a misaligned 16-byte access, but a GPU faults on it."""
    rng = np.random.default_rng(51)
    rows = Rows(rng, [Table(dim, rows=1) for dim in dims])
    store, plan = rows.store(triton_kernels), triton_kernels.plan
    lookup = random_lookup(rng, rows, gather=1)
    for launches in (
        plan.lookup(store, *lookup[:4], triton_kernels.empty(lookup.size)),
        plan.update(store, *given_update(rows, hyper(), [0] * len(dims))),
    ):
        assert [launch.constants["ALIGNED"] for launch in launches] == aligned  # Narrowest first.


def test_tiles_of_the_size_that_a_gpu_uses(triton_kernels):
    kernels = TritonKernels(triton_kernels.device, GPU_TILE_SIZE)
    rng = np.random.default_rng(52)
    rule = Rule.ROWWISE_ADAGRAD
    rows = Rows(rng, [Table(64, rule=rule, rows=9), Table(600, RowType.FP16, rule, rows=2)])
    check_update(kernels, rows, random_update(rng, rows, hyper(), most=2))
    lookup = random_lookup(rng, rows, gather=9, bags=9, longest=2)
    np.testing.assert_allclose(lookup.run(kernels, rows), lookup.run(REFERENCE, rows), **TOLERANCE)


def test_read_only_arrays_cause_no_warning(triton_kernels):
    rng = np.random.default_rng(53)
    rows = Rows(rng, [Table(4, RowType.FP16)])
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # Otherwise torch warns once a process.
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            triton_kernels.upload(frozen(rows.memory, np.float32))
            random_lookup(rng, rows, gather=1, bags=1, weighted=True).run(triton_kernels, rows)
            random_update(rng, rows, hyper(), weighted=True).run(triton_kernels, rows)
    finally:
        torch.set_warn_always(always)
    assert [str(warning.message) for warning in caught if "writable" in str(warning.message)] == []


def test_a_cpu_without_the_interpreter_is_refused(monkeypatch):
    monkeypatch.setattr("rowbank_kernels.triton.kernels.INTERPRETED", False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        TritonKernels("cpu")


@pytest.fixture
def runtime(monkeypatch):
    """CUDA's calls for pinning memory, which only keep a record."""

    def register(address, size, flags):
        runtime.calls += 1
        runtime.pinned[address] = size
        return 0

    runtime = SimpleNamespace(pinned={}, calls=0, cudaHostRegister=register)
    runtime.cudaHostUnregister = lambda address: 0 * runtime.pinned.pop(address)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    return runtime


def test_a_large_buffer_is_registered_once_and_lent_to_one_at_a_time(runtime):
    blocks = PinnedBlocks()
    for words in (40_000_000, 39_000_000, 41_000_000):
        view = blocks.lend(words)[10:]
        assert (len(view), runtime.calls) == (words - 10, 1)
        del view
    view = blocks.lend(40_000_000)[10:]
    assert not np.may_share_memory(view, blocks.lend(40_000_000)) and runtime.calls == 2


def test_a_clients_memory_is_pinned_once_until_it_goes(runtime):
    mappings, memory = PinnedMappings(), memoryview((ctypes.c_ubyte * 8192)()).cast("B")
    for size in (100, 5000):
        mappings.pin(memory[:size])
    assert (list(runtime.pinned.values()), runtime.calls) == ([8192], 1)
    del memory
    assert not runtime.pinned


@pytest.mark.parametrize("aligned", [True, False])
def test_a_popular_rows_gradients_are_summed_in_chunks(triton_kernels, aligned):
    rng = np.random.default_rng(55)
    rows = Rows(rng, [Table(8, rows=3), Table(4, rows=0), Table(7 + aligned, RowType.FP16, rows=2)])
    update = random_update(rng, rows, hyper(lr=0.01), most=1, weighted=True, aligned=aligned)
    starts = np.cumsum([2, 1, 5000, 128, 129, 3])
    terms = {
        "starts": starts,
        "sources": rng.choice(update.gradients.sources, starts[-1]),
        "weights": rng.normal(size=starts[-1]).astype(np.float32),
    }
    update = update._replace(gradients=update.gradients._replace(**terms))
    *sums, _, _ = triton_kernels.plan.update(rows.store(triton_kernels), *update)
    longest = chunked(update.segments, update.gradients)
    assert [launch.kernel for launch in sums] == [pool_kernel]
    assert (longest.rows.lengths.tolist(), longest.chunks.lengths.max()) == ([1, 71, 128, 3, 3], 71)
    assert_same_bits(update.run(triton_kernels, rows), update.run(triton_kernels, rows))
    check_update(triton_kernels, rows, update)


@pytest.mark.parametrize("wire_type", [RowType.FP16, RowType.BF16])
def test_a_reply_is_narrowed_as_the_host_would(triton_kernels, wire_type):
    rng = np.random.default_rng(56)
    rows = Rows(rng, [Table(7)])
    rows.set_weights(0, rows.weights(0) * 10.0 ** rng.integers(-9, 6, (6, 7)))
    lookup, outs = random_lookup(rng, rows, gather=9), np.zeros((2, 63), np.uint16)
    for kernels, out in zip((triton_kernels, CpuKernels()), outs):
        kernels.lookup(rows.store(kernels), *lookup[:4], out, wire_type)
    assert outs[0].any() and np.array_equal(*outs)


def test_registered_memory_is_exact_and_outlives_its_views(runtime):
    pinned = runtime.pinned
    array = registered_empty(5000)
    assert pinned == {array.ctypes.data: 20000}
    view = array[10:].view(np.int32)
    del array
    assert pinned
    del view
    assert not pinned

    runtime.cudaHostRegister = lambda *_: 2
    with pytest.raises(MemoryError, match="cannot pin 20,000 bytes"):
        registered_empty(5000)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU pins memory")
@pytest.mark.parametrize("words", [100, 40_000_000])
def test_host_memory_is_pinned(triton_kernels, words):
    assert torch.from_numpy(triton_kernels.host_empty(words)).is_pinned()


@pytest.mark.skipif(not ON_GPU, reason="only a GPU runs behind the host")
def test_an_update_does_not_wait_for_the_device(triton_kernels):
    rng = np.random.default_rng(54)
    rows = Rows(rng, [Table(64)])
    store, update = rows.store(triton_kernels), random_update(rng, rows, hyper())
    triton_kernels.update(store, *update)  # Compiles, and fills the allocators' caches.
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)  # Cycles: about a second.
    slept = torch.cuda.current_stream().record_event()
    triton_kernels.update(store, *update)
    assert not slept.query()
