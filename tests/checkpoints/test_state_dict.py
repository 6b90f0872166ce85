"""Lazy views in `state_dict`, against the torch and TorchRec modules that they stand in for."""

import copy
import io

import numpy as np
import pytest
import torch
from safetensors.torch import save
from torch import nn

import rowbank as rb
from rowbank.parameters import table
from rowbank.sharding import ColumnWise
from tests.checkpoints.support import assert_same, batch, everything, make_bags, train

pytestmark = pytest.mark.usefixtures("small_parts")

ADAM = rb.optim.Adam(lr=0.05, eps=1e-3)


def model_of(embedding):
    return nn.Sequential(embedding, nn.Linear(6, 2), nn.BatchNorm1d(2))


def remote(cluster, name="words", rows=50, **settings):
    return rb.Embedding(cluster, name, 6, rows, **{"optimizer": ADAM} | settings)


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def steps(module, numbers):
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        ids = torch.randint(50, (9,), generator=generator)
        module(ids).backward(torch.randn(9, 6, generator=generator))


@pytest.fixture
def pair(cluster):
    """A remote table, and a plain tensor with the same values."""
    module, values = remote(cluster), torch.randn(50, 6)
    module.weight.data.copy_(values)
    return module, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_move_both_ways_with_torch(cluster, dtype):
    ours = model_of(remote(cluster, dtype=dtype))
    first, second = (model_of(nn.Embedding(50, 6, dtype=dtype)) for _ in range(2))
    assert list(ours.state_dict()) == list(first.state_dict())
    ours.load_state_dict(first.state_dict())
    assert_same(ours[0](torch.arange(50)), first[0].weight)
    second.load_state_dict(ours.state_dict())
    assert_same(second.state_dict(), first.state_dict())
    for stored in (through_file(ours.state_dict()), copy.deepcopy(ours.state_dict())):
        assert type(stored["0.weight"]) is torch.Tensor
        assert_same(stored, first.state_dict())
    twin = model_of(remote(cluster, "twin", dtype=dtype, sharding=ColumnWise()))
    twin.load_state_dict(ours.state_dict())
    assert_same(twin.state_dict(), first.state_dict())


def test_weights_move_both_ways_with_torchrec(cluster):
    torchrec = pytest.importorskip("torchrec")
    shapes = [{"name": name, "num_embeddings": 7, "embedding_dim": 4} for name in "ab"]
    for kind, config, inner in [
        ("EmbeddingBagCollection", torchrec.EmbeddingBagConfig, "embedding_bags"),
        ("EmbeddingCollection", torchrec.EmbeddingConfig, "embeddings"),
    ]:
        first, second = (getattr(torchrec, kind)([config(**s) for s in shapes]) for _ in range(2))
        ours = getattr(rb, kind)(cluster, [rb.Table(**shape) for shape in shapes])
        ours.load_state_dict(first.state_dict())
        second.load_state_dict(ours.state_dict())
        assert_same(second.state_dict(), first.state_dict())
        bag = getattr(ours, inner)["b"]
        assert_same(bag.weight.full_tensor(), getattr(first, inner)["b"].weight)
        assert (bag.num_embeddings, bag.embedding_dim) == (7, 4) and not hasattr(ours, "weight")


def test_describing_a_view_fetches_nothing(cluster):
    model = model_of(remote(cluster, rows=10**12, dtype=torch.float16))
    calls = [link.calls for link in cluster._connection.links]
    state = model.state_dict()
    view = state["0.weight"]
    assert (view.shape, view.ndim, view.dtype) == ((10**12, 6), 2, torch.float16)
    assert (len(view), view.size(1), view.numel(), view.device.type) == (10**12, 6, 6e12, "cpu")
    assert "table 'words': 1000000000000 x 6" in f"{view}" and "words" in f"{state} {model}"
    assert view.detach().data.shape == model[0].weight.shape and not view.requires_grad
    model.load_state_dict(state)
    assert [link.calls for link in cluster._connection.links] == calls
    assert view[-3:].shape == (3, 6)
    with pytest.raises(rb.Error, match=r"1.*GiB.*cluster\.save"):
        through_file(state)


INDICES = [
    *(3, -1, np.int64(4), torch.tensor(5), slice(2, 9), slice(-7, None, 3), slice(0), slice(None)),
    *([4, 1, -2], torch.tensor([[7, 2], [9, 0]]), np.array([3, 8]), torch.arange(50) % 3 == 0),
    *((slice(4), 2), (3, 2), ([1, 5], [0, 2]), (..., 1), None, [], (slice(None), slice(1, 3))),
]


