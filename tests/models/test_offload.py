"""rb.offload on plain PyTorch models."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import rowbank as rb
from rowbank.interchange import creating, sources
from tests.models.plain import close, rows_of

SGD = rb.optim.SGD(0.1)


def train_both(local, remote, *args, **kwargs):
    outputs = [model(*args, **kwargs) for model in (local, remote)]
    close(*outputs)
    gradient = torch.randn_like(outputs[0])
    for model, out in zip((local, remote), outputs):
        out.backward(gradient)
        if parameters := list(model.parameters()):
            torch.optim.SGD(parameters, lr=0.1).step()
        model.zero_grad()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 4, padding_idx=0)
        self.again = self.words
        self.tied = nn.EmbeddingBag(30, 4, mode="sum")
        self.tied.weight = self.words.weight
        self.side = nn.ModuleDict({"small": nn.Embedding(30, 4), "tags": nn.EmbeddingBag(30, 4)})
        self.fixed = nn.Embedding.from_pretrained(torch.randn(30, 4))
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        rows = self.words(ids) * self.again(ids.flip(1)) + self.side.small(ids) + self.fixed(ids)
        return self.head(rows.mean(1) + self.tied(ids) + self.side.tags(ids))


def test_a_model_trains_as_before(cluster):
    local = Model()
    remote = copy.deepcopy(local)
    assert rb.offload(remote, cluster, SGD, exclude=["*.small"]) is remote
    assert cluster.tables() == ["fixed", "side.tags", "words"]
    assert remote.words is remote.again and type(remote.side.small) is nn.Embedding
    for _ in range(5):
        train_both(local, remote, torch.randint(30, (8, 3)))
    for name in cluster.tables():
        close(rows_of(cluster, name, 30), local.get_submodule(name).weight.data)
    close(remote.side.small.weight, local.side.small.weight)
    assert (cluster.table("words").step, cluster.table("fixed").step) == (5, 0)
    assert list(remote.state_dict()) == list(local.state_dict())
    assert (remote.words.max_norm, remote.words.padding_idx, remote.tied.mode) == (None, 0, "sum")


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0), (2, 3, 4)])
def test_embedding_is_called_like_torchs(shape, padding_idx, cluster):
    local = nn.Embedding(5, 3, padding_idx)
    nn.init.normal_(local.weight)  # The padding row need not be zero.
    remote = rb.offload(copy.deepcopy(local), cluster, SGD)
    for dtype in (torch.int32, torch.int64):
        train_both(local, remote, torch.randint(5, shape, dtype=dtype))
    close(rows_of(cluster, "embedding", 5), local.weight.data)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag_is_called_like_torchs(mode, padding_idx, last, cluster):
    local = nn.EmbeddingBag(5, 3, mode=mode, padding_idx=padding_idx, include_last_offset=last)
    nn.init.normal_(local.weight)
    remote = rb.offload(copy.deepcopy(local), cluster, SGD)
    ids, offsets = torch.tensor([2, 2, 1, 2, 4, 0, 4]), torch.tensor([0, 2, 2, 5, 7])
    train_both(local, remote, ids, offsets)
    train_both(local, remote, input=ids.int(), offsets=offsets.int())
    train_both(local, remote, ids[:6].view(2, 3).t())
    if mode == "sum":
        weights = torch.randn(7, requires_grad=True)
        gradients = [
            torch.autograd.grad(model(ids, offsets, weights).square().sum(), weights)
            for model in (local, remote)
        ]
        close(*gradients)
        train_both(local, remote, ids[:6].view(2, 3), per_sample_weights=torch.randn(2, 3))
    close(rows_of(cluster, "embedding", 5), local.weight.data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "plain tensor"),
        ((torch.ones(1, 2),), "must be integers"),
        ((torch.tensor([[5]]),), "id 5 is outside"),
        ((torch.tensor([[-1]]),), "id -1 is outside"),
        ((torch.tensor([1]),), "no offsets"),
        ((torch.tensor([1, 2]), torch.tensor([1])), "must rise from 0"),
        ((torch.tensor([1, 2]), torch.tensor([0, 3])), "must rise from 0"),
        ((torch.tensor([[1, 2]]), None, torch.ones(2)), "per_sample_weights"),
    ],
)
def test_bad_calls_of_an_embedding_bag(arguments, message, cluster):
    with pytest.raises(rb.InvalidInput, match=message):
        rb.EmbeddingBag(cluster, "t", 3, 5)(*arguments)


def test_weights_travel_in_chunks(cluster, monkeypatch):
    sizes, write = [], creating.write_rows
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 4000)
    monkeypatch.setattr(creating, "write_rows", lambda *a: (sizes.append(len(a[2].ids)), write(*a)))
    local = nn.Embedding(250, 4)
    rb.offload(
        copy.deepcopy(local), cluster, overrides={"*": {"sharding": rb.sharding.ColumnWise()}}
    )
    assert sorted(sizes) == [50, 100, 100]
    assert torch.equal(rows_of(cluster, "embedding", 250), local.weight)


def test_if_exists_can_refuse_a_stored_table(cluster):
    rb.offload(nn.Embedding(9, 4), cluster)
    with pytest.raises(rb.InvalidInput, match="'embedding' already exists"):
        rb.offload(nn.Embedding(9, 4), cluster, if_exists="error")


def test_a_reader_attaches(cluster, connect):
    trained = Model()
    rb.offload(trained, cluster, SGD)
    ids = torch.randint(30, (4, 3))
    trained(ids).sum().backward()
    served = rb.offload(Model(), connect(cluster.addresses, read_only=True))
    served.head = trained.head
    assert torch.equal(served(ids), trained(ids))


def test_overrides(cluster):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1))
    own = {"name": "ids", "num_embeddings": None, "dtype": torch.float16}
    overrides = {"*": {"optimizer": rb.optim.Adam()}, "0": own}
    weight = model[0].weight.detach().clone()
    rb.offload(model, cluster, SGD, fused=False, overrides=overrides)
    assert cluster.table("ids").config.optimizer == rb.optim.Adam()
    assert torch.equal(model[0](torch.arange(9)), weight.half().float())
    model(torch.tensor([10**15])).sum().backward()
    rb.optim.SparseOptimizer(model).step()
    assert cluster.table("ids").contains([10**15, 10**15 + 1]).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_outputs_have_the_models_type(dtype, cluster):
    local = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1)).to(dtype)
    remote, ids = rb.offload(copy.deepcopy(local), cluster), torch.arange(9)
    assert cluster.table("0").config.dtype == dtype
    assert torch.equal(remote(ids), local(ids))
    assert torch.equal(remote.float()(ids), local.float()(ids))


def test_a_meta_table_is_drawn_on_the_shards(cluster):
    model = rb.offload(nn.Embedding(10**12, 64, padding_idx=3, device="meta"), cluster)
    rows = model(torch.arange(500)).detach()
    assert len(cluster.table("embedding")) == 0 and not rows[3].any()
    assert (float(rows.mean()), float(rows.std())) == pytest.approx((0, 1), abs=0.02)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Small(nn.Embedding):
    def reset_parameters(self):
        nn.init.uniform_(self.weight, -0.01, 0.01)


def hooked():
    module = nn.Embedding(9, 4)
    module.register_forward_pre_hook(lambda _, args: args[0] % 5)
    module.register_forward_hook(lambda _, args, out: -out)
    module.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 3,))
    return module


@pytest.mark.parametrize("make", [lambda: Small(9, 4), lambda: Scaled(9, 4), hooked])
def test_subclasses_and_hooks_do_what_they_did(make, cluster):
    local = make()
    remote = rb.offload(copy.deepcopy(local), cluster, SGD)
    train_both(local, remote, torch.arange(9))
    close(rows_of(cluster, "embedding", 9), local.weight.data)


def mark(kind, **settings):
    from torch.distributed.optim import _apply_optimizer_in_backward

    return lambda m: _apply_optimizer_in_backward(kind, [m.bad.weight], settings)


def redrawn_on_meta(model):
    model.bad = nn.Embedding(9, 4, device="meta")
    nn.init.normal_(model.bad.weight, std=0.02)


def put(name, make):
    return lambda model: setattr(model, name, make(model))


REFUSALS = {
    "initialiser of its own": put("bad", lambda _: Small(9, 4, device="meta")),
    "'init' from rb.init": redrawn_on_meta,
    "float64": lambda m: m.bad.double(),
    "at most 4096": put("bad", lambda _: nn.Embedding(2, 4097)),
    "'transposed' is another tensor": put(
        "transposed", lambda m: nn.Parameter(m.bad.weight.data.t())
    ),
    "not a plain 2-D parameter": lambda m: parametrize.register_parametrization(
        m.bad, "weight", nn.Tanh()
    ),
    "torch.RMSprop": mark(torch.optim.RMSprop),
    "momentum=0.9": mark(torch.optim.SGD, lr=0.1, momentum=0.9),
    "weight_decay=0.1": mark(torch.optim.Adam, weight_decay=0.1),
    "has a NaN": lambda m: m.bad.weight.data[5].fill_(torch.nan),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_be_kept_is_refused_and_nothing_changes(reason, cluster):
    model = nn.ModuleDict({"good": nn.Embedding(9, 4), "bad": nn.Embedding(9, 4)})
    model.head = nn.Linear(4, 9)
    REFUSALS[reason](model)
    before = list(model.modules())
    with pytest.raises(rb.InvalidInput, match=f"table 'bad'.*{re.escape(reason)}"):
        rb.offload(model, cluster)
    assert list(model.modules()) == before and cluster.tables() == []
    rb.offload(model, cluster, exclude=["bad"])
    assert cluster.tables() == ["good"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": ["wrods"]}, "include has 'wrods'.*'words'"),
        ({"exclude": "x*"}, "exclude has 'x"),
        ({"exclude": "*"}, "no table to offload"),
        ({"include": 3}, "include must be a list"),
        ({"overrides": {"wrods": {}}}, "overrides has 'wrods'"),
        ({"overrides": {"words": {"embedding_dim": 8}}}, "cannot set 'embedding_dim'"),
        ({"overrides": {"words": 8}}, "overrides must map"),
        ({"overrides": {"words": {"num_embeddings": 8}}}, "30 rows"),
        ({"overrides": {"*": {"name": "same"}}}, "two tables are named 'same'"),
        ({"optimizer": torch.optim.SGD}, "one of rb.optim's"),
        ({"fused": "yes"}, "fused must be"),
        ({"if_exists": "keep"}, "if_exists must be"),
        ({"cluster": "host:7400"}, "expected a cluster"),
        ({"model": nn.Linear(1, 1)}, "nothing to offload"),
        ({"model": "model"}, "takes an nn.Module"),
        ({"model": nn.DataParallel(nn.Embedding(1, 1))}, "wrapped in DataParallel"),
    ],
)
def test_bad_arguments(arguments, message, cluster):
    with pytest.raises(rb.InvalidInput, match=message):
        rb.offload(**{"model": Model(), "cluster": cluster} | arguments)
    assert cluster.tables() == []


def test_a_weight_that_is_tied_to_an_excluded_module_is_still_one_table(cluster):
    local = Model()
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, exclude="tied")
    train_both(local, remote, torch.randint(30, (8, 3)))
    close(rows_of(cluster, "words", 30), local.words.weight.data)
