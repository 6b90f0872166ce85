"""A followed table takes the steps that the user's optimizer would, and keeps its state."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward

import rowbank as rb
from tests.follow.twins import (
    ROWS,
    Model,
    assert_close,
    assert_twins,
    batch,
    follow,
    train,
    weights,
)

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.5),
    "decay": lambda p: optim.SGD(p, 0.1, weight_decay=0.1, maximize=True),
    "momentum": lambda p: optim.SGD(p, 0.5, momentum=0.9, dampening=0.2, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.5, momentum=0.9, nesterov=True, foreach=True),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, 0.1, 0.01, initial_accumulator_value=0.3),
    "adam": lambda p: optim.Adam(p, 0.01, (0.8, 0.9), eps=1e-5, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, torch.tensor(0.01), eps=1e-5, fused=True),
    "amsgrad": lambda p: optim.AdamW(p, 0.01, (0.5, 0.5), eps=1e-5, amsgrad=True),
    "rmsprop": lambda p: optim.RMSprop(p, 0.001, eps=1e-5),
    "rmsprop momentum": lambda p: optim.RMSprop(p, 0.001, eps=1e-5, momentum=0.5),
    "rmsprop centered": lambda p: optim.RMSprop(p, 0.001, eps=1e-5, momentum=0.5, centered=True),
}


def tables_of(model):
    return [model.users.weight, model.items.weight]


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_trains_and_resumes_from_its_own_checkpoint(cluster, connect, cramped, name):
    plain = Model()
    ours = follow(copy.deepcopy(plain), cluster)
    theirs, optimizer = (OPTIMIZERS[name](model.parameters()) for model in (plain, ours))
    train(plain, theirs)
    train(ours, optimizer)
    saved = reloaded([ours.state_dict(), optimizer.state_dict()])
    assert_close(saved[0], plain.state_dict())
    for index, state in theirs.state_dict()["state"].items():
        assert_close({key: saved[1]["state"][index][key] for key in state}, state)

    other = connect(cramped[2:], namespace=f"{cluster.namespace}-resumed")
    resumed = follow(Model(), other)
    optimizer = OPTIMIZERS[name](resumed.parameters())
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(plain, theirs, range(4, 7))
    train(resumed, optimizer, range(4, 7))
    assert_close(weights(resumed), weights(plain))
    assert other.stats()["tables"]["users"]["cold_rows"]


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_optimizers_of_sparse_gradients(cluster, kind):
    settings = {} if kind is optim.SGD else {"eps": 1e-5}
    program = lambda model: train(model, kind(tables_of(model), 0.1, **settings))  # noqa: E731
    assert_twins(cluster, program, Model(sparse=True))


def test_groups_schedules_and_a_second_optimizer_are_followed(cluster):
    def program(model):
        groups = [{"params": [model.users.weight], "lr": 0.3}, {"params": model.head.parameters()}]
        optimizer = optim.SGD(groups, 0.1, momentum=0.5)
        optimizer.add_param_group({"params": [model.items.weight], "nesterov": True})
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.5, 0.1, 0.2], total_steps=5)
        for step in range(4):
            train(model, optimizer, [step])
            schedule.step()
        train(model, optim.SGD(model.parameters(), 0.1, momentum=0.5))  # It starts from nothing.
        train(model, optim.Adagrad(model.parameters(), 0.1, eps=1e-5))

    assert_twins(cluster, program)


def test_a_closure_is_run_once_and_its_loss_returned(cluster):
    def program(model):
        optimizer, losses = optim.SGD(model.parameters(), 0.5), []

        def closure():
            optimizer.zero_grad()
            losses.append(model(batch(len(losses))))
            losses[-1].backward()
            return losses[-1]

        return [optimizer.step(closure), optimizer.step(closure=closure), len(losses)]

    assert_twins(cluster, program)


def test_an_optimizer_built_before_offloading_drives_the_table(cluster):
    plain = Model()
    ours = copy.deepcopy(plain)
    theirs, optimizer = (optim.Adam(m.parameters(), 0.01, eps=1e-5) for m in (plain, ours))
    train(plain, theirs, range(5))
    train(ours, optimizer, range(2))
    train(follow(ours, cluster), optimizer, range(2, 5))
    assert_close(weights(ours), weights(plain))


class OwnStep(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [optim.Adadelta, optim.NAdam, OwnStep])
def test_any_other_optimizer_is_refused_by_name_before_anything_moves(cluster, kind):
    model = follow(Model(), cluster)
    before = weights(model)
    with pytest.raises(rb.Error, match=f"'users' cannot follow {kind.__name__}"):
        train(model, kind(model.parameters()))
    assert_close(weights(model), before)


def test_two_optimizers_with_state_cannot_take_turns_on_a_table(cluster):
    model = follow(Model(), cluster)
    first, second = optim.Adam(model.parameters()), optim.Adam(model.parameters())
    train(model, first, [0])
    train(model, second, [0])
    with pytest.raises(rb.Error, match="another optimizer has stepped table 'users'"):
        train(model, first, [0])


def test_a_table_marked_for_backward_steps_there(cluster):
    def program(model):
        _apply_optimizer_in_backward(optim.SGD, tables_of(model), {"lr": 0.5})
        train(model, optim.SGD(model.head.parameters(), 0.1))

    assert_twins(cluster, program)


def test_a_model_of_only_a_table_trains(cluster):
    def program(model):
        optimizer = optim.Adagrad(model.parameters(), 0.1, eps=1e-5)
        for step in range(3):
            model(batch(step)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_twins(cluster, program, nn.Sequential(nn.Embedding(ROWS, 4, padding_idx=-2)))


def test_cluster_save_and_the_dense_state_resume_a_table_with_open_ids(cluster, tmp_path):
    def build():
        overrides = {"*": {"num_embeddings": None}}
        model = follow(Model(), cluster, overrides=overrides, if_exists="reset")
        return model, optim.Adam(model.parameters(), 0.01)

    far = batch(9) << 40
    model, optimizer = build()

    def step():
        optimizer.zero_grad()
        model(far).backward()
        optimizer.step()
        return model(far).item()

    step()
    dense = reloaded([rb.dense_state_dict(model), rb.dense_state_dict(optimizer)])
    assert set(dense[0]) == {"head.weight", "head.bias"} and set(dense[1]["state"]) == {2, 3}
    cluster.save(tmp_path)
    wanted = [step(), step()]
    model, optimizer = build()
    cluster.load(tmp_path)
    rb.load_dense_state_dict(model, dense[0])
    rb.load_dense_state_dict(optimizer, dense[1])
    assert [step(), step()] == wanted