def test_indexing_reads_and_writes_as_a_tensor_does(pair):
    module, values = pair
    view = module.state_dict()["weight"]
    for index in INDICES:
        assert_same(view[index], values[index])
        view[index] = values[index] = torch.randn_like(values[index])
        assert_same(view.full_tensor(), values)
    assert_same(view[[4, 4]], values[[4, 4]])
    assert type(through_file(view[2:4])) is torch.Tensor and "tensor(" in repr(view[2:4])
    with pytest.raises(rb.InvalidInput, match="id 50 is outside"):
        view[50]


def test_changes_in_place_reach_the_table(pair):
    module, values = pair
    other = torch.randn(50, 6)

    def add(w):
        w[4] += 1

    for change in [
        lambda w: w.data.copy_(other),
        lambda w: w[3:9].copy_(other[:6]),
        lambda w: w.data[2].zero_(),
        lambda w: w[5:9][1].fill_(7),
        lambda w: w[[1, 2]].zero_(),  # A copy in torch too.
        lambda w: w.mul_(2).add_(1),
        lambda w: w.T[0].fill_(3),
        lambda w: w.split(20)[1].neg_(),
        lambda w: torch.mul(other, 2, out=w),
        lambda w: nn.init.normal_(w, generator=torch.Generator().manual_seed(1)),
        lambda w: setattr(w, "data", other.clone()),
        add,
        lambda w: w.copy_(other[0].double()),
    ]:
        with torch.no_grad():
            change(module.weight), change(values)
        assert_same(module.weight.full_tensor(), values)
    nn.init.constant_(module.weight, 2)
    assert (module.weight.full_tensor() == 2).all()
    with torch.inference_mode():
        module.weight.add_(1), module.weight[0].add_(1)
    assert module.weight.full_tensor()[:2, 0].tolist() == [4, 3]
    nn.init.zeros_(module.weight)
    assert not module.weight.full_tensor().any()


def test_the_weight_takes_part_in_any_operation(pair):
    module, values = pair
    x = torch.randn(3, 6, requires_grad=True)
    for operation in [
        lambda w: x @ w.T,
        lambda w: nn.functional.linear(x, w),
        lambda w: torch.cat([x, w]),
        lambda w: w.norm(),
        lambda w: 2 * w,
    ]:
        assert operation(module.weight).requires_grad
        assert_same(operation(module.weight.detach()), operation(values))
        with torch.no_grad():
            assert_same(operation(module.weight), operation(values))
    assert torch.equal(module.weight[2:5], values[2:5])
    assert (module.weight.detach().cpu().numpy() == values.numpy()).all()
    assert (np.asarray(module.weight.data) == values.numpy()).all()
    assert save(module.state_dict()) == save({"weight": values})
    for misuse in [
        lambda: setattr(module.weight.detach(), "requires_grad", True),
        lambda: nn.Parameter(module.weight),
    ]:
        with pytest.raises(rb.InvalidInput):
            misuse()


