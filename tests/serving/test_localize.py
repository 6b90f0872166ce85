"""`rb.localize`: the copy gives the model's outputs, wherever it is taken."""

import copy
import subprocess
import sys

import onnxruntime
import pytest
import torch
import torchrec
from torch import nn
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import rowbank as rb
from rowbank.tables.quantising import dequantise, quantise

TOLERANCES = {None: 1e-6, "fp16": 0.01, "int8": 0.06, "int4": 1.0}
SEEN, UNSEEN = torch.tensor([[-(2**63), -5, 0], [7, 2**62, 7]]), torch.tensor([[-9, 2**63 - 1, 3]])


class Towers(nn.Module):
    def __init__(self, cluster):
        super().__init__()
        self.cluster, normal = cluster, rb.init.Normal(0.5, 0.3)
        self.users = rb.Embedding(cluster, "users", 5, init=normal, padding_idx=3)
        self.tags = rb.EmbeddingBag(cluster, "tags", 6, padding_idx=0, dtype=torch.bfloat16)
        self.items = rb.EmbeddingBag(cluster, "items", 4, 50, mode="sum")
        self.head = nn.Linear(15, 2)

    def forward(self, ids):
        pooled = [self.users(ids).sum(1), self.tags(ids), self.items(ids & 31)]
        return self.head(torch.cat(pooled, 1))


def trained(cluster):
    model = Towers(cluster)
    model(SEEN).sum().backward()
    return model.eval()


def assert_is_free_of_the_shards(model):
    kinds = {type(module).__module__ for module in model.modules()}
    assert not [own for own in kinds if own.startswith("rowbank") and ".portable." not in own]
    assert all(type(own) is nn.Parameter for own in model.parameters())


def through_onnx(model, example, given, **options):
    program = torch.onnx.export(model, example, dynamo=True, verbose=False, **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {own.name: value.numpy() for own, value in zip(session.get_inputs(), given)}
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_open_and_bounded_ids(connect, cramped, dtype):
    cluster, ids = connect(cramped[:2]), torch.cat([SEEN, UNSEEN, torch.arange(600).view(-1, 3)])
    model = trained(cluster)
    model(ids[100:]).mean().backward()
    expected, local = model(ids).detach(), rb.localize(model, dtype)
    cluster.close()
    assert_is_free_of_the_shards(local)
    assert (type(local.items) is nn.EmbeddingBag) == (dtype is None) and not local.training
    torch.testing.assert_close(local(ids), expected, rtol=0, atol=TOLERANCES[dtype])
    assert dtype is None or not torch.equal(local(ids), expected)
    assert torch.equal(copy.deepcopy(local)(ids), local(ids))
    assert local.double()(ids).dtype == torch.float64


@pytest.mark.parametrize("init", [None, rb.init.Normal(1, 2), rb.init.Constant(0.3)])
def test_unseen_ids_have_their_initial_values(cluster, init):
    module = rb.Embedding(cluster, "t", 33, init=init, seed=-4)
    ids = torch.randint(-(2**63), 2**63 - 1, (2000,))
    assert torch.equal(rb.localize(module)(ids), module(ids))


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_export_and_onnx(cluster, dtype):
    local, ids = rb.localize(trained(cluster), dtype), torch.cat([SEEN, UNSEEN])
    shapes = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}]}
    exported = torch.export.export(local, (SEEN,), **shapes)
    torch.testing.assert_close(exported.module()(ids), local(ids))
    torch.testing.assert_close(through_onnx(local, (SEEN,), [ids], **shapes), local(ids))


