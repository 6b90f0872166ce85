"""Where a fused or stepped model would differ from plain torch, it is right, or it says so."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import rowbank as rb
from rowbank.direct import table_array
from tests.models.plain import close

IDS = torch.tensor([[0, 5, 5], [2, 7, 1]])


def local(kind=nn.Embedding, **settings):
    return nn.Sequential(kind(12, 3, **settings), nn.Linear(3, 1))


def twins(cluster, model=None, **options):
    model = model or local()
    return copy.deepcopy(model), rb.offload(model, cluster, rb.optim.SGD(0.5), **options)


def rows(model):
    return model[0].weight.detach().clone()


def test_a_scaled_loss_moves_no_fused_row(cluster):
    plain, model = twins(cluster)
    with pytest.raises(rb.InvalidInput, match=r"GradScaler.*follow"):
        torch.amp.GradScaler("cpu").scale(model(IDS).sum()).backward()
    assert rows(model).equal(rows(plain))
    torch.amp.GradScaler("cpu", enabled=False).scale(model(IDS).sum()).backward()
    assert cluster.table("0").step == 1


@pytest.mark.parametrize("applied", [False, True])
def test_gradients_that_nothing_applies(applied, cluster, caplog):
    model = twins(cluster, fused=False)[1]
    dense = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(IDS).sum().backward()
        dense.step()
        if applied:
            rb.optim.SparseOptimizer(model).step()
        model.zero_grad()
    assert caplog.text.count("nothing has applied") == (not applied)


def test_unapplied_gradients_without_a_dense_optimizer(cluster, caplog):
    module = rb.Embedding(cluster, "t", 3, fused=False)
    for _ in range(40):
        module(IDS).sum().backward()
    assert caplog.text.count("nothing has applied") == 1


def test_weight_grad_is_shown_but_not_to_torchs_optimizers(cluster, caplog):
    plain, model = twins(cluster, fused=False)
    for each in (plain, model):
        each(IDS).sum().backward()
    close(model[0].weight.grad.to_dense(), plain[0].weight.grad)
    torch.optim.SGD([model[0].weight], 0.5).step()
    assert rows(model).equal(rows(plain)) and "sparse_grads" in caplog.text


@pytest.mark.parametrize("hold", [lambda w: {"a": [(w, 1)]}, lambda w: lambda: w])
def test_a_gradient_for_an_old_weight_deep_in_the_model(hold, cluster, caplog):
    model = local()
    old = model[0].weight
    model.extras = types.SimpleNamespace(held=hold(old))
    rb.offload(model, cluster)
    assert "the model still holds" in caplog.text
    with pytest.raises(rb.InvalidInput, match=r"before rb\.offload.*follow"):
        (model(IDS).sum() + old.norm()).backward()
    assert cluster.table("0").step == 0


@pytest.mark.parametrize("early", [False, True])
def test_an_optimizer_built_before_offload(early, cluster, caplog):
    model = local()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1)] if early else []
    rb.offload(model, cluster)(IDS)
    assert caplog.text.count("still holds") == len(optimizers)


def test_writes_through_views_of_views(cluster):
    plain, model = twins(cluster)
    for change in [
        lambda w: nn.init.ones_(w[3]),
        lambda w: w[2:6][1].data.mul_(3),
        lambda w: w.data.cpu().float().contiguous()[7].fill_(2),
        lambda w: w.data[1:9].to("cpu").t()[0].neg_(),
        lambda w: w.detach().type_as(torch.ones(1)).add_(1),
    ]:
        change(plain[0].weight), change(model[0].weight)
        assert rows(model).equal(rows(plain))


def test_an_old_view_does_not_put_old_rows_back(cluster):
    model = twins(cluster)[1]
    held = model[0].weight.data[:8]
    model(IDS).sum().backward()
    expected = rows(model)
    held[3] = expected[3] = 9
    assert rows(model).equal(expected)


def test_numpy_warns_that_it_copies(cluster, caplog):
    model = twins(cluster)[1]
    rows(model).numpy()
    cluster.table("0").write([0], model[0].weight.data[1:2])
    assert not caplog.text
    model[0].weight.data.numpy(), np.asarray(model[0].weight.data[:2])
    assert caplog.text.count("is a copy") == 1


def test_conversions_that_change_nothing_fetch_nothing(cluster):
    view = rb.Embedding(cluster, "open", 3).state_dict()["weight"]
    assert view.to("cpu", torch.float32).cpu().float().to(view).to(device="cpu") is view
    with pytest.raises(rb.InvalidInput, match="no dense form"):
        view.to("cpu", copy=True)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_apply_initialises_a_table_unless_it_is_trained(kind, cluster, caplog):
    def initialise(module):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            nn.init.constant_(module.weight, 4)

    model = twins(cluster, local(kind))[1].apply(initialise)
    assert (rows(model) == 4).all() and not isinstance(model[0], kind)
    model(IDS).sum().backward()
    trained = rows(model)
    assert rows(model.apply(initialise)).equal(trained) and "trained already" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_tracing_and_export_are_refused(kind, cluster):
    plain, model = twins(cluster, local(kind))
    for attempt in [
        lambda: torch.jit.trace(model, IDS),
        lambda: torch.jit.script(model),
        lambda: torch.fx.symbolic_trace(model),
        lambda: torch.export.export(model, (IDS,)),
        lambda: torch.export.export(model, (IDS,), strict=True),
        lambda: torch.onnx.utils.export(model, (IDS,), "unwritten.onnx"),
    ]:
        with pytest.raises(rb.InvalidInput, match="rb.localize"):
            attempt()
    close(model(IDS), plain(IDS))


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_reads_the_current_weight(cluster):
    def score(model):
        weight = model[0].weight
        return model[0](IDS) @ weight.T + (weight[1:3] * 2).sum() + weight.norm()

    model, compiled = twins(cluster)[1], torch.compile(score, backend="aot_eager")
    for _ in range(2):
        with torch.no_grad():
            close(compiled(model), score(model))
        model(IDS).sum().backward()


def test_a_gradient_penalty_on_the_output_is_exact(cluster):
    plain, model = twins(cluster)
    for each in (plain, model):
        out = each[0](IDS)
        (slope,) = torch.autograd.grad(each[1](out).tanh().sum(), out, create_graph=True)
        slope.square().sum().backward()
    close(rows(model), rows(plain) - 0.5 * plain[0].weight.grad)


@pytest.mark.filterwarnings("ignore")
def test_higher_order_gradients_that_would_be_lost_are_refused(cluster):
    bag = rb.EmbeddingBag(cluster, "t", 3, mode="sum")
    weights = torch.rand(2, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(bag(IDS, None, weights).sum(), weights, create_graph=True)
    with pytest.raises(rb.InvalidInput, match="differentiated again"):
        (slope.square().sum() + weights.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(rb.InvalidInput, match="forward-mode"):
        bag(IDS, None, forward_ad.make_dual(torch.rand(2, 3), torch.ones(2, 3)))


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize(
    "switch",
    [
        lambda model, on: model.requires_grad_(on),
        lambda model, on: model[0].requires_grad_(on),
        lambda model, on: model[0].weight.requires_grad_(on),
        lambda model, on: setattr(model[0].weight, "requires_grad", on),
    ],
)
def test_freezing_and_unfreezing(switch, start, cluster):
    plain, model = twins(cluster, local(padding_idx=2).requires_grad_(start))
    optimizer = torch.optim.SGD(plain[0].parameters(), 0.5)
    states = (False, True, False, True)
    for on, ids in zip(states, rb.prefetch([IDS] * 4, model)):
        for each in (plain, model):
            switch(each, on)
            (each(ids).square().mean() + torch.ones((), requires_grad=True)).backward()
            assert each[0].weight.requires_grad == on
        optimizer.step(), optimizer.zero_grad()
        close(rows(model), rows(plain))


def test_an_explicitly_frozen_table_stays_so(cluster, caplog):
    module = rb.Embedding(cluster, "t", 3, frozen=True).requires_grad_()
    assert not module(IDS).requires_grad and "frozen=True" in caplog.text


@pytest.mark.parametrize("integer", [np.uint8, np.int64, np.array, torch.tensor])
def test_any_integer_type(integer, cluster):
    plain, model = twins(cluster, local(padding_idx=2))
    own = rb.Embedding(cluster, "t", integer(3), integer(12), padding_idx=integer(2))
    assert not own(IDS)[1, 0].any() and own.weight.shape == (12, 3)
    close(model[0].weight.data[[integer(1), np.uint64(4)]], rows(plain)[[1, 4]])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32, torch.uint64], ids=str)
def test_any_integer_type_in_a_batch(dtype, cluster):
    module = rb.EmbeddingCollection(cluster, [rb.Table("t", 3)])
    outputs = [
        module(rb.JaggedBatch(["t"], IDS.flatten().to(d), offsets=torch.tensor([0, 2, 6]).to(d)))
        for d in (dtype, torch.int64)
    ]
    assert torch.equal(*(out["t"].to_padded_dense() for out in outputs))


def test_a_table_that_cannot_fit_is_not_fetched(cluster, caplog, monkeypatch):
    weight = rb.Embedding(cluster, "huge", 64, 10**12).weight
    for attempt in (nn.init.normal_, lambda w: w.data[1:], lambda w: w.full_tensor()):
        with pytest.raises(rb.InvalidInput, match=r"memory.*rb\.init"):
            attempt(weight)
    monkeypatch.setattr(table_array, "MAX_WHOLE_BYTES", 1000)
    assert weight.data[:10].shape == (10, 64) and "at once" in caplog.text