def test_bad_weights_change_nothing(pair, connect, roomy):
    module, values = pair
    for state, message in [
        ({}, "Missing key"),
        ({"weight": values[1:]}, "size mismatch for weight"),
        ({"weight": values.numpy()}, "expected torch.Tensor"),
        ({"weight": values, "other": values}, 'Unexpected key.*"other"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
    poisoned = torch.zeros(50, 6)
    poisoned[49, 0] = torch.nan
    for wrong, kind, message in [
        (poisoned, rb.InvalidInput, "id 49"),
        (values[1:], RuntimeError, "must match the existing size"),
        (values.to("meta"), RuntimeError, "meta tensor"),
    ]:
        with pytest.raises(kind, match=message):
            module.weight.data.copy_(wrong)
    with pytest.raises(RuntimeError, match="connection is read-only"):
        remote(connect(roomy[:2], read_only=True)).load_state_dict({"weight": values * 2})
    assert_same(module.weight.full_tensor(), values)


def test_open_ids_have_no_dense_form(cluster):
    module = remote(cluster, rows=None)
    state = module.state_dict()
    assert "open ids x 6" in repr(state) and state["weight"].ndim == 2
    module.load_state_dict(state)
    state["weight"][[-5, 2**62]] = torch.ones(2, 6)
    assert_same(state["weight"][-5], cluster.table("words").read(2**62))
    for attempt in [
        lambda: state["weight"].full_tensor(),
        lambda: state["weight"] + 1,
        lambda: through_file(state),
        lambda: through_file(rb.optim.SparseOptimizer(module).state_dict()),
    ]:
        with pytest.raises(rb.InvalidInput, match=r"open ids.*cluster\.save"):
            attempt()
    for model, given in [(nn.Embedding(5, 6), state), (module, {"weight": torch.ones(5, 6)})]:
        with pytest.raises(RuntimeError, match="size mismatch"):
            model.load_state_dict(given)


@pytest.mark.parametrize("name", ["SGD", "RowWiseAdagrad", "Adam", "PartialRowWiseAdam"])
@pytest.mark.parametrize("order", [1, -1])
def test_torch_save_resumes_a_model_and_its_optimizer(cluster, elsewhere, cramped, name, order):
    def build(cluster, lr):
        module = remote(cluster, optimizer=getattr(rb.optim, name)(lr=lr), sharding=ColumnWise(2))
        return module, rb.optim.SparseOptimizer(module)

    first = build(cluster, 0.1)
    steps(first[0], range(4))
    first[1].param_groups[0]["lr"] = 0.03
    stored = through_file([part.state_dict() for part in first])
    second = build(elsewhere(cramped[:3]), 0.5)
    steps(second[0], range(20, 22 + 4 * (order < 0)))  # Fewer steps than were saved, or more.
    for part, state in list(zip(second, stored))[::order]:
        part.load_state_dict(state)
    for module, optimizer in (first, second):
        steps(module, range(4, 6))
        optimizer.param_groups[0]["lr"] /= 2
        steps(module, range(6, 8))
    assert_same(second[0].state_dict(), first[0].state_dict())
    assert_same(second[1].state_dict()["state"], first[1].state_dict()["state"])


def test_optimizer_state_is_torchs_and_can_be_edited(cluster, monkeypatch):
    module = remote(cluster, optimizer=rb.optim.Adagrad(lr=0.1))
    local = nn.Embedding(50, 6)
    ours, theirs = rb.optim.SparseOptimizer(module), torch.optim.Adagrad(local.parameters())
    steps(module, [0]), steps(local, [0]), theirs.step()
    state, weights = ours.state_dict()["state"][0], module.weight.full_tensor()
    torch.testing.assert_close(state, theirs.state_dict()["state"][0], check_dtype=False)
    expected = state["sum"].full_tensor()
    assert_same(state["sum"][[40, 3]], expected[[40, 3]])
    state["sum"][7] = expected[7] = 5
    assert_same(state["sum"].full_tensor(), expected)
    assert_same(module.weight.full_tensor(), weights)
    monkeypatch.setattr(table, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(rb.Error, match=r"table 'words'.*cluster\.save"):
        through_file(ours.state_dict())


def test_a_wrong_optimizer_state_changes_nothing(cluster, tmp_path):
    module = remote(cluster)
    optimizer = rb.optim.SparseOptimizer(module)
    steps(module, [0])
    good = through_file(optimizer.state_dict())
    steps(module, [1])
    before = everything(cluster, tmp_path)
    for edit, message in [
        (lambda s, g: g.pop("name"), "not the state_dict of a SparseOptimizer"),
        (lambda s, g: g.update(name="other"), r"of tables \['other'\]"),
        (lambda s, g: g.update(optimizer="LAMB"), "is for LAMB"),
        (lambda s, g: g.update(lr=-1), "lr"),
        (lambda s, g: s.pop("exp_avg"), "must have"),
        (lambda s, g: s.update(step=-1), "step"),
        (lambda s, g: s.update(exp_avg=torch.ones(5, 6)), "shape"),
        (lambda s, g: s["exp_avg"].fill_(torch.nan), "NaN"),
    ]:
        state = copy.deepcopy(good)
        edit(state["state"][0], state["param_groups"][0])
        with pytest.raises(rb.InvalidInput, match=message):
            optimizer.load_state_dict(state)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(everything(cluster, tmp_path), before)


def test_dense_state_covers_everything_but_the_tables(cluster, elsewhere, roomy, tmp_path):
    def build(cluster):
        whole = {"sharding": rb.sharding.TableWise()}  # So that sums keep their order.
        bags = make_bags(cluster, items=whole, users=whole)
        model = nn.ModuleDict({"bags": bags, "head": model_of(nn.Embedding(3, 6))})
        return model, rb.optim.SparseOptimizer(model)

    model, optimizer = build(cluster)
    train(model.bags, range(3))
    model.head(torch.arange(3))
    optimizer.param_groups[1]["lr"] = 0.007
    dense = rb.dense_state_dict(model)
    assert list(dense) == [f"head.{key}" for key in model.head.state_dict()]
    cluster.save(tmp_path, extra={"dense": dense, "sparse": rb.dense_state_dict(optimizer)})

    other = elsewhere(roomy[:1])
    twin, twin_optimizer = build(other)
    extra = other.load(tmp_path)
    rb.load_dense_state_dict(twin, extra["dense"])
    rb.load_dense_state_dict(twin_optimizer, extra["sparse"])
    assert_same(twin.head.state_dict(), model.head.state_dict())
    train(model.bags, [3]), train(twin.bags, [3])
    assert_same(twin.bags(batch(3)[0]).values(), model.bags(batch(3)[0]).values())
    del dense["head.1.bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*head\.1\.bias"):
        rb.load_dense_state_dict(twin, dense)
    assert rb.load_dense_state_dict(twin, dense, strict=False).missing_keys == ["head.1.bias"]
