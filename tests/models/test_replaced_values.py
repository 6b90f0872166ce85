"""Other values take the place of a table's, and whatever held the old ones keeps them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import rowbank as rb
from tests.models.modes import IDS, Twins, every_mode, local, rows
from tests.models.plain import close


@every_mode
def test_averaged_weights_are_swapped_in_and_out(mode, cluster):
    pair, average = Twins(cluster, mode), torch.randn(12, 3)
    for each in pair:
        weight = each[0].weight
        backup, row = weight.data, weight.data[4]
        weight.data = average.clone()
        row.add_(1)
        close(each[0](IDS), average[IDS])
        weight.data = backup
    pair.train()


@every_mode
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_outlives_an_assignment(mode, assign, cluster):
    pair = Twins(cluster, mode)
    for each in pair:
        state = each.state_dict()
        each[0].weight = nn.Parameter(torch.ones(12, 3))
        each.load_state_dict(state, assign=assign)
    pair.train()


def test_a_view_whose_values_were_not_kept_is_refused(cluster):
    weight = rb.offload(nn.Embedding(10**10, 3, device="meta"), cluster).weight
    view = weight.data[:3]
    weight.data = torch.full_like(weight, 2)
    assert (weight[10**9] == 2).all() and len(cluster.table("embedding")) == 0
    with pytest.raises(rb.InvalidInput, match="since this view"):
        view.sum()


@every_mode
def test_set_and_a_parametrization_reach_the_table(mode, cluster):
    pair, values = Twins(cluster, mode), torch.randn(12, 3)
    for each in pair:
        with torch.no_grad():
            each[0].weight.set_(values.clone())
        parametrize.register_parametrization(each[0], "weight", nn.Tanh())
    pair.train()
    for each in pair:
        parametrize.remove_parametrizations(each[0], "weight")
    pair.train()


def test_assigned_values_bring_their_type(cluster):
    pair = Twins(cluster)
    for each in pair:
        each[0].weight.data = each[0].weight.data.bfloat16()
    assert pair.model[0](IDS).dtype == torch.bfloat16 and rows(pair.model).equal(rows(pair.plain))


def test_a_view_is_not_reshaped_in_place(cluster):
    model = rb.offload(local(), cluster)
    view, before = model[0].weight.data[2:4], rows(model)
    for attempt in (view.t_, lambda: view.unsqueeze_(0), lambda: view.resize_(3, 2)):
        with pytest.raises(rb.InvalidInput, match="clone"):
            attempt()
    assert rows(model).equal(before)
