"""Where a model would differ from plain torch, it is right, or an error names the way out."""

import types
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import rowbank as rb
from tests.models.modes import IDS, Twins, every_mode, local, rows
from tests.models.plain import close


def twins(cluster, model=None):
    return tuple(Twins(cluster, "in backward", model))


def test_a_scaled_loss_moves_no_fused_row(cluster):
    plain, model = twins(cluster)
    with pytest.raises(rb.InvalidInput, match=r"GradScaler.*your optimizer"):
        torch.amp.GradScaler("cpu").scale(model(IDS).sum()).backward()
    assert rows(model).equal(rows(plain))
    torch.amp.GradScaler("cpu", enabled=False).scale(model(IDS).sum()).backward()
    assert cluster.table("0").step == 1


@every_mode
def test_offload_keeps_the_modules_and_whatever_holds_their_weights(mode, cluster):
    model = local()
    module, weight, early = model[0], model[0].weight, torch.optim.SGD(model.parameters(), 0.5)
    pair = Twins(cluster, mode, model)
    assert model[0] is module and type(module) is nn.Embedding and module.weight is weight
    pair.plain.held, model.held = (types.SimpleNamespace(w=each[0].weight) for each in pair)
    for _ in range(2):
        pair.train(lambda each: each(IDS).sum() + each.held.w[3:9].norm())
    assert early.param_groups[0]["params"][0] is weight and cluster.table("0").step == 2


def test_a_torch_optimizer_leaves_a_table_with_its_own_rule_alone(cluster):
    plain, model = Twins(cluster, "stepped")
    for each in (plain, model):
        each(IDS).sum().backward()
    close(model[0].weight.grad.clone(), plain[0].weight.grad)
    optimizer = torch.optim.Adam([model[0].weight], 0.5)
    optimizer.step()
    assert rows(model).equal(rows(plain)) and not optimizer.state


@every_mode
def test_an_assigned_weight_goes_to_the_table(mode, cluster):
    pair, values = Twins(cluster, mode), torch.randn(12, 3)
    old = pair.model[0].weight
    for each in pair:
        each[0].weight = nn.Parameter(values.clone())
    pair.train()
    close(cluster.table("0").read(torch.arange(12)), rows(pair.plain))
    with pytest.raises(rb.InvalidInput, match="assigned in its place"):
        nn.functional.embedding(IDS, old)


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model[0]._parameters.update(weight=nn.Parameter(torch.ones(12, 3))),
        lambda model: model.load_state_dict(local().state_dict(), assign=True),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(5, 3))),
        lambda model: torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(12, 3))),
        lambda model: torch.func.functional_call(model, local().state_dict(), (IDS,)),
        lambda model: model.to_empty(device="cpu"),
    ],
)
def test_the_model_never_uses_other_rows_than_the_shards_have(replace, cluster):
    model = Twins(cluster).model
    try:
        replace(model)
        out = model[0](IDS)
    except rb.InvalidInput as error:
        assert "table '0'" in str(error)
    else:
        close(out, cluster.table("0").read(IDS))


@every_mode
def test_a_table_is_not_shared_with_other_processes(mode, cluster):
    model = Twins(cluster, mode).model
    for attempt in (model.share_memory, lambda: ForkingPickler.dumps(model)):
        with pytest.raises(rb.InvalidInput, match="another process"):
            attempt()
    with pytest.raises(rb.InvalidInput, match="DistributedDataParallel"):
        replica = model[0]._replicate_for_data_parallel()
        replica.weight = rows(model)
        replica(IDS)


@every_mode
def test_writes_through_views_of_views(mode, cluster):
    plain, model = Twins(cluster, mode)
    for change in [
        lambda w: nn.init.ones_(w[3]),
        lambda w: w[2:6][1].data.mul_(3),
        lambda w: w.data.cpu().float().contiguous()[7].fill_(2),
        lambda w: w.data[1:9].to("cpu").t()[0].neg_(),
        lambda w: w.detach().type_as(torch.ones(1)).add_(1),
    ]:
        with torch.no_grad():
            change(plain[0].weight), change(model[0].weight)
        assert rows(model).equal(rows(plain))


