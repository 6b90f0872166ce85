"""A gradient is kept without a copy only if nothing else can reach it."""

import pytest
import torch

import rowbank as rb

# Each is given the gradient, and returns what may write to it later.
HOLDS = {
    "tensor": lambda gradient: gradient,
    "view": lambda gradient: gradient[:1],
    "base": lambda gradient: gradient if gradient._base is None else gradient._base,
    "detached": lambda gradient: gradient.detach(),
    "numpy": lambda gradient: gradient.numpy(),
    "dlpack": lambda gradient: torch.from_dlpack(gradient),
    "storage": lambda gradient: gradient.untyped_storage(),
}


def spoil(held):
    if isinstance(held, torch.UntypedStorage):
        held.fill_(0x7F)
    else:
        held[...] = 1000


def module(cluster, fused):
    settings = {"optimizer": rb.optim.SGD(lr=1), "init": rb.init.Constant(0), "fused": fused}
    return rb.Embedding(cluster, "t", 4, 10, **settings)


def backward(out, viewed):
    ((out.view(-1) if viewed else out) * 2).sum().backward()


@pytest.mark.parametrize("viewed", [False, True])
def test_a_gradient_that_nobody_holds_is_not_copied(cluster, viewed):
    rows, seen = module(cluster, fused=False), []
    out = rows(torch.tensor([0, 1]))
    out.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    backward(out, viewed)
    assert [own.gradient.ctypes.data for own in rows.pending.contributions] == seen


@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize("hold", HOLDS)
def test_one_that_is_held_may_change_after_backward(cluster, hold, viewed):
    rows, held = module(cluster, fused=False), []
    out = rows(torch.tensor([0, 1]))
    out.register_hook(lambda gradient: held.append(HOLDS[hold](gradient)))
    backward(out, viewed)
    spoil(held[0])
    rb.optim.SparseOptimizer(rows).step()
    assert cluster.table("t").read([0, 1]).unique().tolist() == [-2]


@pytest.mark.parametrize("is_first", [False, True])
def test_one_that_a_parameter_shares_may_change_too(cluster, is_first):
    rows, other = module(cluster, fused=False), torch.zeros(2, 4, requires_grad=True)
    scaled = other.view(2, 4)
    terms = [rows(torch.tensor([0, 1])), scaled if is_first else other]
    backward(terms[0] + terms[1], viewed=False)
    spoil(other.grad)
    rb.optim.SparseOptimizer(rows).step()
    assert cluster.table("t").read([0, 1]).unique().tolist() == [-2]


@pytest.mark.parametrize("hold", [None, *HOLDS])
def test_a_deferred_update_reads_its_gradient_in_time(cluster, hold):
    rows, held = module(cluster, fused=True), []
    for ids in rb.prefetch([torch.tensor([0, 1])] * 3, rows, staleness=1):
        out = rows(ids)
        if hold:
            out.register_hook(lambda gradient: held.append(HOLDS[hold](gradient)))
        with cluster._trainer.job.lock:  # The update cannot start until this block ends.
            backward(out, viewed=False)
            for own in held:
                spoil(own)
    assert cluster.table("t").read([0, 1]).unique().tolist() == [-6]
