"""Slices touch only their rows, so that torch.distributed.checkpoint can save and load tables."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import rowbank as rb
from rowbank.parameters import tensors
from tests.models.modes import IDS, MODES, Twins, every_mode, local
from tests.models.plain import close

ROWS = 10**10  # To fetch them all would be refused.
START = ROWS // 2


@every_mode
@pytest.mark.parametrize(
    "cut",
    [
        lambda w: w[START : START + 4],
        lambda w: w.narrow(0, START, 4),
        lambda w: torch.narrow(w, 0, START - 2, 10)[2:6],
        lambda w: w.split([START, 4, START - 4])[1],
        lambda w: w.chunk(2)[1][:4],
        lambda w: torch.split(w, START)[1].narrow(0, 0, 4),
    ],
)
def test_a_slice_of_a_huge_table(mode, cut, cluster):
    model = nn.Sequential(nn.Embedding(ROWS, 3, device="meta"))
    weight, values = rb.offload(model, cluster, **MODES[mode])[0].weight, torch.randn(4, 3)
    cut(weight.detach()).copy_(values)
    assert cluster.table("0").read(torch.arange(START, START + 4)).equal(values)
    assert len(cluster.table("0")) == 4
    cut(weight).square().sum().backward()
    torch.optim.SGD([weight], 0.5).step()
    if mode == "stepped":
        rb.optim.SparseOptimizer(model).step()
    assert not cut(weight).any() and len(cluster.table("0")) == 4


def test_optimizer_state_takes_no_memory_wherever_it_is_moved(cluster):
    model = rb.offload(nn.Sequential(nn.Embedding(ROWS, 3, device="meta")), cluster)
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.25)
    for expected in (0.25, 1.25):
        state = optimizer.state_dict()
        assert state["state"][0]["sum"].to("meta").shape == (ROWS, 3)
        state["state"][0]["sum"] = state["state"][0]["sum"].double().to("cpu", copy=True)
        optimizer.load_state_dict(state)
        assert (optimizer.state[model[0].weight]["sum"][7] == expected).all()
        model(IDS).sum().backward()
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, functools.partial(torch.optim.Adagrad, lr_decay=0.3)]
)
@pytest.mark.parametrize("piece", [15, 36])  # Five rows, or all.
def test_a_distributed_checkpoint_resumes_a_model_and_its_optimizer(
    piece, kind, steps, cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(tensors, "_CHECKPOINT_VALUES", piece)

    def train(model, optimizer, count):
        for _ in range(count):
            model(torch.arange(12)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    pair = Twins(cluster)
    for name, each in zip(("plain", "ours"), pair):
        optimizer = kind(each.parameters(), 0.1)
        train(each, optimizer, steps)
        dcp.save(state_of(each, optimizer), checkpoint_id=tmp_path / name)
        train(each, optimizer, 2)
    pair.check()
    for name, is_remote in [("ours", True), ("ours", False), ("plain", True)]:
        model = rb.offload(local(), cluster, if_exists="reset") if is_remote else local()
        optimizer = kind(model.parameters(), 0.5)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=tmp_path / name)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, optimizer, 2)
        close([p.detach().clone() for p in model.parameters()], list(pair.plain.parameters()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [0, 1])
def test_a_background_save_has_the_values_of_its_start(steps, cluster, tmp_path):
    pair, states = Twins(cluster), []
    for each in pair:
        optimizer = torch.optim.Adagrad(each.parameters(), initial_accumulator_value=0.5)
        for _ in range(steps):
            each(torch.arange(12)).sum().backward()
            optimizer.step()
        states.append(
            {"weight": each[0].weight.data, "sum": optimizer.state[each[0].weight]["sum"]}
        )
    saving = dcp.async_save(states[1], checkpoint_id=tmp_path)
    pair.model[0].weight.data.add_(1)
    saving.result()
    dcp.load(back := {name: torch.empty(12, 3) for name in states[0]}, checkpoint_id=tmp_path)
    close(back, states[0])


@pytest.mark.filterwarnings("ignore")
@every_mode
def test_a_distributed_checkpoint_loads_a_first_state_straight_into_the_shards(
    mode, cluster, tmp_path, monkeypatch
):
    pair = Twins(cluster, mode)
    saved, fresh = (torch.optim.Adagrad(each.parameters(), 0.5) for each in pair)
    pair.plain(IDS).sum().backward()
    saved.step()
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    monkeypatch.setattr(tensors, "_CHECKPOINT_VALUES", 15)
    monkeypatch.setattr(tensors, "MAX_WHOLE_BYTES", 100)
    state = {"state": {str(at): own for at, own in fresh.state_dict()["state"].items()}}
    dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
    if mode == "followed":
        stored = tensors.state_views(pair.model[0].weight._table)["sum"]
        close(stored.clone(), saved.state[pair.plain[0].weight]["sum"])


def test_row_wise_state_has_torchrecs_shape(cluster):
    kind = pytest.importorskip("torchrec.optim.rowwise_adagrad").RowWiseAdagrad
    states = []
    for each in Twins(cluster):
        optimizer = kind([each[0].weight])
        each(IDS).sum().backward()
        optimizer.step()
        states.append(optimizer.state[each[0].weight]["sum"].clone())
    close(*states)
