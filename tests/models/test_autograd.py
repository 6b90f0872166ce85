"""Every way to ask autograd for a table's gradient, and hooks on it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rowbank as rb
from tests.models.modes import IDS, Twins, every_mode, local, rows
from tests.models.plain import close


def loss_of(model):
    return model(IDS).square().sum() + model(IDS[:1] + 1).sum()


@every_mode
def test_autograd_grad_returns_the_gradient_and_moves_nothing(mode, cluster):
    pair = Twins(cluster, mode)
    theirs, ours = (torch.autograd.grad(loss_of(each), list(each.parameters())) for each in pair)
    close(ours, theirs)
    torch.autograd.grad(loss_of(pair.model), pair.model[1].weight)
    pair.step()
    assert cluster.table("0").step == 0


@every_mode
@pytest.mark.parametrize("layer", [0, 1])
def test_backward_with_inputs_reaches_only_those(mode, layer, cluster):
    pair = Twins(cluster, mode)
    for each in pair:
        loss_of(each).backward(inputs=[each[layer].weight])
    pair.step()
    assert cluster.table("0").step == 1 - layer


def test_an_unused_table(cluster):
    model = Twins(cluster).model
    loss, weight = model[1].weight.sum(), model[0].weight
    assert torch.autograd.grad(loss, weight, allow_unused=True, retain_graph=True) == (None,)
    (zeros,) = torch.autograd.grad(loss, weight, materialize_grads=True)
    assert zeros.shape == (12, 3) and not zeros.any()


@every_mode
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_hook_trains_only_the_new_rows(mode, early, sparse, cluster):
    seen, model = [], local(sparse=sparse)

    def mask(gradient):
        seen.append((gradient.is_sparse, gradient.to_dense().clone()))
        return gradient * (torch.arange(12) >= 5)[:, None]

    if early:
        model[0].weight.register_hook(mask)
    pair = Twins(cluster, mode, model)
    for each in [pair.plain] if early else pair:
        each[0].weight.register_hook(mask)
    before = rows(model)
    pair.train(loss_of)
    close(seen[1], seen[0])
    assert len(seen) == 2 and rows(model)[:5].equal(before[:5]) and not rows(model).equal(before)


def test_a_hook_sees_each_pass_while_gradients_accumulate(cluster):
    pair, seen = Twins(cluster), {}
    for each in pair:
        log = seen[each] = []
        each[0].weight.register_hook(lambda gradient, log=log: log.append(gradient.clone()))
        each[0].weight.register_post_accumulate_grad_hook(
            lambda weight, log=log: log.append(weight.grad.clone())
        )
        for shift in range(3):
            each(IDS + shift).sum().backward()
    close(seen[pair.model], seen[pair.plain])
    pair.step()


@every_mode
def test_what_cannot_be_differentiated_is_refused(mode, cluster):
    model = Twins(cluster, mode).model
    for attempt in [
        lambda: torch.autograd.grad(loss_of(model), model[0].weight, create_graph=True),
        lambda: torch.func.grad(lambda x: (model[0](IDS) * x).sum())(torch.ones(())),
    ]:
        with pytest.raises(rb.InvalidInput, match=r"exclude=|outside it"):
            attempt()
    assert cluster.table("0").step == 0


@pytest.mark.parametrize("mode", ["followed", "stepped"])
def test_torch_clips_by_the_shards_norm(mode, cluster):
    model = nn.Sequential(nn.Embedding(10**10, 3, device="meta"), nn.Linear(3, 1))
    options = {"optimizer": rb.optim.SGD(0.5), "fused": False} if mode == "stepped" else {}
    rb.offload(model, cluster, **options)
    plain = nn.Sequential(
        nn.Embedding.from_pretrained(model[0].weight[:12].detach().clone(), False)
    )
    plain.append(nn.Linear(3, 1))[1].load_state_dict(model[1].state_dict())
    norms = []
    for each in (plain, model):
        loss_of(each).backward()
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
        torch.optim.SGD(each.parameters(), 0.5).step()
    if mode == "stepped":
        rb.optim.SparseOptimizer(model).step()
    assert norms[0] > 1
    close(norms[1], norms[0])
    close(model[0].weight[:12].detach().clone(), rows(plain))


@every_mode
def test_backward_with_inputs_recomputes_a_checkpointed_lookup(mode, cluster):
    pair = Twins(cluster, mode)
    for each in pair:
        loss = checkpoint(loss_of, each, use_reentrant=False)
        loss.backward(inputs=list(each.parameters()))
    pair.step()


@every_mode
def test_the_weight_or_a_view_may_be_the_output(mode, cluster):
    pair = Twins(cluster, mode)
    close(*(torch.autograd.grad(each[0].weight[1, 1], each[0].weight) for each in pair))
    for each in pair:
        each[0].weight.backward(torch.ones(12, 3))
    pair.step()


@every_mode
def test_a_sparse_table_has_a_sparse_gradient(mode, cluster):
    pair = Twins(cluster, mode, local(sparse=True))
    close(*(torch.autograd.grad(loss_of(each), each[0].weight)[0].coalesce() for each in pair))
    if mode != "in backward":
        for each in pair:
            loss_of(each).backward()
        close(*(each[0].weight.grad.coalesce() for each in pair))


@every_mode
def test_a_hook_on_all_the_parameters(mode, cluster):
    pair, seen = Twins(cluster, mode), []
    for each in pair:
        torch.autograd.graph.register_multi_grad_hook(
            list(each.parameters()), lambda gradients: seen.append([g.clone() for g in gradients])
        )
    pair.train()
    close(*seen)


@pytest.mark.parametrize("mode", ["followed", "in backward"])
def test_a_torch_optimizer_in_a_hook(mode, cluster):
    def step(weight):
        optimizer = torch.optim.SGD([weight], 0.5)
        optimizer.step(), optimizer.zero_grad()

    pair = Twins(cluster, mode)
    for each in pair:
        each[0].weight.register_post_accumulate_grad_hook(step)
    pair.train()


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, values: values * 2)


@every_mode
def test_a_gradient_that_would_not_reach_its_place_is_refused(mode, cluster):
    pair = Twins(cluster, mode)
    weight = pair.model[0].weight
    for attempt in [
        lambda: Doubled.apply(weight),
        lambda: Doubled.apply(weight[:4]).sum().backward(),
        lambda: weight[:4].register_hook(torch.neg),
        lambda: weight[3].retain_grad(),
        lambda: (view := weight[:4]).sum().backward(inputs=[view]) or view.grad,
        lambda: torch.autograd.grad((view := weight[:4]).sum(), view, allow_unused=True),
        lambda: torch.autograd.graph.get_gradient_edge(weight),
    ]:
        with pytest.raises(rb.InvalidInput, match=r"clone\(\).*exclude="):
            attempt()
    pair.train(lambda each: Doubled.apply(each[0].weight[:4].clone()).sum())


@pytest.mark.parametrize("mode", ["followed", "stepped"])
def test_a_dropped_gradient_does_not_turn_into_the_next(mode, cluster):
    model = Twins(cluster, mode).model
    loss_of(model).backward()
    held = model[0].weight.grad.detach(), model[0].weight.grad.view(-1)
    model.zero_grad()
    loss_of(model).backward()
    for gradient in held:
        with pytest.raises(rb.InvalidInput, match=r"clone\(\) it before zero_grad"):
            gradient.norm()


def test_a_table_that_is_stepped_in_backward_takes_no_assigned_gradient(cluster):
    with pytest.raises(rb.InvalidInput, match="fused=False"):
        Twins(cluster, "in backward").model[0].weight.grad = torch.ones(12, 3)
