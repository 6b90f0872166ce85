"""A model starts from the weights that it was given, and its two halves from one step."""

import copy

import pytest
import torch
from torch import nn

import rowbank as rb
from tests.models.modes import IDS, MODES, Twins, every_mode, local, rows
from tests.models.plain import close


def test_the_default_follows_the_programs_optimizer(cluster):
    pair = Twins(cluster)
    optimizers = [torch.optim.Adagrad(each.parameters(), 0.3) for each in pair]
    for each, optimizer in zip(pair, optimizers):
        each(IDS).square().sum().backward()
        assert cluster.table("0").step == 0
        optimizer.step()
    pair.check()


@every_mode
@pytest.mark.parametrize("is_trained", [False, True])
def test_other_stored_rows_are_neither_used_nor_deleted(mode, is_trained, cluster):
    first = Twins(cluster, mode)
    if is_trained:
        first.train()
    model = rb.offload(local(), cluster, **MODES[mode])
    for use in (lambda: model(IDS), lambda: rows(model), lambda: rb.localize(model)):
        with pytest.raises(rb.InvalidInput, match=r'checkpoint.*"attach".*"reset"'):
            use()
    close(cluster.table("0").read(torch.arange(12)), rows(first.plain))


@every_mode
@pytest.mark.parametrize("way", ["attach", "reset", "state_dict", "checkpoint"])
def test_each_way_to_say_which_rows_are_wanted(mode, way, cluster, tmp_path):
    first = Twins(cluster, mode)
    first.train()
    cluster.save(tmp_path)
    saved = rows(first.plain)
    first.train()
    second = Twins(cluster, mode, if_exists=way if way in ("attach", "reset") else None)
    if way == "state_dict":
        second.model.load_state_dict(second.plain.state_dict())
    elif way == "checkpoint":
        cluster.load(tmp_path)
        second.plain[0].weight.data.copy_(saved)
    elif way == "attach":
        second.plain[0].weight.data.copy_(rows(first.plain))
    second.train()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_table_that_is_just_as_given_is_used(device, cluster):
    first = nn.Sequential(nn.Embedding(12, 3, device=device))
    second = copy.deepcopy(first)
    expected = rows(rb.offload(first, cluster))
    assert rows(rb.offload(second, cluster)).equal(expected)
    with pytest.raises(rb.InvalidInput, match="another model"):
        first(IDS)


@every_mode
@pytest.mark.parametrize("way", [None, "allow", "load"])
def test_a_dense_state_needs_the_tables_of_its_step(mode, way, cluster, tmp_path):
    pair = Twins(cluster, mode)
    pair.train()
    cluster.save(tmp_path, extra=rb.dense_state_dict(pair.model))
    then = copy.deepcopy(pair.plain.state_dict())
    pair.train()
    dense = rb.read_extra(tmp_path)
    rb.load_dense_state_dict(pair.model, dense, allow_other_steps=way == "allow")
    pair.plain.load_state_dict(then if way == "load" else dense, strict=False)
    if way is None:
        with pytest.raises(rb.InvalidInput, match=r"step 1.*step 2.*allow_other_steps"):
            pair.train()
        assert cluster.table("0").step == 2
        return
    if way == "load":
        cluster.load(tmp_path)
    pair.train(), pair.train()


@pytest.mark.parametrize(
    ("fill", "mean", "spread"),
    [
        (lambda w: nn.init.normal_(w, 1, 0.02), 1, 0.02),
        (lambda w: nn.init.uniform_(w, -3, 0), -1.5, 3 / 12**0.5),
        (lambda w: w.data.normal_(std=0.5), 0, 0.5),
        (lambda w: nn.init.xavier_uniform_(w), 0, (2 / 10**10) ** 0.5),
        (lambda w: nn.init.constant_(w, 7), 7, 0),
        (nn.init.zeros_, 0, 0),
    ],
)
def test_a_fill_sets_the_initialiser_of_a_table_of_any_size(fill, mean, spread, cluster):
    model = rb.offload(nn.Sequential(nn.Embedding(10**10, 32, device="meta")), cluster)
    fill(model[0].weight)
    out = model(torch.arange(0, 10**10, 10**7)).detach()
    assert abs(out.mean() - mean) <= spread / 20 and abs(out.std() - spread) <= spread / 20
    assert len(cluster.table("0")) == 0


def test_a_models_own_state_dict_does_not_ask_for_the_stored_rows(cluster):
    Twins(cluster).train()
    model = rb.offload(local(), cluster)
    model.load_state_dict(model.state_dict() | {"1.bias": torch.ones(1)})
    with pytest.raises(rb.InvalidInput, match="other rows"):
        model(IDS)


@pytest.mark.parametrize("way", ["torch", "newer optimizer", "saved again"])
def test_an_old_dense_state_is_noticed_however_it_is_restored(way, cluster):
    pair = Twins(cluster)
    model, old = pair.model, copy.deepcopy(rb.dense_state_dict(pair.model))
    pair.train()
    newer = rb.dense_state_dict(optimizer := torch.optim.SGD(model.parameters()))
    model.load_state_dict(old, strict=False)
    if way == "newer optimizer":
        rb.load_dense_state_dict(optimizer, newer)
    elif way == "saved again":
        rb.load_dense_state_dict(model, rb.dense_state_dict(model))
    with pytest.raises(rb.InvalidInput, match="allow_other_steps"):
        pair.train()


def test_a_parent_module_has_the_last_word_on_a_meta_tables_distribution(cluster):
    class Model(nn.Sequential):
        def _init_weights(self, module):
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight)
            elif module is self:
                module[0].weight.data.fill_(3)
                nn.init.zeros_(module[1].weight)

    model = rb.offload(Model(nn.Embedding(12, 3, device="meta"), nn.Linear(3, 1)), cluster)
    assert (rows(model) == 3).all() and model[1].weight.any()
