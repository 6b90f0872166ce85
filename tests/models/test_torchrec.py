"""TorchRec's own models and collections, offloaded, against the originals."""

import copy
import enum
import functools
import random

import pytest
import torch
import torchrec as tr
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as mark
from torchrec.distributed.test_utils import test_model as fixtures
from torchrec.models.dlrm import DLRM
from torchrec.modules import feature_processor_ as processors
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import optimizers as markers
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import rowbank as rb
from rowbank.parameters import is_remote
from tests.models.plain import (
    SHARDINGS,
    batch_of,
    close,
    compare_and_backward,
    name_of,
    random_bags,
)

SGD, ROWS = rb.optim.SGD(0.1), 40
keyed = functools.partial(batch_of, kind=tr.KeyedJaggedTensor)


def config(name, features=(), dim=8, kind=tr.EmbeddingBagConfig, **settings):
    return kind(ROWS, dim, name, feature_names=list(features), **settings)


def random_batch(rng, keys="abc", variable=False, weighted=False):
    bags = {key: random_bags(rng, rng.randint(1, 6) if variable else 6, ROWS) for key in keys}
    inverse = {key: [rng.randrange(len(bags[key])) for _ in range(6)] for key in keys}
    weights = torch.rand(len(batch_of(bags).values())) if weighted else None
    return keyed(bags, weights, inverse if variable else None)


def step(*models):
    for model in models:
        if parameters := list(model.parameters()):
            torch.optim.SGD(parameters, lr=0.1).step()
        model.zero_grad()


def check_state(local, remote):
    for name, weight in local.named_parameters():
        close(remote.get_parameter(name).detach().clone(), weight)


def train_both(cluster, local, remote, run):
    for seed in range(10):
        outputs = [run(model, seed) for model in (local, remote)]
        close(*outputs)
        for loss, _ in outputs:
            loss.backward()
        for name, weight in remote.named_parameters():
            if not is_remote(weight):
                close(weight.grad, local.get_parameter(name).grad)
        step(local, remote)
    check_state(local, remote)
    assert {cluster.table(name).step for name in cluster.tables()} == {10}


def every_sharding(names):
    return {name: {"sharding": sharding} for name, sharding in zip(names, SHARDINGS, strict=True)}


@pytest.mark.parametrize("variable", [False, True])
def test_dlrm(variable, connect, cramped):
    cluster, poolings = connect(cramped), [tr.PoolingType.SUM, tr.PoolingType.MEAN]
    tables = [config(f"t{key}", [key], pooling=poolings[at % 2]) for at, key in enumerate("abcdef")]
    local = DLRM(tr.EmbeddingBagCollection(tables), 5, [16, 8], [16, 1])
    overrides = every_sharding([table.name for table in tables])
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, overrides=overrides)
    assert len(cluster.tables()) == 6

    def run(model, seed):
        torch.manual_seed(seed)
        logits = model(torch.randn(6, 5), random_batch(random.Random(seed), "abcdef", variable))
        return (logits - torch.randn(6, 1)).square().mean(), logits

    train_both(cluster, local, remote, run)


@pytest.mark.parametrize("form", ["plain", "variable", "positions"])
def test_sparse_nn(form, connect, roomy):
    cluster = connect(roomy)
    # It looks for the keys of max_feature_lengths among the names of tables, too.
    tables = [config(f"plain_{i}", [f"plain_{i}"], 4 * (i + 1)) for i in range(4)]
    weighted = [config(f"weighted_{i}", [f"weighted_{i}"]) for i in range(2)]
    lengths = {"plain_0": 40, "plain_1": 40} if form == "positions" else None
    local = fixtures.TestSparseNN(tables, weighted_tables=weighted, max_feature_lengths=lengths)
    overrides = every_sharding([table.name for table in weighted + tables][::-1])
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, overrides=overrides)
    assert len(cluster.tables()) == 6

    def run(model, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        batch = fixtures.ModelInput.generate(6, 1, 10, tables, weighted)[1][0]
        if form == "variable":
            for name in ("idlist_features", "idscore_features"):
                keys = getattr(batch, name).keys()
                setattr(batch, name, random_batch(random, keys, variable=True, weighted=True))
        return model(batch)

    train_both(cluster, local, remote, run)
    assert list(remote.state_dict()) == list(local.state_dict())


@pytest.mark.parametrize("exclude", [None, "t0", "t1", ["t0", "t2"]])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_collection_of_bags(weighted, exclude, cluster):
    tables = [config("t0", "ba"), config("t1", "a", 4), config("t2", "c", 12)]
    local, rng = tr.EmbeddingBagCollection(tables, weighted), random.Random(0)
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, exclude=exclude)
    for variable in (False, True):
        batch = random_batch(rng, "czab", variable, weighted=True)
        out, expected = remote(features=batch), local(features=batch)
        assert type(out) is tr.KeyedTensor and out.length_per_key() == expected.length_per_key()
        compare_and_backward(out.to_dict(), expected.to_dict())
        step(local, remote)
    check_state(local, remote)
    assert [c.get_weight_init_max() for c in remote.embedding_bag_configs()] == [
        (1 / ROWS) ** 0.5
    ] * 3
    assert (remote.is_weighted(), remote.device) == (weighted, local.device)
    assert remote._feature_names == local._feature_names
    uneven = keyed({"a": [[1], [2]], "b": [], "c": [[3]]}, torch.ones(3), variable=True)
    if not exclude:  # TorchRec's own forward cannot take it.
        assert [len(part) for part in remote(uneven).to_dict().values()] == [0, 2, 2, 1]


