"""What is particular to Triton: launches, tiles and pinned memory."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rowbank_kernels.layout import RowType, Rule
from rowbank_kernels.triton import TritonKernels
from rowbank_kernels.triton.memory import DeviceMemory, registered_empty
from rowbank_kernels.triton.tiles import GPU_TILE_SIZE
from tests.kernels.cases import (
    ON_GPU,
    REFERENCE,
    TOLERANCE,
    Rows,
    Table,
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
    assert (len(lookups), len(updates), len(uploads)) == (3 + 3, 4, 2)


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


def test_registered_memory_is_exact_and_outlives_its_views(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}) or 0,
        cudaHostUnregister=pinned.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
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
