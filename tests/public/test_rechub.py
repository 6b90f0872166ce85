"""Models from torch-rechub, as that library ships them."""

import pytest
import torch
import torch.nn.functional as F
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.initializers import RandomNormal
from torch_rechub.models import matching, multi_task, ranking

from tests.public.twins import (
    adagrad,
    adam,
    assert_trains_alike,
    assert_trains_alike_under_a_rule,
    assert_trains_under_adamw,
    every_rule_mode,
    momentum,
    sgd,
)

pytestmark = pytest.mark.models

ROWS, WIDTH, BATCH, LENGTH = 400, 16, 32, 6
NORMAL = RandomNormal(0, 0.2)


def ids(*names):
    return [SparseFeature(name, ROWS, WIDTH, initializer=NORMAL) for name in names]


def sequence(name="seq", pooling="concat", shared_with=None):
    return SequenceFeature(name, ROWS, WIDTH, pooling, shared_with, 0, NORMAL)


def mlp():
    return {"dims": [16], "activation": "sigmoid"}


def batch():
    lengths = torch.randint(1, LENGTH + 1, (BATCH, 1))
    lengths[0] = LENGTH
    padded = torch.arange(LENGTH) < lengths
    return (
        {name: torch.randint(1, ROWS, (BATCH,)) for name in ("user", "item", "shop")}
        | {name: torch.randint(1, ROWS, padded.shape) * padded for name in ("seq", "pos", "neg")}
        | {"price": torch.rand(BATCH)}
    )


def clicks(model):
    chances = model(batch())
    return F.binary_cross_entropy(chances, torch.rand_like(chances).round())


def next_item(model):
    return F.cross_entropy(model(batch()), torch.randint(1, ROWS, (BATCH,)))


def pairs(model):
    positive, negative = model(batch())
    return F.softplus(negative - positive).mean()


def deepfm():
    fields = ids("user", "item", "shop")
    return ranking.DeepFM([DenseFeature("price"), *fields], fields, mlp())


def dcn():
    return ranking.DCNv2(ids("user", "item", "shop"), 2, mlp(), low_rank=4, num_experts=2)


def din():
    history = [sequence(shared_with="item")]
    return ranking.DIN(ids("user"), history, ids("item"), {"dims": [16]}, {"dims": [8]})


def mmoe():
    tasks = ["classification"] * 2
    return multi_task.MMOE(ids("user", "item"), tasks, 3, mlp(), [mlp(), mlp()])


def dssm():
    user = [*ids("user"), sequence(pooling="mean", shared_with="item")]
    return matching.DSSM(user, ids("item", "shop"), mlp(), mlp())


def sasrec():
    features = [sequence(), *(sequence(name, shared_with="seq") for name in ("pos", "neg"))]
    return matching.SASRec(features, max_len=LENGTH, dropout_rate=0.1, num_blocks=1)


def narm():
    model = matching.NARM(sequence(), 8, 0.1, 0.1)
    torch.nn.init.normal_(model.b, std=0.1)  # The default's losses are too large for FP32 at 1e-5.
    return model


def stamp():
    return matching.STAMP(sequence(), 0.05, 0.3)


CASES = [
    (deepfm, clicks, adagrad),
    (dcn, clicks, sgd),
    (din, clicks, sgd),
    (mmoe, clicks, adagrad),
    (dssm, clicks, adagrad),
    (sasrec, pairs, sgd),
    (narm, next_item, adam),
    (stamp, next_item, momentum),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_like_its_twin(fresh, case):
    assert_trains_alike(fresh(), *case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_under_adamw(fresh, case):
    assert_trains_under_adamw(fresh(), *case[:2])


@every_rule_mode
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_model_trains_under_a_rule(fresh, case, fused):
    assert_trains_alike_under_a_rule(fresh(), *case[:2], fused)