@pytest.mark.parametrize("exclude", [None, "t0", "t1"])
def test_a_collection_of_sequences(exclude, cluster):
    tables = [config(*own, kind=tr.EmbeddingConfig) for own in (("t0", "ba"), ("t1", "a"))]
    local = tr.EmbeddingCollection(tables, need_indices=True)
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, exclude=exclude)
    batch = random_batch(random.Random(0))
    outputs = [model(batch) for model in (remote, local)]
    for ours, theirs in zip(*(out.values() for out in outputs)):
        assert type(ours) is tr.JaggedTensor
        close((ours.lengths(), ours.weights()), (theirs.lengths(), theirs.weights()))
    compare_and_backward(*({name: part.values() for name, part in o.items()} for o in outputs))
    step(local, remote)
    check_state(local, remote)
    assert remote.embedding_names_by_table() == local.embedding_names_by_table()
    assert remote.embedding_dim() == 8


@pytest.mark.parametrize("exclude", [None, "t1"])
def test_state_keeps_its_keys_when_table_names_collide(exclude, cluster):
    def make():
        first = tr.EmbeddingBagCollection([config("t0", "a"), config("t1", "a"), config("t2", "b")])
        return nn.ModuleDict({"x": first, "y": tr.EmbeddingBagCollection([config("t0", "a", 4)])})

    local, other, batch = make(), make(), random_batch(random.Random(0))
    remote = rb.offload(copy.deepcopy(local), cluster, exclude=exclude)
    assert set(cluster.tables()) == {"x.t0", "t1", "t2", "y.t0"} - {exclude}
    assert sorted(remote.state_dict()) == sorted(local.state_dict())
    assert list(remote.x.embedding_bags) == ["t0", "t1", "t2"]
    assert remote.x.embedding_bags["t0"].weight.shape == (ROWS, 8)
    for expected in (local, other):
        for name in "xy":
            close(remote[name](batch).to_dict(), expected[name](batch).to_dict())
        remote.load_state_dict(other.state_dict())


def test_checkpoints_and_compiling_of_a_partly_local_model(cluster, tmp_path):
    model = rb.offload(nn.Sequential(processed("collection")), cluster, SGD, exclude="t1")
    batch = random_batch(random.Random(0))
    before, dense = model(batch).values(), rb.dense_state_dict(model)
    assert list(dense) == [name for name, own in model.named_parameters() if not is_remote(own)]
    cluster.save(tmp_path / "saved", extra={"dense": dense})
    compiled = torch.compile(model, backend="eager")
    compiled(batch).values().sum().backward()
    step(model)
    assert (model(batch).values() != before).any()
    rb.load_dense_state_dict(model, cluster.load(tmp_path / "saved")["dense"])
    assert torch.equal(compiled(batch).values(), before)
    with pytest.raises(rb.InvalidInput, match="on the shards already"):
        rb.offload(model, cluster)


def test_a_weight_shared_between_collections_is_one_table(cluster):
    bags = tr.EmbeddingBagCollection([config("t", "a", pooling=tr.PoolingType.MEAN)])
    sequences = tr.EmbeddingCollection([config("t", "b", kind=tr.EmbeddingConfig)])
    sequences.embeddings["t"].weight = bags.embedding_bags["t"].weight
    local, batch = nn.ModuleList([bags, sequences]), random_batch(random.Random(0))
    remote = rb.offload(copy.deepcopy(local), cluster, SGD)
    compare_and_backward(
        *({0: m[0](batch)["a"], 1: m[1](batch)["b"].values()} for m in (remote, local))
    )
    step(local)
    assert cluster.tables() == ["t"]
    check_state(local, remote)