def test_an_old_view_does_not_put_old_rows_back(cluster):
    model = twins(cluster)[1]
    held = model[0].weight.data[:8]
    model(IDS).sum().backward()
    expected = rows(model)
    held[3] = expected[3] = 9
    assert rows(model).equal(expected)


def test_a_write_to_numpys_copy_is_refused(cluster):
    plain, model = twins(cluster)
    for array in (model[0].weight.data.numpy(), np.asarray(model[0].weight.data[:12])):
        assert (array == rows(plain).numpy()).all()
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_conversions_that_change_nothing_fetch_nothing(cluster):
    view = rb.Embedding(cluster, "open", 3).state_dict()["weight"]
    assert view.to("cpu", torch.float32).cpu().float().to(view).to(device="cpu") is view
    with pytest.raises(rb.InvalidInput, match="open ids"):
        view.to("cpu", copy=True)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_apply_initialises_a_table(kind, cluster):
    def initialise(module):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            nn.init.constant_(module.weight, 4)

    model = twins(cluster, local(kind))[1].apply(initialise)
    assert (rows(model) == 4).all()
    model(IDS).sum().backward()
    assert (rows(model) != 4).any() and (rows(model.apply(initialise)) == 4).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_tracing_is_refused_unless_the_graph_keeps_the_table(kind, cluster):
    plain, model = twins(cluster, local(kind))
    for attempt in [
        lambda: torch.jit.trace(model, IDS),
        lambda: torch.jit.script(model),
        lambda: torch.onnx.utils.export(model, (IDS,), "unwritten.onnx"),
    ]:
        with pytest.raises(rb.InvalidInput, match="rb.localize"):
            attempt()
    graphs = torch.fx.symbolic_trace(model), torch.export.export(model, (IDS,)).module()
    for each in (plain, model):
        each[0].weight.data.add_(1)
    for each in (model, *graphs):
        close(each(IDS), plain(IDS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("mode", "backend"),
    [("followed", "inductor"), ("in backward", "aot_eager"), ("stepped", "aot_eager")],
)
def test_compiled_code_uses_the_current_weight(mode, backend, cluster):
    def score(model):
        weight = model[0].weight
        return (model[0](IDS) @ weight.T + (weight[1:3] * 2).sum() + weight.norm()).mean()

    torch.compiler.reset()
    pair, compiled = Twins(cluster, mode), torch.compile(score, backend=backend)
    for _ in range(3):
        pair.train(lambda each: (compiled if each is pair.model else score)(each))


@pytest.mark.filterwarnings("ignore")
def test_compiled_clipping_and_optimizer(cluster):
    def update(model, optimizer):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
        return norm

    torch.compiler.reset()
    pair, compiled = Twins(cluster), torch.compile(update, backend="aot_eager")
    optimizers = [torch.optim.Adagrad(each.parameters(), 0.1) for each in pair]
    for _ in range(3):
        for each in pair:
            each(IDS).sum().backward()
        close(compiled(pair.model, optimizers[1]), update(pair.plain, optimizers[0]))
        pair.check()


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


def test_an_explicitly_frozen_table_stays_so(cluster):
    module = rb.Embedding(cluster, "t", 3, frozen=True).requires_grad_()
    assert not module(IDS).requires_grad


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


def test_a_table_that_cannot_fit_is_not_fetched(cluster):
    weight = rb.Embedding(cluster, "huge", 64, 10**12).weight
    for attempt in (nn.init.eye_, lambda w: w.data[1:] + 1, lambda w: w.full_tensor()):
        with pytest.raises(rb.InvalidInput, match=r"at once.*nn\.init"):
            attempt(weight)
    assert weight.data[:10].clone().shape == (10, 64)
