"""What rowbank asks of CUDA itself, on mocks of the few calls that no double has."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import rowbank as rb
from rowbank.job import team
from rowbank_kernels import pinned
from rowbank_kernels.triton import memory
from tests.devices.strict import StrictKernels
from tests.direct import Direct


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_scale_is_awaited_on_whichever_gpu_it_comes_from(cluster, monkeypatch):
    table = rb.offload(nn.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False), cluster)
    table(torch.tensor([2])).mul(8).sum().backward()
    scale, awaited = torch.tensor(1.0), []

    def stream(index=0):
        def synchronize():
            awaited.append(index)
            scale.fill_(1 / 8 if index == 2 else scale)

        return SimpleNamespace(synchronize=synchronize)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "memory_reserved", lambda index: 512 * (index == 2))
        patch.setattr(torch.cuda, "current_stream", stream)
        torch._amp_foreach_non_finite_check_and_unscale_(
            [table.weight.grad], torch.zeros(()), scale
        )
    assert awaited == [2] and table.weight.grad.sum() == 1


def test_capturing_a_lookup_in_a_cuda_graph_is_refused(cluster, monkeypatch):
    table = rb.offload(nn.Embedding(4, 1), cluster)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(rb.InvalidInput, match="CUDA graph.*only the dense part"):
        table(torch.tensor([2]))


def test_ranks_join_gradients_on_the_host_under_nccl(process_group, monkeypatch):
    assert team.host_group() is None
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    assert (group := team.host_group()) not in (None, dist.group.WORLD)
    assert dist.get_backend(group) == "gloo" and team.host_group() is group


def test_ddp_sends_neither_a_sparse_gradient_nor_a_nan(cluster, process_group):
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
    parallel, sent = nn.parallel.DistributedDataParallel(rb.offload(model, cluster)), []

    def hook(_, bucket):
        sent.append(bucket.buffer())
        (done := torch.futures.Future()).set_result(sent[-1])
        return done

    parallel.register_comm_hook(None, hook)
    parallel(torch.tensor([1, 3])).sum().backward()
    assert [(own.is_sparse, own.numel()) for own in sent] == [(False, 3)]
    with torch._C.DisableTorchFunctionSubclass():
        assert not model[0].weight.isnan().any()


def test_the_warm_tier_is_not_pinned(tmp_path):
    wire = Direct(tmp_path, 1 << 16, 1 << 20, kernels := StrictKernels())
    assert not kernels._is_pinned(wire.journal.state.store.warm.arena.buffer)
    wire.close()


def test_no_pinned_memory_is_a_memory_error():
    with pytest.raises(MemoryError, match="cannot pin"):
        memory.DeviceMemory("cpu")._staging(2**55)


def test_memory_that_stays_pinned_stops_every_later_copy(monkeypatch):
    runtime = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 713)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(pinned, "_failures", [])
    device = memory.DeviceMemory("cpu")
    device.upload(np.zeros(4, np.float32))
    pinned.registered_empty(1024), gc.collect()
    for copy in (lambda: device.upload(np.zeros(4, np.float32)), lambda: device.fetch([], [])):
        with pytest.raises(RuntimeError, match="could not be unpinned.*713"):
            copy()