class Doubling(processors.FeatureProcessor):
    def forward(self, features):
        values, lengths = features.values(), features.lengths()
        return tr.JaggedTensor(values // 2, torch.full(values.shape, 2.0), lengths)


def processed(form, device=None):
    bags = tr.EmbeddingBagCollection([config("t0", "ba"), config("t1", "c")], True, device)
    if form == "collection":
        own = processors.PositionWeightedModuleCollection({"a": 6, "c": 7}, device)
    else:
        own = {key: processors.PositionWeightedModule(6, device) for key in "abc"}
        own |= {"b": Doubling()} if form == "custom" else {}
    return FeatureProcessedEmbeddingBagCollection(bags, own)


@pytest.mark.parametrize("form", ["collection", "modules", "custom"])
@pytest.mark.parametrize("sharding", SHARDINGS[1::2], ids=name_of)
def test_feature_processors(sharding, form, connect, roomy):
    cluster, local, rng = connect(roomy), processed(form), random.Random(0)
    remote = rb.offload(copy.deepcopy(local), cluster, SGD, overrides={"*": {"sharding": sharding}})
    for _ in range(2):
        for variable in (False, True):
            bags = {key: random_bags(rng, 2 + variable * at, ROWS) for at, key in enumerate("cab")}
            inverse = {key: [rng.randrange(len(bags[key])) for _ in range(5)] for key in bags}
            # TorchRec's own cannot take a variable batch, so it gets the expanded one.
            full = (
                {key: [bags[key][at] for at in inverse[key]] for key in bags} if variable else bags
            )
            weights = torch.rand(len(batch_of(bags).values()))
            batch = batch_of(
                bags, weights.clone(), inverse if variable else None, kind=tr.KeyedJaggedTensor
            )
            compare_and_backward(remote(batch).to_dict(), local(keyed(full)).to_dict())
            assert torch.equal(batch.weights_or_none(), weights)
            step(local, remote)
    check_state(local, remote)
    assert list(remote.state_dict()) == list(local.state_dict())
    assert remote(keyed({key: [[]] for key in "abc"})).values().shape == (1, 24)


@pytest.mark.parametrize("form", ["bags", "collection", "modules", "custom"])
@pytest.mark.parametrize("exclude", [None, "t1"])
def test_prefetching_a_collection(form, exclude, cluster, plain_lookups):
    local = processed(form)._embedding_bag_collection if form == "bags" else processed(form)
    remote, rng = rb.offload(copy.deepcopy(local), cluster, SGD, exclude=exclude), random.Random(0)
    for batch in rb.prefetch([random_batch(rng, weighted=True) for _ in range(5)], remote):
        compare_and_backward(remote(batch).to_dict(), local(batch).to_dict())
        step(local, remote)
    check_state(local, remote)
    assert bool(plain_lookups) == (form == "custom")


@pytest.mark.parametrize(
    ("settings", "init"),
    [
        ({}, rb.init.Uniform(-((1 / ROWS) ** 0.5), (1 / ROWS) ** 0.5)),
        ({"weight_init_min": 0.0, "weight_init_max": 1.0}, rb.init.Uniform(0, 1)),
        ({"weight_init_min": 2.0, "weight_init_max": 3.0}, rb.init.Uniform(2, 3)),
        ({"init_fn": functools.partial(nn.init.normal_, std=0.02)}, rb.init.Normal(0, 0.02)),
        ({"init_fn": lambda weight: weight.data.fill_(3)}, rb.init.Constant(3)),
        ({"init_fn": nn.init.zeros_}, rb.init.Constant(0)),
        ({"init_fn": nn.init.orthogonal_}, None),
        ({"init_fn": nn.init.trunc_normal_}, None),
        ({"init_fn": lambda weight: weight.data.normal_()[0].zero_()}, None),
        ({"init_fn": lambda weight: weight.data.normal_().mul_(2)}, None),
    ],
)
def test_a_meta_table_takes_its_configs_distribution(settings, init, cluster):
    model = tr.EmbeddingBagCollection([config("t", **settings)], device=torch.device("meta"))
    overrides = None
    if init is None:
        with pytest.raises(rb.InvalidInput, match=r"'t'.*initialiser of its own"):
            rb.offload(model, cluster)
        init = rb.init.Constant(5)
        overrides = {"t": {"init": init}}
    assert rb.offload(model, cluster, overrides=overrides).device.type == "cpu"
    assert cluster.table("t").config.init == init and len(cluster.table("t")) == 0


@pytest.mark.parametrize("form", ["collection", "modules"])
def test_what_stays_local_in_a_meta_collection_is_initialised(form, cluster):
    model = rb.offload(processed(form, torch.device("meta")), cluster, exclude="t1")
    _, table, *positions = model.parameters()
    assert 0 < table.abs().max() <= ROWS**-0.5 and all((own == 1).all() for own in positions)
    model(random_batch(random.Random(0))).values().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_marks_train_as_they_did(cluster):
    def make():
        torch.manual_seed(0)
        model = tr.EmbeddingBagCollection([config(key) for key in "abc"])
        for key, kind in zip("ab", (RowWiseAdagrad, torch.optim.Adagrad)):
            mark(kind, model.embedding_bags[key].parameters(), {"lr": 0.05, "eps": 1e-3})
        return model

    local, remote, rng = make(), rb.offload(make(), cluster, SGD), random.Random(0)
    for _ in range(3):
        batch = random_batch(rng)
        compare_and_backward(remote(batch).to_dict(), local(batch).to_dict())
        step(local)
    check_state(local, remote)


NONE, DECOUPLE = enum.Enum("WeightDecayMode", "NONE DECOUPLE")


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (torch.optim.SGD, {}, rb.optim.SGD(1e-3)),
        (torch.optim.AdamW, {"lr": 0.2}, rb.optim.Adam(0.2, weight_decay=0.01)),
        (torch.optim.Adam, {"betas": (0.5, 0.6)}, rb.optim.Adam(1e-3, (0.5, 0.6))),
        (
            markers.PartialRowWiseAdam,
            {"beta1": 0.5},
            rb.optim.PartialRowWiseAdam(betas=(0.5, 0.999)),
        ),
        (markers.LarsSGD, {"learning_rate": 0.3, "eta": 0.1}, rb.optim.LARS(0.3, eta=0.1)),
        (markers.SGD, {"gradient_clipping": True}, rb.optim.SGD(max_gradient=1)),
        (
            RowWiseAdagrad,
            {"weight_decay": 0.1, "weight_decay_mode": DECOUPLE},
            rb.optim.RowWiseAdagrad(0.01, 1e-10, 0.1, "decouple"),
        ),
        (
            RowWiseAdagrad,
            {"weight_decay": 0.1, "weight_decay_mode": NONE},
            rb.optim.RowWiseAdagrad(0.01, 1e-10),
        ),
        (RowWiseAdagrad, {"weight_decay": 0.1}, rb.optim.RowWiseAdagrad(0.01, 1e-10, 0.1, "l2")),
        (markers.SGD, {"weight_decay": 0.1, "weight_decay_mode": NONE}, rb.optim.SGD()),
        *(
            (kind, {"weight_decay": 0.1, "weight_decay_mode": mode}, own(weight_decay=0.1))
            for kind, mode, own in [
                (markers.Adam, NONE, rb.optim.Adam),
                (markers.LAMB, DECOUPLE, rb.optim.LAMB),
                (markers.LarsSGD, NONE, rb.optim.LARS),
            ]
        ),
        (torch.optim.SparseAdam, {}, rb.optim.Adam(1e-3, eps_mode="sparse_adam")),
    ],
)
def test_marks_are_translated(kind, settings, expected, cluster, caplog):
    model = tr.EmbeddingBagCollection([config("t")], device=torch.device("meta"))
    mark(kind, model.parameters(), settings)
    rb.offload(model, cluster, rb.optim.FTRL())
    assert cluster.table("t").config.optimizer == expected
    assert ("no weight_decay_mode" in caplog.text) == (settings == {"weight_decay": 0.1})


def test_half_tables_give_float_outputs(cluster):
    local = tr.EmbeddingCollection(
        [config("a", kind=tr.EmbeddingConfig, data_type=tr.DataType.FP16)]
    )
    batch = random_batch(random.Random(0))
    out = rb.offload(copy.deepcopy(local), cluster)(batch)
    assert cluster.table("a").config.dtype == torch.float16
    close(out["a"].values(), local(batch)["a"].values(), 0)


def test_wrapped_models_are_refused(cluster, tmp_path):
    from torchrec.distributed import DistributedModelParallel

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for wrapper in (nn.parallel.DistributedDataParallel, DistributedModelParallel):
            model = wrapper(nn.Sequential(tr.EmbeddingBagCollection([config("t")])))
            with pytest.raises(rb.InvalidInput, match=f"wrapped in {wrapper.__name__}"):
                rb.offload(model, cluster)
    finally:
        torch.distributed.destroy_process_group()