def test_it_loads_where_rowbank_cannot_be_imported(cluster, tmp_path):
    tables = [rb.Table("words", 4, ["a", "b"], pooling="mean")]
    bags = rb.PositionWeighted(rb.EmbeddingBagCollection(cluster, tables), {"a": 3})
    model, batch = nn.ModuleList([trained(cluster).users, bags]), {"a": ([4, 5], [2, 0])}
    batch = {key: tuple(map(torch.tensor, batch["a"])) for key in "ab"}
    jagged = rb.JaggedBatch(["a", "b"], [4, 5, 4, 5], [2, 0, 2, 0])
    expected = [model[0](SEEN).detach(), bags(jagged).values().detach()]
    torch.save((rb.localize(model, "fp16"), SEEN, batch, expected), tmp_path / "model.pt")
    script = """if True:
        import sys, torch
        sys.modules.update(rowbank=None, rowbank_proto=None, rowbank_kernels=None)
        for _ in range(2):
            saved = model, ids, batch, expected = torch.load("model.pt", weights_only=False)
            found = [model[0](ids), model[1](batch).values()]
            torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)
            torch.save(saved, "model.pt")"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_huge_bounded_table_keeps_only_its_stored_rows(cluster):
    model = rb.offload(nn.Sequential(nn.EmbeddingBag(10**10, 8, device="meta")), cluster, "follow")
    ids = torch.randint(10**10, (9, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(ids[:5]).sum().backward()
    optimizer.step()
    local = rb.localize(model)
    assert local[0].table.rows.shape == (20, 8)
    torch.testing.assert_close(local(ids), model(ids))
    with pytest.raises(IndexError, match="outside the table"):
        local(torch.tensor([[10**10]]))
    with pytest.raises(ValueError, match="offsets must rise"):
        local[0](ids[0], torch.tensor([0, 3, 2]))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 8, padding_idx=1), nn.Embedding(30, 8)
        self.peaks = nn.EmbeddingBag(30, 8, mode="max")
        self.out = nn.Linear(8, 30, bias=False)
        self.out.weight = self.words.weight
        self.places.register_forward_hook(lambda module, args, out: out * 2)

    def forward(self, ids):
        return self.out((self.words(ids) + self.places(ids)).mean(1) + self.peaks(ids)) / 8


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_followed_model_with_a_tied_weight(cluster, dtype, caplog):
    model, ids = rb.offload(Tied(), cluster, "follow"), torch.randint(30, (6, 3))
    local = rb.localize(model, dtype)
    assert_is_free_of_the_shards(local)
    assert local.out.weight is local.words.weight and not local._forward_pre_hooks
    assert ("'words' is not narrowed" in caplog.text) == bool(dtype)
    torch.testing.assert_close(local(ids), model(ids), rtol=0, atol=TOLERANCES[dtype])
    if dtype is None:
        Tied().load_state_dict(local.state_dict())


class Collected(nn.Module):
    def __init__(self):
        super().__init__()

        def bags(name, weighted=False):
            mean = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
            configs = [
                torchrec.EmbeddingBagConfig(20, 4, f"{name}0", feature_names=["a", "b"]),
                torchrec.EmbeddingBagConfig(20, 8, f"{name}1", feature_names=["b"], pooling=mean),
            ]
            return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)

        by_key = {key: PositionWeightedModule(4) for key in "ab"}
        joint = PositionWeightedModuleCollection({"a": 4, "b": 4})
        self.pooled = nn.ModuleList([bags("plain"), bags("weighted", True)])
        for name, processors in (("keyed", by_key), ("joint", joint)):
            self.pooled.append(FeatureProcessedEmbeddingBagCollection(bags(name, True), processors))
        config = torchrec.EmbeddingConfig(20, 4, "sequence", feature_names=["a"])
        self.rows = torchrec.EmbeddingCollection([config])
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, values, lengths, weights, **variable):
        batch = torchrec.KeyedJaggedTensor(["a", "b"], values, weights, lengths, **variable)
        pooled = torch.cat([own(batch).values() for own in self.pooled], 1)
        return pooled + self.rows(batch)["a"].values().sum()


def jagged(*lengths):
    return torch.randint(20, (sum(lengths),)), torch.tensor(lengths), torch.rand(sum(lengths))


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("optimizer", [rb.optim.SGD(), "follow"], ids=["in backward", "followed"])
def test_torchrecs_collections(cluster, optimizer, dtype):
    plain, batch = Collected(), jagged(2, 0, 3, 1, 4, 0)
    model = rb.offload(copy.deepcopy(plain), cluster, optimizer, exclude="plain0")
    local, tolerance = rb.localize(model, dtype), {"rtol": 0, "atol": TOLERANCES[dtype]}
    assert_is_free_of_the_shards(local)
    torch.testing.assert_close(local(*batch), plain(*batch), **tolerance)
    assert (type(local.pooled[3]) is FeatureProcessedEmbeddingBagCollection) == (dtype is None)
    if dtype:  # TorchRec's own feature processors take no variable batch.
        inverse = (["a", "b"], torch.tensor([[1, 1, 0, 1, 0], [3, 0, 2, 2, 1]]))
        variable = {"stride_per_key_per_rank": [[2], [4]], "inverse_indices": inverse}
        torch.testing.assert_close(
            local(*batch, **variable), model(*batch, **variable), **tolerance
        )


def test_collections_pass_export_and_onnx(cluster):
    local = rb.localize(rb.offload(Collected(), cluster, rb.optim.SGD()), "fp16")
    example, batch, size = jagged(2, 0, 3, 1, 4, 0), jagged(0, 1, 1, 3, 0, 2), torch.export.Dim("n")
    shapes = {"dynamic_shapes": [{0: size}, None, {0: size}]}
    found = torch.export.export(local, example, **shapes).module()(*batch)
    torch.testing.assert_close(found, local(*batch))
    torch.testing.assert_close(through_onnx(local, example, batch, **shapes), local(*batch))


@pytest.mark.parametrize(("packing", "name"), [("int8", "byte"), ("int4", "4bit")])
def test_quantised_rows_are_torchs_and_fbgemms(packing, name):
    rows = torch.randn(500, 24) * torch.logspace(-4, 2, 500)[:, None]
    rows[0], rows[1] = 0, 3
    ours, fbgemm = quantise("t", range(500), rows, packing), torch.ops.fbgemm
    assert torch.equal(ours, getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(rows))
    if packing == "int8":
        assert torch.equal(ours, fbgemm.FloatToFused8BitRowwiseQuantized(rows))
    else:
        assert torch.equal(ours, fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 4))
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{name}_unpack")(ours)
    torch.testing.assert_close(dequantise(ours, 24, packing), theirs)


def test_nothing_that_a_program_added_is_lost(cluster):
    class Doubled(rb.Embedding):
        def forward(self, input):
            return 2 * super().forward(input)

    with pytest.raises(rb.InvalidInput, match="Doubled: its copy would lack its own forward"):
        rb.localize(Doubled(cluster, "doubled", 2))
    bag, ids, weights = (
        rb.EmbeddingBag(cluster, "t", 2, 9),
        torch.randint(9, (4, 3)),
        torch.rand(4, 3),
    )
    bag.register_buffer("shift", torch.ones(2))
    bag.head, bag.words, bag.handle = nn.Linear(2, 2), ["a"], cluster.table("t")
    bag.register_forward_hook(lambda module, args, out: module.head(out) + module.shift)
    local = rb.localize(bag)
    torch.testing.assert_close(local(ids, None, weights), bag(ids, None, weights))
    assert (local.words, local.handle) == (["a"], None)


def test_bad_input(cluster):
    module = rb.Embedding(cluster, "t", 2)
    cluster.table("t").write([5], [[1e6, 0]])
    for arguments, message in [
        ((cluster,), "takes an nn.Module"),
        ((module, "int2"), "dtype must be"),
        ((module, "fp16"), "id 5 of table 't'"),
    ]:
        with pytest.raises(rb.InvalidInput, match=message):
            rb.localize(*arguments)
